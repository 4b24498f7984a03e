"""Time raycap beside its baselines, and print a Markdown table. docs/performance.md describes each line.

python benchmarks/run.py --data ~/coco
"""

import argparse
import os
import tempfile
from pathlib import Path

os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # bind to loopback; read on import

import scaling
import scoring
import searching
import starting
import stepping
import torch
from subject import Subject
from timing import Line

from raycap.cluster.slots import Slots, take_slot
from raycap.evaluation.table import as_markdown

BENCHMARKS = {
    "xe": stepping.cross_entropy_step,
    "cbs": searching.constrained,
    "beam": searching.plain,
    "rewards": scoring.rewards,
    "scst": stepping.self_critical_step,
    "scores": scoring.scores,
    "actors": stepping.completions,
    "commands": starting.commands,
    "start": starting.second_run,
    "scale": scaling.ten_times,
    "camera": scaling.large_photos,
    "files": scaling.large_files,
}


def main() -> None:
    on_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", default="scenes", help="What the model trains on. [scenes]")
    parser.add_argument("--only", nargs="+", choices=BENCHMARKS, default=list(BENCHMARKS))
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cuda" if on_gpu else "cpu")
    parser.add_argument("--images", type=int, default=1024, help="That the model trains on. [1024]")
    parser.add_argument("--steps", type=int, default=1000 if on_gpu else 200, help="Of its training.")
    parser.add_argument("--repeats", type=int, default=3, help="Of each timing. [3]")
    parser.add_argument(
        "--keep", metavar="FOLDER", help="Keep the model and its features here, for next time."
    )
    options = parser.parse_args()

    threads = min(len(os.sched_getaffinity(0)), 16)
    take_slot(Slots(1, threads, 0, threads))  # as a worker does, for the baselines too
    lines = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(options.keep or scratch).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        os.environ["RAYCAP_HOME"] = str(folder / "home")
        device = torch.device(options.device)
        subject = Subject(options.data, options.images, options.steps, device, folder, options.repeats)
        for name in options.only:
            torch.manual_seed(0)
            for line in BENCHMARKS[name](subject):
                print("; ".join(filter(None, line)), flush=True)
                lines.append(line)
    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"{threads} CPU threads"
    print(f"\n{hardware}, PyTorch {torch.__version__}\n")
    print(as_markdown([Line("Work", "raycap", "Baseline", "Ratio (range)", "Note"), *lines]))


if __name__ == "__main__":
    main()
