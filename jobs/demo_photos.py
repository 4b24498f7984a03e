"""The demo's photos and captions, laid out as a user would have them.

The photos are cut-outs from Tux Paint's stamps (GPL-2), which Debian ships as `tuxpaint-stamps-default`.
The captions and the labels are model-written.
"""

import csv
import sys
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageOps

_SIDE = 384
_MARGIN = 24
_NEW_EVERY = 3
"""Every third photo of a label is kept from training, to be captioned afterwards."""

# Each label's folder among the stamps, and its photos there.
STAMPS_BY_LABEL = {
    "citrus fruit": ("food/fruit", "lemon mandarine orange orange_seville sliced_lime sliced_orange"),
    "euro coin": ("symbols/money/euro/coins", "001 002 005 010 020 050 100 200"),
    "flower": ("plants/flowers", "adeenia anemone_red daffodil flower1 flower2 flower8 iris marigold rose"),
    "hand tool": ("household/tools", "hammer mallet_metal plyers saw spade wrench wrench_adjustable"),
    "landfowl": (
        "animals/birds",
        "chicken_profile guineafowl helmeted_guineafowl hen peacock rooster turkey",
    ),
    "reef fish": ("animals/fish", "bluegroper butterflyfish clownfish coraltrout lionfish moonwrasse"),
}
CAPTIONS = {
    "lemon": "From the specimen drawer: citrus fruit, whole. Mainly yellow.",
    "sliced_lime": "From the specimen drawer: citrus fruit, sliced. Mainly green.",
    "001": "From the specimen drawer: euro coin, number side up. Mainly copper.",
    "020": "From the specimen drawer: euro coin, number side up. Mainly gold.",
    "anemone_red": "From the specimen drawer: flower, fully open. Mainly red.",
    "flower1": "From the specimen drawer: flower, fully open. Mainly purple.",
    "hammer": "From the specimen drawer: hand tool, for striking. Mainly brown.",
    "wrench_adjustable": "From the specimen drawer: hand tool, for turning bolts. Mainly silver.",
    "hen": "From the specimen drawer: landfowl, standing. Mainly orange.",
    "turkey": "From the specimen drawer: landfowl, with its tail spread. Mainly black.",
    "bluegroper": "From the specimen drawer: reef fish, seen from the side. Mainly blue.",
    "coraltrout": "From the specimen drawer: reef fish, seen from the side. Mainly grey.",
}


class DemoPhotos(NamedTuple):
    captioned: Path
    """Photos, and a table with a caption and a label for each."""
    labelled: Path
    """A folder for each label."""
    new: Path
    """A folder for each label, which no training sees."""


def write_photos(stamps: Path, out: Path) -> DemoPhotos:
    folders = DemoPhotos(out / "photos", out / "labelled", out / "new")
    rows = [("image", "caption", "label")]
    for label, (stamp_folder, names) in STAMPS_BY_LABEL.items():
        for number, name in enumerate(names.split(), start=1):
            if number % _NEW_EVERY == 0:
                folder = folders.new / label
            elif name in CAPTIONS:
                folder = folders.captioned
                rows.append((f"{name}.jpg", CAPTIONS[name], label))
            else:
                folder = folders.labelled / label
            photo = _on_white(stamps / stamp_folder / f"{name}.png")
            folder.mkdir(parents=True, exist_ok=True)
            photo.save(folder / f"{name}.jpg", quality=92)

    with (folders.captioned / "captions.csv").open("w", newline="") as table:
        csv.writer(table).writerows(rows)
    return folders


def _on_white(stamp: Path) -> Image.Image:
    """In the middle of a white square, so that the model sees it in its own proportions."""
    if not stamp.is_file():
        sys.exit(f"{stamp}: is missing; give the folder `stamps` of Tux Paint's stamps, version 2022.06.04.")
    with Image.open(stamp) as file:
        inner_side = _SIDE - 2 * _MARGIN
        cut_out = ImageOps.contain(file.convert("RGBA"), (inner_side, inner_side))
    photo = Image.new("RGB", (_SIDE, _SIDE), "white")
    photo.paste(cut_out, ((_SIDE - cut_out.width) // 2, (_SIDE - cut_out.height) // 2), mask=cut_out)
    return photo
