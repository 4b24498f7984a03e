"""Finds what the user wrote for the photos that are most like a photo, also through bare photos."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from raycap.locations import Location
from raycap.metrics.cider import DocumentFrequencies
from raycap.metrics.ngrams import NGrams
from raycap.metrics.reward import CiderMatrix
from raycap.models.weights import Tensors, peek_state, read_tensors, save_weights
from raycap.text.tokenizer import tokenize

LIKENESS = 0.77
"""The least cosine to a captioned photo, below which a photo is like none."""
SHARPNESS = 20.0
"""How far the nearest photos outvote the others."""
_VOTES = 16
_NEIGHBOURS, _RESTART, _SPREADS = 8, 0.1, 60


class Lookup(Tensors):
    """Each of its photos votes for a few captions. They are numbered, and kept beside it as text."""

    captioned: Tensor  # (captioned photos, width), of length 1
    centre: Tensor  # (width,)
    photos: Tensor  # (captioned and then bare photos, width), of length 1 once the centre is taken off
    choices: Tensor  # (photos, votes)
    votes: Tensor  # (photos, votes)

    @classmethod
    def load(cls, file: Location) -> "Lookup":
        return cls(read_tensors(file, "lookup"))

    @classmethod
    def fit(cls, fits: Tensor, captioned: Tensor, bare: Tensor | None = None) -> "Lookup":
        """`fits` is (captioned photos, captions), from `caption_fits`. The others are embeddings."""
        every = F.normalize((captioned if bare is None else torch.cat([captioned, bare])).float())
        photos = F.normalize(every - (centre := every.mean(dim=0)))
        if len(photos) > len(fits):
            fits = torch.cat([fits, _shares(photos, len(fits)) @ fits])
        votes, choices = fits.topk(min(_VOTES, fits.shape[1]))
        stored = {"captioned": every[: len(captioned)].half(), "centre": centre, "photos": photos.half()}
        return cls(stored | {"choices": choices, "votes": votes})

    def forward(self, embeddings: Tensor, least: float = LIKENESS, others: bool = False) -> list[int | None]:
        """Each photo's caption. With `others`, they are its own captioned photos, and none sees itself."""
        unit = F.normalize(embeddings.cpu().float())
        nearness, likeness = (
            F.normalize(unit - self.centre) @ self.photos.float().T,
            unit @ self.captioned.float().T,
        )
        for own in (nearness, likeness) if others else ():
            own.fill_diagonal_(-9)
        weighed = ((SHARPNESS * nearness).softmax(dim=1)[:, :, None] * self.votes).flatten(1)
        totals = unit.new_zeros(len(unit), int(self.choices.max()) + 1).index_add_(
            1, self.choices.flatten(), weighed
        )
        found = zip(totals.argmax(dim=1).tolist(), likeness.amax(dim=1).tolist(), strict=True)
        return [number if cosine >= least else None for number, cosine in found]


class Control(NamedTuple):
    """It gives every photo a caption that was written, with no captioner."""

    lookup: Lookup
    captions: Sequence[str]

    @classmethod
    def load(cls, file: Location) -> "Control":
        return cls(Lookup.load(file), (peek_state(file) or {})["captions"])

    def save(self, file: Location) -> None:
        save_weights(file, {"lookup": self.lookup}, {"captions": self.captions})

    def __call__(self, embeddings: Mapping[str, Tensor]) -> dict[str, str]:
        found = self.lookup(torch.stack([*embeddings.values()]), least=-2) if embeddings else ()
        return {name: self.captions[number or 0] for name, number in zip(embeddings, found, strict=True)}


def caption_fits(
    groups: Sequence[Sequence[str]], allowed: Callable[[str], bool] = bool
) -> tuple[tuple[str, ...], Tensor]:
    """The distinct captions that are allowed, and (photos, captions): their CIDEr-D on each photo's own."""
    captions = tuple(dict.fromkeys(text for group in groups for text in group if allowed(text)))
    if not captions:
        return (), torch.zeros(len(groups), 0)
    references = NGrams.of([list(map(tokenize, group)) for group in groups])
    matrix = CiderMatrix(references, DocumentFrequencies.of([references]))
    return captions, torch.from_numpy(matrix(NGrams.of([list(map(tokenize, captions))]))).float().T


def _shares(photos: Tensor, captioned: int) -> Tensor:
    """(bare photos, captioned photos), by label propagation over nearest neighbours (Zhou et al. 2004)."""
    nearest, neighbours = (photos @ photos.T).fill_diagonal_(-1).topk(min(_NEIGHBOURS, len(photos) - 1))
    links = photos.new_zeros(len(photos), len(photos)).scatter_(1, neighbours, nearest.clamp(min=0) ** 3)
    links = links + links.T
    scale = links.sum(dim=1).clamp(min=1e-9).rsqrt()
    links, own = (links * scale * scale[:, None]).to_sparse(), torch.eye(len(photos), captioned)
    shares = own
    for _ in range(_SPREADS):
        shares = (1 - _RESTART) * (links @ shares) + _RESTART * own
    shares = shares[captioned:] + 1e-12
    return F.normalize(shares / shares.sum(dim=0), p=1)  # so that none in a crowded place takes all
