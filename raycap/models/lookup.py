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
SHARPNESS = 10.0
"""How far the nearest photos outvote the others."""
_VOTES, _AT_ONCE = 16, 256
_OWN_WEIGHT = 3.0
"""Of a captioned photo, in bare photos that are surely like it."""
_NEIGHBOURS, _RESTART, _SPREADS = 8, 0.1, 60


class Lookup(Tensors):
    """Each captioned photo votes for a few captions. They are numbered, and kept beside it as text."""

    photos: Tensor  # (photos, width), of length 1
    centre: Tensor  # (width,)
    keys: Tensor  # (photos, width): what each stands for, without the centre
    choices: Tensor  # (photos, votes)
    votes: Tensor  # (photos, votes)

    @classmethod
    def load(cls, file: Location) -> "Lookup":
        return cls(read_tensors(file, "lookup"))

    @classmethod
    def fit(
        cls, fits: Tensor, captioned: Tensor, drawn: Tensor | None = None, bare: Tensor | None = None
    ) -> "Lookup":
        """From `caption_fits`, and embeddings of the photos, of their captions and of bare photos."""
        every = F.normalize((captioned if bare is None else torch.cat([captioned, bare])).float())
        centred, count = F.normalize(every - (centre := every.mean(dim=0))), len(captioned)
        keys, others = centred[:count], centred[count:]
        said = torch.zeros_like(keys) if drawn is None else F.normalize(drawn - drawn.mean(dim=0))
        if len(others):
            shares = _linked(centred, count).sqrt() * (2 * SHARPNESS * others @ said.T).softmax(dim=1)
            keys = F.normalize(_OWN_WEIGHT * keys + _evenly(F.normalize(shares, p=1)).square().T @ others)
        votes, choices = fits.topk(min(_VOTES, fits.shape[1]))
        stored = {"photos": every[:count].half(), "centre": centre, "keys": (keys + said).half()}
        return cls(stored | {"choices": choices, "votes": votes})

    def forward(self, embeddings: Tensor, least: float = LIKENESS, others: bool = False) -> list[int | None]:
        """Each photo's caption. With `others`, they are its own captioned photos, and none sees itself."""
        unit = F.normalize(embeddings.cpu().float())
        nearness = F.normalize(unit - self.centre) @ self.keys.float().T
        likeness = unit @ self.photos.float().T
        for own in (nearness, likeness) if others else ():
            own.fill_diagonal_(-99)
        weighed = ((SHARPNESS * nearness).softmax(dim=1)[:, :, None] * self.votes).flatten(1)
        totals = unit.new_zeros(len(unit), int(self.choices.max()) + 1)
        totals.index_add_(1, self.choices.flatten(), weighed)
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
        parts = torch.stack([*embeddings.values()]).split(_AT_ONCE) if embeddings else ()
        found = (number for part in parts for number in self.lookup(part, least=-2))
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
    parts = (
        NGrams.of([list(map(tokenize, captions[at : at + _AT_ONCE]))])
        for at in range(0, len(captions), _AT_ONCE)
    )
    return captions, torch.cat([torch.from_numpy(matrix(part)).float() for part in parts]).T


def _linked(photos: Tensor, captioned: int) -> Tensor:
    """(bare photos, captioned photos), by label propagation over nearest neighbours (Zhou et al. 2004)."""
    nearest, neighbours = (photos @ photos.T).fill_diagonal_(-1).topk(min(_NEIGHBOURS, len(photos) - 1))
    links = photos.new_zeros(len(photos), len(photos)).scatter_(1, neighbours, nearest.clamp(min=0) ** 3)
    links = links + links.T
    scale = links.sum(dim=1).clamp(min=1e-9).rsqrt()
    links, own = (links * scale * scale[:, None]).to_sparse(), torch.eye(len(photos), captioned)
    shares = own
    for _ in range(_SPREADS):
        shares = (1 - _RESTART) * (links @ shares) + _RESTART * own
    return _evenly(shares[captioned:])


def _evenly(shares: Tensor) -> Tensor:
    """So that no captioned photo in a crowded place takes all. Each row sums to 1."""
    return F.normalize((shares := shares + 1e-12) / shares.sum(dim=0), p=1)
