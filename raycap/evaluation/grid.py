"""Picture grids."""

import textwrap
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from raycap.data.shards import Shard
from raycap.models.trained import TrainedModel
from raycap.training.features import Collator

_IMAGES = 12
_COLUMNS = 4
_TILE, _MARGIN, _LINE = 128, 8, 14


def loop_grid(model: TrainedModel, shard: Shard, collate: Collator) -> Image.Image:
    """A shard's first photos, each with the drawings of its reference and of the model's caption."""
    rows = shard.read(["id", "captions", "features", "small_pixels"]).slice(0, _IMAGES)
    ids, references = rows["id"].to_pylist(), [group[0] for group in rows["captions"].to_pylist()]
    captions = model.caption_features(collate.regions(rows, "features"))
    pictures = [collate.pixels(rows), model.draw(references, ids), model.draw(captions, ids)]
    return _grid(
        "Left to right: photo, drawing of the reference, drawing of the model's caption",
        np.stack([column.cpu().numpy() for column in pictures], axis=1),
        [
            (f"Reference: {reference}", f"Model: {caption}")
            for reference, caption in zip(references, captions, strict=True)
        ],
    )


def _grid(title: str, pictures: NDArray[np.uint8], texts: Sequence[Sequence[str]]) -> Image.Image:
    """A cell for each row of (cells, tiles, side, side, 3) pictures, with its texts below."""
    width, height = pictures.shape[1] * _TILE + _MARGIN, _TILE + 4 * _LINE + _MARGIN
    top = _LINE + 2 * _MARGIN
    sheet = Image.new("RGB", (_COLUMNS * width + _MARGIN, top + -(-len(texts) // _COLUMNS) * height), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(12)
    pen.text((_MARGIN, _MARGIN), title, "black", font)
    for cell, (tiles, paragraphs) in enumerate(zip(pictures, texts, strict=True)):
        x, y = _MARGIN + cell % _COLUMNS * width, top + cell // _COLUMNS * height
        for place, tile in enumerate(tiles):
            sheet.paste(Image.fromarray(tile).resize((_TILE, _TILE)), (x + place * _TILE, y))
        lines = [line for text in paragraphs for line in textwrap.wrap(text, width // 7, max_lines=2)]
        for number, line in enumerate(lines):
            pen.text((x, y + _TILE + number * _LINE), line, "black", font)
    return sheet
