"""Labelled real photos that need no download: crops of six that scikit-image ships."""

import random
from importlib.resources import files
from pathlib import Path

from PIL import Image

PHOTOS = {  # all in the public domain or under CC0; scikit-image's documentation credits each
    "Eileen_Collins": "astronaut.png",
    "Falcon_9": "rocket.jpg",
    "espresso": "coffee.png",
    "Hubble_Deep_Field": "hubble_deep_field.jpg",
    "mackerel_tabby": "chelsea.png",
    "Pompeii_coins": "coins.png",
}
CROPS = {"train": 6, "val": 2}


def crop(photo: Image.Image, chance: random.Random) -> Image.Image:
    width, height = (round(side * chance.uniform(0.6, 0.95)) for side in photo.size)
    left, top = chance.randint(0, photo.width - width), chance.randint(0, photo.height - height)
    return photo.crop((left, top, left + width, top + height))


def write_crops(out: Path) -> None:
    for label, name in PHOTOS.items():
        with (files("skimage.data") / name).open("rb") as file:
            photo, chance = Image.open(file).convert("RGB"), random.Random(label)
        for split, count in CROPS.items():
            (folder := out / split / label).mkdir(parents=True, exist_ok=True)
            for number in range(count):
                crop(photo, chance).save(folder / f"{number}.jpg", quality=92)
