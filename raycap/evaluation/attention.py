"""Where Up-Down looks as it writes each word (Anderson et al. 2018, Figure 4)."""

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from raycap.data.images import squash
from raycap.errors import InputError
from raycap.models.trained import TrainedModel
from raycap.models.updown import UpDownCaptioner
from raycap.text.tokenizer import tokenize

_TILE, _LABEL, _COLUMNS = 144, 22, 6
_DARKEST = 0.15


def attending(model: TrainedModel) -> UpDownCaptioner:
    if not isinstance(model.captioner, UpDownCaptioner) or model.backbone is None:
        raise InputError(
            "This model attends to no grid; train one with --captioner.kind updown --backbone.grid 4."
        )
    return model.captioner


@torch.no_grad()
def attention_maps(model: TrainedModel, features: Tensor, caption: str) -> NDArray[np.float32]:
    """(words, side, side) weights for one image's (regions, channels) features. Each map sums to 1."""
    weights = attending(model).attention(features[None], model.encode([caption]))[0, :-1]
    return weights.unflatten(1, (model.blueprint.backbone.grid, -1)).cpu().numpy()


def attention_picture(photo: Image.Image, caption: str, maps: NDArray[np.float32]) -> Image.Image:
    """The photo, and then a copy for each word that is bright where the model looked."""
    pixels, tiles = squash(photo, _TILE), [("", Image.fromarray(squash(photo, _TILE)))]
    for word, weights in zip(tokenize(caption), maps, strict=False):
        heat = Image.fromarray(weights / weights.max()).resize((_TILE, _TILE), Image.Resampling.BILINEAR)
        light = _DARKEST + (1 - _DARKEST) * np.asarray(heat)[..., None]
        tiles.append((word, Image.fromarray((pixels * light).astype(np.uint8))))
    sheet = Image.new("RGB", (_COLUMNS * _TILE, -(-len(tiles) // _COLUMNS) * (_TILE + _LABEL)), "white")
    pen, font = ImageDraw.Draw(sheet), ImageFont.load_default(15)
    for place, (word, tile) in enumerate(tiles):
        x, y = place % _COLUMNS * _TILE, place // _COLUMNS * (_TILE + _LABEL)
        sheet.paste(tile, (x, y))
        pen.text((x + 4, y + _TILE + 2), word, "black", font)
    return sheet
