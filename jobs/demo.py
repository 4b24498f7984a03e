"""Teach a house style and six names, and show other photos' captions before and after: `make demo`."""

import csv
from argparse import ArgumentParser
from pathlib import Path
from typing import NamedTuple

from demo_photos import DemoPhotos, write_photos
from jinja2 import Template

import raycap
from raycap.cli import main as raycap_command

_PAGE = Path(__file__).with_name("demo.html")


class Result(NamedTuple):
    photo: Path
    before: str
    after: str


def main(stamps: Path, out: Path) -> None:
    folders = write_photos(stamps, out)

    run = out / "run"
    command = ["train", "--data", str(folders.captioned), "--labelled", str(folders.labelled)]
    command += ["--no-control", "--out", str(run)]
    print("$ raycap", *command, flush=True)
    raycap_command(command)

    results = caption_before_and_after(run, sorted(folders.new.glob("*/*.jpg")))
    for result in results:
        print(f"{result.photo.relative_to(out)}\n  before: {result.before}\n  after:  {result.after}")

    page = out / "index.html"
    write_page(page, folders, results)
    print(f"\nOpen {page.resolve().as_uri()}")


def caption_before_and_after(run: Path, photos: list[Path]) -> list[Result]:
    """Before training there is the base as it was published, with the same prompt."""
    print(f"\nCaptioning {len(photos)} photos that no training saw, before and after", flush=True)
    model = raycap.load(run)
    after = model.caption(photos)
    assert model.config.base_name
    before = raycap.load(model.config.base_name).caption(photos)
    return list(map(Result, photos, before, after))


def write_page(page: Path, folders: DemoPhotos, results: list[Result]) -> None:
    with (folders.captioned / "captions.csv").open(newline="") as table:
        captions = {folders.captioned / row["image"]: row["caption"] for row in csv.DictReader(table)}
    html = Template(_PAGE.read_text(encoding="utf-8"), autoescape=True).render(
        results=results,
        captions=captions,
        labelled=sorted(folders.labelled.glob("*/*.jpg")),
        link=lambda photo: photo.relative_to(page.parent).as_posix(),
    )
    page.write_text(html, encoding="utf-8")


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("stamps", type=Path, help="The folder `stamps` of Tux Paint's stamps.")
    parser.add_argument("out", type=Path, help="A folder for the photos, the run and the page.")
    arguments = parser.parse_args()
    main(arguments.stamps, arguments.out)
