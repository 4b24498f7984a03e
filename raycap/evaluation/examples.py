"""Validation photos to look at: a model's best, its typical and its worst."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from PIL import Image

from raycap.data.images import open_image
from raycap.data.shards import Shard, column
from raycap.evaluation.attention import attention_maps, attention_picture
from raycap.metrics.cider import DocumentFrequencies, cider
from raycap.metrics.ngrams import NGrams
from raycap.models.trained import TrainedModel
from raycap.models.updown import UpDownCaptioner
from raycap.text.tokenizer import tokenize
from raycap.training.features import read_regions

_IN_A_GROUP = 4


class Example(NamedTuple):
    id: str
    photo: Image.Image
    references: Sequence[str]
    captions: dict[str, str]
    """By model."""
    cider: float
    drawing: Image.Image | None
    attention: Image.Image | None


def examples(
    model: TrainedModel,
    name: str,
    captions: Mapping[str, Mapping[str, str]],
    photos: Sequence[Shard],
    features: Sequence[Shard],
) -> dict[str, list[Example]]:
    """Groups by the CIDEr of the model `name`. `captions` has each model's, by image id."""
    references = dict(zip(column(features, "id"), column(features, "captions"), strict=True))
    theirs = NGrams.of([list(map(tokenize, group)) for group in references.values()])
    ours = NGrams.of([[tokenize(captions[name][image_id])] for image_id in references])
    scores = dict(
        zip(references, cider(ours, theirs, DocumentFrequencies.of([theirs])).tolist(), strict=True)
    )
    ranked, count = sorted(scores, key=scores.__getitem__, reverse=True), min(_IN_A_GROUP, len(scores) // 3)
    middle = (len(ranked) - count) // 2
    groups = {"Best": ranked[:count], "Typical": ranked[middle : middle + count], "Worst": ranked[-count:]}
    groups = groups if count else {"All": ranked}
    chosen = [image_id for group in groups.values() for image_id in group]
    attends = model.backbone and isinstance(model.captioner, UpDownCaptioner)
    files, regions = _rows(photos, "image", chosen), _rows(features if attends else (), "features", chosen)

    def example(image_id: str) -> Example:
        photo, text = open_image(files[image_id]["image"][0].as_py()), captions[name][image_id]
        drawing = attention = None
        if model.painter:
            drawing = Image.fromarray(model.draw([text], [image_id])[0].cpu().numpy())
        if model.backbone and attends:
            own = read_regions(regions[image_id], "features", model.backbone.channels, model.device)[0]
            attention = attention_picture(photo, text, attention_maps(model, own, text))
        said = {other: texts[image_id] for other, texts in captions.items()}
        return Example(image_id, photo, references[image_id], said, scores[image_id], drawing, attention)

    return {f"{title} of {name}": list(map(example, group)) for title, group in groups.items()}


def _rows(shards: Sequence[Shard], name: str, ids: Collection[str]) -> dict[str, pa.Table]:
    found: dict[str, pa.Table] = {}
    for shard in shards:
        if wanted := set(column([shard], "id")).intersection(ids):
            rows = shard.read(["id", name])
            found |= {image_id: rows.filter(pc.equal(rows["id"], image_id)) for image_id in wanted}
    return found
