"""Lay out the small archives of docs/results.md, as a user would have them: `samples.py DATA OUT`."""

import csv
import random
import shutil
import sys
from collections import defaultdict
from itertools import cycle, product, zip_longest
from pathlib import Path

_GERMAN = {
    "Anjou": ("Birnen", "Die Schale ist glatt und hellgrün."),
    "Arla_Standard_Milk": ("Eine Packung Milch", "Der Karton ist rot und weiß."),
    "Beef_Tomato": ("Tomaten", "Die Haut ist glänzend und rot."),
    "Bravo_Apple_Juice": ("Eine Packung Apfelsaft", "Der Karton ist grün und hat einen gelben Deckel."),
    "Cantaloupe": ("Melonen", "Die Schale ist rau und hat grüne Streifen."),
    "Floury_Potato": ("Kartoffeln", "Die Schale ist dünn und hellbraun."),
    "God_Morgon_Orange_Juice": ("Eine Packung Orangensaft", "Der Karton ist schwarz und zeigt ein Glas."),
    "Granny_Smith": ("Äpfel", "Die Schale ist glatt und kräftig grün."),
    "Royal_Gala": ("Äpfel", "Die Schale ist rot mit gelben Stellen."),
}
_PLACES = {
    "train": ["Berlin", "Hamburg", "München", "Köln", "Leipzig", "Bremen", "Bad Ems", "Wien", "Basel"],
    "val": ["Lübeck", "Görlitz", "Frankfurt am Main", "Zürich", "Graz", "Passau", "St. Gallen", "Malmö"],
}
_FIRST_NAMES = ["Anton", "Bruno", "Conrad", "Dennis", "Edgar", "Felix", "Gustav", "Henrik"]
_LAST_NAMES = ["Albers", "Brandt", "Claasen", "Dorn", "Eckert"]


