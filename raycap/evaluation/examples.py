"""Validation photos to look at: a model's best, its typical and its worst, and some with labels alone."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from raycap.data.images import open_image
from raycap.data.shards import Shard, column
from raycap.evaluation.attention import attention_maps, attention_picture
from raycap.evaluation.labelled import Truth
from raycap.evaluation.validation import Validation, by_id
from raycap.locations import Location
from raycap.models.trained import TrainedModel, read_description
from raycap.training.features import read_regions

_IN_A_GROUP = 4
_LABELLED_SHOWN = 12


class Example(NamedTuple):
    id: str
    photo: Image.Image
    references: Sequence[str]
    captions: dict[str, str]
    """By model."""
    cider: float | None
    drawing: Image.Image | None = None
    attention: Image.Image | None = None
    labels: Sequence[str] = ()


def chosen_photos(
    name: str, ciders: Mapping[str, float], labels: Mapping[str, Sequence[str]]
) -> dict[str, list[str]]:
    """Ids under their headings: by the CIDEr of the model `name`, and then each label's first photo."""
    ranked, count = sorted(ciders, key=ciders.__getitem__, reverse=True), min(_IN_A_GROUP, len(ciders) // 3)
    middle = (len(ranked) - count) // 2
    groups = {"Best": ranked[:count], "Typical": ranked[middle : middle + count], "Worst": ranked[-count:]}
    groups = {f"{title} of {name}": own for title, own in (groups if count else {"All": ranked}).items()}
    first = {label: photo for photo, own in reversed(list(labels.items())) for label in own}
    groups["Labelled photos"] = list(dict.fromkeys(first[label] for label in sorted(first)))[:_LABELLED_SHOWN]
    return {title: own for title, own in groups.items() if own}


def examples(
    folder: Location, name: str, captions: Mapping[str, Mapping[str, str]], validation: Validation
) -> dict[str, list[Example]]:
    """`folder` holds the model `name`. `captions` has each model's, by image id."""
    config = read_description(folder)[0]
    references, labels = by_id(validation.captioned, "captions"), by_id(validation.reported, "labels")
    taught = {photo: [label for label in own if label in config.names] for photo, own in labels.items()}
    ciders = Truth(references, {}, {}).ciders(captions[name])
    groups = chosen_photos(name, ciders, taught)
    chosen = {photo for group in groups.values() for photo in group}
    attends = config.captioner.kind == "updown" and not config.channels
    model = TrainedModel.load(folder) if attends or config.drawing else None
    files = _rows(validation.photos, "image", chosen)
    regions = _rows(validation.reported if attends else (), "features", chosen)

    def example(image_id: str) -> Example:
        photo, text = open_image(files[image_id]["image"][0].as_py()), captions[name][image_id]
        drawing = attention = None
        if model and model.painter:
            drawing = Image.fromarray(model.draw([text], [image_id])[0].cpu().numpy())
        if model and model.backbone and attends:
            own = read_regions(regions[image_id], "features", model.backbone.channels, model.device)[0]
            attention = attention_picture(photo, text, attention_maps(model, own, text))
        said = {other: texts[image_id] for other, texts in captions.items()}
        known = references.get(image_id, ())
        return Example(
            image_id, photo, known, said, ciders.get(image_id), drawing, attention, taught[image_id]
        )

    return {title: list(map(example, group)) for title, group in groups.items()}


def _rows(shards: Sequence[Shard], name: str, ids: Collection[str]) -> dict[str, pa.Table]:
    found: dict[str, pa.Table] = {}
    for shard in shards:
        if wanted := set(column([shard], "id")).intersection(ids):
            rows = shard.read(["id", name])
            found |= {image_id: rows.filter(pc.equal(rows["id"], image_id)) for image_id in wanted}
    return found
