"""Lay out the small archives of docs/results.md, as a user would have them: `samples.py DATA OUT`."""

import csv
import shutil
import sys
from collections import defaultdict
from pathlib import Path


def write(folder, rows):
    """From (photo, split, label, caption) rows."""
    folder.mkdir(parents=True)
    with (folder / "captions.csv").open("w", newline="") as file:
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
    parts = {"flickr-100": train[:100], "flickr-dev-300": dev[:300]}
    for part, names in parts.items():
        photos = source / "Flicker8k_Dataset"
        write(out / part, [(photos / name, "", "", text) for name in names for text in captions[name]])


def aerial(source, out):
    """8 captioned tiles in each of 15 classes, labels alone for 6, and the other tiles with neither."""
    labelled = {"airplane", "chaparral", "golfcourse", "parkinglot", "storagetanks", "tenniscourt"}
    rows, seen = [], defaultdict(list)
    with (source / "captions.csv").open() as file:
        for image, split, label, caption in list(csv.reader(file))[1:]:
            if split == "train" and image not in seen[label]:
                seen[label].append(image)
            if split != "train" or (label not in labelled and len(seen[label]) <= 8):
                rows.append((source / image, split, label if label in labelled else "", caption))
            else:
                rows.append((source / image, split, label if label in labelled else "", ""))
    rows = list(dict.fromkeys(rows))
    write(out / "aerial", rows)
    write(out / "aerial-train", [row for row in rows if row[1] == "train" and any(row[2:])])
    write(out / "aerial-named", [row for row in rows if row[1] != "train" and row[2]])


if __name__ == "__main__":
    data, out = map(Path, sys.argv[1:])
    flickr8k(data / "flickr8k", out)
    aerial(data / "aerial", out)