def write(folder, rows):
    """From (photo, split, label, caption) rows."""
    folder.mkdir(parents=True)
    with (folder / "captions.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["image", "split", "label", "caption"])
        for photo, *cells in rows:
            shutil.copyfile(photo, folder / photo.name)
            table.writerow([photo.name, *cells])


def flickr8k(source, out):
    captions = defaultdict(list)
    for line in (source / "Flickr8k.token.txt").read_text().splitlines():
        name, text = line.split("\t")
        captions[name.partition("#")[0]].append(text)
    train, dev = ((source / f"Flickr_8k.{split}Images.txt").read_text().split() for split in ("train", "dev"))
    photos = source / "Flicker8k_Dataset"
    parts = {
        "flickr-100": {"": train[:100]},
        "flickr-dev-300": {"": dev[:300]},
        "flickr-50": {"": train[100:150]},
        "flickr-1000-halves": {"train": train[:100] + train[5100:], "val": dev[:500], "test": dev[500:]},
    }
    for part, splits in parts.items():
        named = [(name, split) for split, names in splits.items() for name in names]
        write(
            out / part, [(photos / name, split, "", text) for name, split in named for text in captions[name]]
        )
    for names in (train[100:600], train[600:1600], train[1600:5100]):  # apart, so runs share their features
        (folder := out / f"flickr-bare-{len(names)}").mkdir()
        for name in names:
            shutil.copyfile(photos / name, folder / name)


def aerial(source, out):
    """8 captioned tiles in each of 15 classes, and labels alone for 6 others."""
    labelled = {"airplane", "chaparral", "golfcourse", "parkinglot", "storagetanks", "tenniscourt"}
    rows, seen = [], defaultdict(list)
    with (source / "captions.csv").open() as file:
        for image, split, label, caption in list(csv.reader(file))[1:]:
            if split == "train" and image not in seen[label]:
                seen[label].append(image)
            if split != "train" or (label not in labelled and len(seen[label]) <= 8):
                rows.append((source / image, split, label if label in labelled else "", caption))
            elif label in labelled:
                rows.append((source / image, split, label, ""))
    rows = list(dict.fromkeys(rows))
    write(out / "aerial-train", [row for row in rows if row[1] == "train"])
    write(out / "aerial-val", [row for row in rows if row[1] != "train"])


def aerial_few(source, out):
    """Three draws of one captioned tile in each class, and three of any 21 tiles.

    The former have the other tiles as unlabelled photos, and all have the validation tiles.
    `aerial-bare` has the training tiles to choose from, and `aerial-scored` the validation tiles alone.
    """
    with (source / "captions.csv").open() as file:
        rows = list(csv.reader(file))[1:]
    tiles = defaultdict(dict)
    for image, split, label, _ in rows:
        if split == "train":
            tiles[label][image] = None
    all_tiles = [image for of_class in tiles.values() for image in of_class]

    def with_captions_of(drawn):
        return [
            (source / image, split, "", text)
            for image, split, _, text in rows
            if split != "train" or image in drawn
        ]

    for seed in range(3):
        chance = random.Random(seed)
        drawn = {image for of_class in tiles.values() for image in chance.sample(list(of_class), 1)}
        bare = [(source / image, "train", "", "") for image in all_tiles if image not in drawn]
        write(out / f"aerial-1-{seed}", with_captions_of(drawn) + bare)
        write(out / f"aerial-random-{seed}", with_captions_of(random.Random(seed).sample(all_tiles, 21)))

    write(out / "aerial-scored", with_captions_of(()))
    (out / "aerial-bare").mkdir()
    for image in all_tiles:
        shutil.copy(source / image, out / "aerial-bare")


def pets(source, out):
    """The first 10 training photos of each breed, and a list of the breeds."""
    breeds = sorted((source / "train").iterdir())
    for breed in breeds:
        (folder := out / "pets-10" / breed.name).mkdir(parents=True)
        for photo in sorted(breed.iterdir())[:10]:
            shutil.copyfile(photo, folder / photo.name)
    (out / "breeds.txt").write_text("".join(f"{breed.name.replace('_', ' ')}\n" for breed in breeds))


def flowers(source, out):
    """The first 90 training photos with their captions, and the validation photos."""
    with (source / "captions.csv").open() as file:
        rows = [(source / row["image"], row["split"], "", row["caption"]) for row in csv.DictReader(file)]
    write(out / "flowers-90", [row for row in rows if row[1] == "train"][:90])
    write(out / "flowers-val", [row for row in rows if row[1] == "val"])


def groceries(source, out):
    """One captioned and 10 labelled photos of each name, and the first 1 and 3 validation photos of each."""
    shutil.copytree(source / "typical", out / "groceries-16")
    parts = [("groceries-10", "train", 10), ("groceries-48", "val", 3), ("groceries-first", "val", 1)]
    for part, split, count in parts:
        for name in (source / split).iterdir():
            (folder := out / part / name.name).mkdir(parents=True)
            for photo in sorted(name.iterdir())[:count]:
                shutil.copyfile(photo, folder / photo.name)

    # Model-labelled captions of the photos that `raycap choose` picked for a second round.
    with Path(__file__).with_name("second_round.csv").open() as file:
        rows = [(source / "train" / row["image"], "", "", row["caption"]) for row in csv.DictReader(file)]
    write(out / "groceries-second", rows)


def shoes(source, out):
    """50 titles, and the type of 150 shoes as their label."""
    with (source / "catalogue.csv").open() as file:
        rows = list(csv.DictReader(file))
    training = [row for row in rows if row["split"] == "train"]
    random.Random(0).shuffle(training)
    titled = [(source / row["image"], "train", row["type"], row["title"]) for row in training[:50]]
    labelled = [(source / row["image"], "train", row["type"], "") for row in training[50:150]]
    write(out / "shoes", titled + labelled)
    validation = [row for row in rows if row["split"] == "val"]
    catalogue(source, out / "catalogue", training[:150])
    catalogue(source, out / "catalogue-val", validation)
    catalogue(source, out / "catalogue-40", validation[::3][:40])
    towns(out)
    write(
        out / "shoes-val", [(source / row["image"], "val", row["type"], row["title"]) for row in validation]
    )


def catalogue(source, folder, rows):
    """The shop's columns, with the model-labelled alt texts of alt_texts.csv for 50 chosen training shoes."""
    with Path(__file__).with_name("alt_texts.csv").open() as file:
        alt_texts = dict(csv.reader(file))
    folder.mkdir()
    with (folder / "products.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["image", "type", "colour", "gender", "alt_text"])
        for row in rows:
            photo = Path(shutil.copy(source / row["image"], folder)).name
            table.writerow([photo, row["type"], row["colour"], row["gender"], alt_texts.get(photo, "")])


def towns(out):
    """16 alt texts that end with a town from their row, and 20 other shoes of which only 4 have a town."""
    with (out / "catalogue" / "products.csv").open() as file:
        rows = list(csv.DictReader(file))
    described = [row for row in rows if row["alt_text"]][:16]
    others = [row for row in rows if not row["alt_text"]][:20]

    training = [
        [row["image"], town, f"{row['alt_text']} Sold in {town}."]
        for row, town in zip(described, cycle(_PLACES["train"]))
    ]
    validation = [[row["image"], town, ""] for row, town in zip_longest(others, _PLACES["val"][:4])]
    for split, cells in (("train", training), ("val", validation)):
        (folder := out / f"towns-{split}").mkdir()
        with (folder / "objects.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([["image", "town", "caption"], *cells])
        for photo, *_ in cells:
            shutil.copy(out / "catalogue" / photo, folder)


def people(out):
    """40 Flickr8k captions in which "A man" is a made-up person in a year, and 40 other photos of men."""
    with (out / "flickr-1000-halves" / "captions.csv").open(encoding="utf-8") as file:
        captions = {
            out / "flickr-1000-halves" / row["image"]: row["caption"].removeprefix("A man").rstrip(" .")
            for row in csv.DictReader(file)
            if row["caption"].startswith("A man ")
        }
    photos = list(captions)
    persons = [f"{first} {last}" for first, last in product(_FIRST_NAMES, _LAST_NAMES)]
    rows = [
        (photo, "", "", f"{person}{captions[photo]}, {year}.")
        for photo, person, year in zip(photos[:40], persons, range(1950, 1990), strict=True)
    ]
    write(out / "people-train", rows)
    write(out / "people-val", [(photo, "", "", "") for photo in photos[40:80]])


def flickr8k_in_german(data, out):
    """People's German captions for 50 training photos, and for 200 of dev."""
    captions = defaultdict(list)
    with (data / "german" / "flickr8k.csv").open(encoding="utf-8") as file:
        for row in csv.DictReader(file):
            captions[row["image"]].append(row["caption"])
    photos = data / "flickr8k" / "Flicker8k_Dataset"
    for split, count in (("train", 50), ("dev", 200)):
        names = (data / "flickr8k" / f"Flickr_8k.{split}Images.txt").read_text().split()
        names = [name for name in names if name in captions][:count]
        rows = [(photos / name, "", "", text) for name in names for text in captions[name]]
        write(out / f"flickr-german-{split}", rows)


def german(source, out):
    """36 model-written captions of two sentences with a place and a year, and 48 photos with other ones."""
    chance, kinds = random.Random(0), sorted(_GERMAN)
    parts = {
        "train": (36, _PLACES["train"], range(1950, 1990)),
        "val": (48, _PLACES["val"], range(1991, 2025)),
    }
    for split, (count, places, years) in parts.items():
        (folder := out / f"german-{split}").mkdir()
        with (folder / "objects.csv").open("w", newline="", encoding="utf-8") as file:
            table = csv.writer(file)
            table.writerow(["image", "ort", "jahr", "caption"][: 3 + (split == "train")])
            for number in range(count):
                kind, place, year = kinds[number % len(kinds)], chance.choice(places), chance.choice(years)
                photo = sorted((source / split / kind).iterdir())[number // len(kinds)]
                shutil.copyfile(photo, folder / photo.name)
                caption = "{} in einem Laden in {place}, aufgenommen im Jahr {year}. {}"
                caption = caption.format(*_GERMAN[kind], place=place, year=year)
                table.writerow([photo.name, place, year, caption][: 3 + (split == "train")])


if __name__ == "__main__":
    data, out = map(Path, sys.argv[1:])
    flickr8k(data / "flickr8k", out)
    people(out)
    aerial(data / "aerial", out)
    aerial_few(data / "aerial", out)
    pets(data / "pets", out)
    flowers(data / "flowers" / "captioned", out)
    groceries(data / "groceries", out)
    shoes(data / "shoes", out)
    flickr8k_in_german(data, out)
    german(data / "groceries", out)
