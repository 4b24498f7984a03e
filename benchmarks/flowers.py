"""Turbo learning on Oxford-102's flowers, as docs/papers.md measures it.

    python benchmarks/flowers.py folds CAPTIONED OUT     # OUT/fold-1 to fold-3, each with other scored photos
    python benchmarks/flowers.py score RUN...
    python benchmarks/flowers.py draw RUN OUT.png        # three drawings for each of six colours

A caption names the colour if its first colour word is one of its reference's.
"""

import csv
import shutil
import sys
from pathlib import Path
from statistics import fmean

from PIL import Image, ImageDraw

import raycap
from raycap.data.readers.discovery import read_data
from raycap.data.results import read_results
from raycap.data.settings import DataSettings
from raycap.files import read_json
from raycap.text.tokenizer import tokenize

COLOURS = {
    *("red", "orange", "yellow", "green", "blue", "purple", "pink", "white", "black", "brown"),
    *("violet", "lavender", "magenta", "peach", "maroon", "gold", "cream"),
}
FOLDS = 3
SCORED_IN_A_FOLD = 150
DRAWN_COLOURS = ("red", "orange", "yellow", "white", "pink", "purple")
DRAWINGS_OF_A_COLOUR = 3
DRAWING_SIDE = 96
HEADING_HEIGHT = 20


def colour_words(caption: str) -> list[str]:
    return [word for word in tokenize(caption) if word in COLOURS]


def names_the_colour(caption: str, references: list[str]) -> bool:
    named = colour_words(caption)
    return bool(named) and any(named[0] in colour_words(reference) for reference in references)


def write_folds(captioned: Path, out: Path) -> None:
    """The photos come shuffled. The first of them are scored in no fold, and served to design the loop."""
    photos = read_data(str(captioned), DataSettings()).records
    for fold in range(FOLDS):
        start = len(photos) - (FOLDS - fold) * SCORED_IN_A_FOLD
        folder = out / f"fold-{fold + 1}"
        folder.mkdir(parents=True)
        with (folder / "captions.csv").open("w", newline="", encoding="utf-8") as file:
            table = csv.writer(file)
            table.writerow(["image", "split", "caption"])
            for index, photo in enumerate(photos):
                shutil.copyfile(captioned / photo.id, folder / photo.id)
                split = "val" if start <= index < start + SCORED_IN_A_FOLD else "train"
                table.writerows([photo.id, split, caption] for caption in photo.captions)


def scores(run: Path, model: str) -> dict[str, float]:
    references = read_json(run / "split.json")["references"]
    captions = read_results(run / f"captions/{model}.json")
    is_right = [
        names_the_colour(caption, references[photo])
        for photo, caption in captions.items()
        if any(map(colour_words, references[photo]))
    ]
    reported = read_json(run / "metrics.json")[model]
    wanted = ("CIDEr", "distinct_captions", "FID_", "R_precision")
    return {"colour": fmean(is_right)} | {
        name: reported[name] for name in reported if name.startswith(wanted)
    }


def print_scores(runs: list[Path]) -> None:
    for model in ("baseline", "turbo"):
        by_run = [scores(run, model) for run in runs]
        for name in by_run[0]:
            values = [of_run[name] for of_run in by_run]
            each = " ".join(f"{value:.3f}" for value in values)
            print(f"{model:9} {name:24} {fmean(values):.3f}   ({each})")


def draw_colours(run: Path, out: Path) -> None:
    model = raycap.load(run)
    size = (len(DRAWN_COLOURS) * DRAWING_SIDE, HEADING_HEIGHT + DRAWINGS_OF_A_COLOUR * DRAWING_SIDE)
    sheet = Image.new("RGB", size, "white")
    for column, colour in enumerate(DRAWN_COLOURS):
        left = column * DRAWING_SIDE
        ImageDraw.Draw(sheet).text((left + 4, 2), colour, "black", font_size=14)
        for row in range(DRAWINGS_OF_A_COLOUR):
            drawing = model.draw(f"this flower has petals that are {colour}", seed=row)
            enlarged = drawing.resize((DRAWING_SIDE, DRAWING_SIDE))
            sheet.paste(enlarged, (left, HEADING_HEIGHT + row * DRAWING_SIDE))
    sheet.save(out)


if __name__ == "__main__":
    command, *paths = sys.argv[1:]
    if command == "folds":
        write_folds(*map(Path, paths))
    elif command == "draw":
        draw_colours(*map(Path, paths))
    else:
        print_scores(list(map(Path, paths)))
