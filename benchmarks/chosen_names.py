"""What 40 answers teach the tagger, for chosen photos and for random ones: `chosen_names.py DATA`.

The photos' true names stand in for a user's answers. No captioner is run.
"""

import csv
import random
import sys
from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from raycap.data.images import open_image
from raycap.models.hub import SIGLIP2
from raycap.tagging.choice import choose
from raycap.tagging.names import Name, Naming
from raycap.tagging.siglip import ImageEncoder, checked_tagger
from raycap.tagging.tagger import Example, Tagger, zero_shot_head

ANSWERS = 40
RANDOM_DRAWS = 3
CPU = torch.device("cpu")
SIGLIP = checked_tagger(SIGLIP2)


class Photo(NamedTuple):
    name: str
    embedding: Tensor


Files = list[tuple[str, Path]]
"""Each with its name."""


def flowers(source: Path) -> tuple[Files, Files]:
    """5 labelled photos of each of 30 species, and an archive with 10 others of each of 50."""
    by_species = defaultdict(list)
    with (source / "species.csv").open() as file:
        for row in csv.DictReader(file):
            if (photo := source / "bare" / row["image"]).exists():
                by_species[row["species"]].append(photo)
    species = random.Random(0).sample(sorted(by_species), 50)
    labelled = [(name, photo) for name in species[:30] for photo in by_species[name][:5]]
    return labelled, [(name, photo) for name in species for photo in by_species[name][5:15]]


def groceries(source: Path) -> tuple[Files, Files]:
    """10 labelled photos of each of 16 names, and an archive of the validation photos and the look-alikes."""

    def first_ten(split: str) -> Files:
        folders = sorted((source / split).iterdir())
        return [
            (folder.name.replace("_", " "), photo)
            for folder in folders
            for photo in sorted(folder.iterdir())[:10]
        ]

    return first_ten("train"), first_ten("val") + first_ten("untaught")


def embedded(encoder: ImageEncoder, files: Files) -> list[Photo]:
    return [Photo(name, encoder.embed([open_image(file)])[0]) for name, file in files]


def stacked(photos: list[Photo]) -> Tensor:
    return torch.stack([photo.embedding for photo in photos])


def scores(labelled: list[Photo], archive: list[Photo], answered: list[int]) -> tuple[float, ...]:
    """The shares of the other photos that get the right name and a wrong one.

    The third is the share with a wrong name among the kinds that had no labelled photo at first.
    """
    taught = labelled + [archive[index] for index in answered]
    names = {photo.name: Name(label=photo.name, phrases=(photo.name,)) for photo in taught}
    examples = [Example(photo.embedding, (photo.name,)) for photo in taught]
    head = zero_shot_head(SIGLIP, names.values(), CPU)
    tagger, naming = Tagger.fit(Naming(encoder=SIGLIP, names=names), head, examples)

    others = [photo for index, photo in enumerate(archive) if index not in answered]
    predictions = tagger.predict(stacked(others), naming)
    results = [(photo.name, set(found.names)) for photo, found in zip(others, predictions, strict=True)]
    first_names = {photo.name for photo in labelled}
    return (
        fmean(found == {name} for name, found in results),
        fmean(bool(found - {name}) for name, found in results),
        fmean(bool(found - {name}) for name, found in results if name not in first_names),
    )


def compare(title: str, labelled: list[Photo], archive: list[Photo]) -> None:
    choices = choose(stacked(archive), ANSWERS, named=stacked(labelled))
    draws = {
        "no answers": [[]],
        "at random": [
            random.Random(seed).sample(range(len(archive)), ANSWERS) for seed in range(RANDOM_DRAWS)
        ],
        "chosen": [[choice.photo for choice in choices]],
    }
    for way, answers in draws.items():
        by_draw = [scores(labelled, archive, answered) for answered in answers]
        right, wrong, of_new_kinds = map(fmean, zip(*by_draw, strict=True))
        print(f"{title}, {way}: {right:.1%} right, {wrong:.1%} wrong, {of_new_kinds:.1%} of new kinds wrong")


if __name__ == "__main__":
    encoder = ImageEncoder(SIGLIP, CPU)
    for sample in (flowers, groceries):
        labelled, archive = sample(Path(sys.argv[1], sample.__name__))
        compare(sample.__name__, embedded(encoder, labelled), embedded(encoder, archive))
