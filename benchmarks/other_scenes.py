"""CIDEr of turbo runs on 500 scenes that no default job sees, and that chose no setting.

python benchmarks/other_scenes.py RUN...
"""

import sys
from pathlib import Path

import raycap
from raycap.data.record import Records
from raycap.data.scenes import draw_scenes

COUNT = 500


def cider(model: Path, scenes: Records) -> float:
    captions = raycap.load(model).caption([scene.open() for scene in scenes])
    references = {scene.id: scene.captions for scene in scenes}
    return raycap.score(dict(zip(references, captions, strict=True)), references)["CIDEr"]


if __name__ == "__main__":
    unseen = draw_scenes(4000).records[-COUNT:]  # a default job validates on the first 500 of these 1,000
    for run in map(Path, sys.argv[1:]):
        control, turbo = cider(run / "model-baseline", unseen), cider(run / "model", unseen)
        print(f"{run}: from {control:.2f} to {turbo:.2f} ({turbo / control - 1:+.0%})")
