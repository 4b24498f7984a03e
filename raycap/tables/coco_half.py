"""COCO 2014 with one half of its validation images, as held-out COCO has it (Hendricks et al. 2016)."""

from pathlib import PurePosixPath

from raycap.data.coco import caption_file, read_coco
from raycap.errors import InputError
from raycap.files import read_lines, write_json
from raycap.locations import Location


def write_coco_half(root: Location, id_list: Location) -> Location:
    """A file in Karpathy's layout, beside the photos: all of train2014, and the listed part of val2014."""
    if not caption_file(root, "train", 2014).is_file():
        raise InputError(f"{root}: is not COCO 2014; run: raycap download coco --year 2014")
    wanted = {line.strip(): number for number, line in read_lines(id_list)}
    if not wanted:
        raise InputError(f"{id_list}: is empty; give a file with a COCO image id on each line.")
    out = root / f"half-{id_list.stem}.json"
    records = [record for record in read_coco(root, 2014).records if record.captions]
    validation = {record.id for record in records if record.split == "val"}
    for image_id, line in wanted.items():
        if image_id not in validation:
            raise InputError(f"{id_list}, line {line}: val2014 has no image {image_id!r}; give a half of it.")
    images = []
    for record in records:
        if record.split == "train" or record.id in wanted:
            assert not isinstance(record.image, bytes)
            folder = PurePosixPath(record.image.parent.name)
            images.append(
                {
                    "cocoid": int(record.id),
                    "filepath": str(folder if record.image.parent.parent == root else "images" / folder),
                    "filename": record.image.name,
                    "split": record.split,
                    "sentences": [{"raw": caption} for caption in record.captions],
                }
            )
    write_json(out, {"images": images})
    return out
