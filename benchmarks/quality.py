"""The figures of docs/results.md that `raycap evaluate` does not give. Each command has its own --help.

CAPTIONS is a .jsonl file from `raycap caption --out`, and DATA has the photos' true captions.
"""

import argparse
import csv
import inspect
import random
import re
from collections.abc import Callable
from pathlib import Path
from statistics import fmean

from flowers import colour_words, names_the_colour

import raycap
from raycap.data.readers.discovery import read_data
from raycap.data.record import Record
from raycap.data.results import written_rows
from raycap.data.settings import DataSettings
from raycap.metrics.precision import Check, least_confidence
from raycap.text.labels import label_key
from raycap.text.phrases import holds
from raycap.text.tokenizer import tokenize

PRECISION = 0.7
SIMULATED_CHECKS = 200
PHOTOS_IN_A_CHECK = 100
TITLE = re.compile(r"(\S+ )*(Men|Women|Unisex)('s)?( [^a-z\s]\S*)+")
"""A gender and then only words with a capital, perhaps after a brand."""


def photos_of(data: Path) -> dict[str, Record]:
    """By their file names."""
    return {Path(photo.id).name: photo for photo in read_data(str(data.resolve()), DataSettings()).records}


def true_captions(data: Path) -> dict[str, tuple[str, ...]]:
    return {name: photo.captions for name, photo in photos_of(data).items()}


def answer(chosen: Path, data: Path, out: Path) -> None:
    """Fill in a table from `raycap choose` with the true captions, as a user would with their own."""
    photos = photos_of(data)
    with chosen.open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    with out.open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["image", "caption"])
        for row in rows:
            photo = photos[Path(row["image"]).name]
            table.writerows([photo.path, caption] for caption in photo.captions)


def copies(captions: Path, data: Path) -> None:
    """Count the captions that repeat one of the training data's."""
    known = {tuple(tokenize(text)) for texts in true_captions(data).values() for text in texts}
    rows = written_rows(captions).values()
    copied = sum(tuple(tokenize(row["text"])) in known for row in rows)
    print(f"{copied} of {len(rows)} are copies")


def names(captions: Path) -> None:
    """Count the captions with a taught name, and those whose only name is their photo's folder."""
    rows = written_rows(captions)
    named = right = wrong = 0
    for photo, row in rows.items():
        folder = Path(photo).parent.name
        true_name = label_key(folder)
        found = set(map(label_key, row["names"]))
        named += bool(found)
        right += found == {true_name}
        wrong += bool(found - {true_name})
    print(f"Of {len(rows)} captions, {named} have a name: {right} only their own, and {wrong} a wrong one")


def facts(captions: Path, table: Path) -> None:
    """Count the captions that state all the filled cells of their row."""
    rows = written_rows(captions)
    stated = []
    with table.open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            photo = row.pop("image")
            filled_cells = [cell for cell in row.values() if cell]
            if filled_cells:
                stated.append(all(cell in rows[photo]["text"] for cell in filled_cells))
    print(f"{sum(stated)} of the {len(stated)} photos with facts have them all in their caption")


def titles(captions: Path, catalogue: Path) -> None:
    """Score shoes' titles by their form, and against the shop's columns."""
    rows = written_rows(captions)
    with catalogue.open() as file:
        shoes = {row["image"]: row for row in csv.DictReader(file)}

    def states(photo: str, column: str) -> bool:
        return holds(rows[photo]["text"], (shoes[photo][column], f"{shoes[photo][column]}'s"))

    def share_with_all_columns(photos: list[str]) -> float:
        columns = ("type", "colour", "gender")
        return fmean(all(states(photo, column) for column in columns) for photo in photos)

    in_form = sum(bool(TITLE.fullmatch(row["text"])) for row in rows.values())
    print(f"{in_form} of {len(rows)} have a title's form")
    print(f"{fmean(states(photo, 'colour') for photo in rows):.0%} have the catalogue's colour")
    _compare_with_most_trusted(rows, share_with_all_columns)


def cider(captions: Path, data: Path) -> None:
    """Give the CIDEr of all captions, and of the most trusted third."""
    rows, references = written_rows(captions), true_captions(data)

    def score(photos: list[str]) -> float:
        texts = {photo: rows[photo]["text"] for photo in photos}
        return raycap.score(texts, {photo: references[photo] for photo in photos})["CIDEr"]

    _compare_with_most_trusted(rows, score)


def colours(captions: Path, data: Path) -> None:
    """Score flowers' captions by their first colour, and simulate checks for `--precision`."""
    rows, references = written_rows(captions), true_captions(data)
    checks = {
        photo: Check(row["confidence"], names_the_colour(row["text"], references[photo]))
        for photo, row in rows.items()
        if any(map(colour_words, references[photo]))
    }
    _compare_with_most_trusted(
        {photo: rows[photo] for photo in checks},
        lambda photos: fmean(checks[photo].is_right for photo in photos),
    )
    _simulate_checks(list(checks.values()))


def _simulate_checks(everything: list[Check]) -> None:
    """Draw samples of all the captions, and see what each would have `--precision` accept."""
    chance = random.Random(0)
    accepted_shares, fell_short = [], 0
    for _ in range(SIMULATED_CHECKS):
        threshold = least_confidence(chance.choices(everything, k=PHOTOS_IN_A_CHECK), PRECISION)
        accepted = [check for check in everything if threshold is not None and check.confidence >= threshold]
        accepted_shares.append(len(accepted) / len(everything))
        fell_short += bool(accepted) and fmean(check.is_right for check in accepted) < PRECISION
    print(f"Of {SIMULATED_CHECKS} checks, {fell_short} fell short of a precision of {PRECISION}")
    print(
        f"They accepted {fmean(accepted_shares):.0%} on average, and {accepted_shares.count(0)} of them none"
    )


def _compare_with_most_trusted(rows: dict[str, dict], score: Callable[[list[str]], float]) -> None:
    ranked = sorted(rows, key=lambda photo: -rows[photo]["confidence"])
    third = ranked[: len(ranked) // 3]
    print(f"All {len(ranked)}: {score(ranked):.3f}. The most trusted third: {score(third):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for command in (answer, copies, names, facts, titles, cider, colours):
        subparser = commands.add_parser(command.__name__, help=command.__doc__)
        subparser.set_defaults(command=command)
        for argument in inspect.signature(command).parameters:
            subparser.add_argument(argument, type=Path, metavar=argument.upper())
    arguments = vars(parser.parse_args())
    arguments.pop("command")(**arguments)
