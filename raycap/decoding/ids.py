"""Captions as tensors of ids, in which END both closes a caption and pads it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from raycap.metrics.ngrams import Caption
from raycap.text.codec import Codec
from raycap.text.vocabulary import END


def encode_captions(captions: Sequence[Caption], codec: Codec, max_words: int) -> Tensor:
    """(captions, length) ids, padded with END."""
    rows = [codec.encode(caption, max_words) for caption in captions]
    length = max(map(len, rows), default=0)
    padded = [row + [END] * (length - len(row)) for row in rows]
    return torch.tensor(padded, dtype=torch.long, device="cpu").view(len(rows), length)


def word_mask(ids: Tensor) -> Tensor:
    """True for each word of (..., length) ids and for the END that closes them; False for the padding."""
    return torch.cat([torch.ones_like(ids[..., :1], dtype=torch.bool), ids[..., :-1] != END], dim=-1)
