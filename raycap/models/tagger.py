"""Decides a photo's names from its SigLIP embedding.

It is a Gaussian process for each name. Its prior is what SigLIP makes of the name's text, and the user's
photos correct that wherever a photo is like them. Far from both, every score is 0, which means no name.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import compress
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from raycap.decoding.settings import MOST_NAMES_OF_A_PHOTO
from raycap.locations import Location
from raycap.models.encoders import Matcher
from raycap.models.naming import Name, Naming, Verdict
from raycap.models.weights import Tensors, read_tensors

SHARPNESS = 5.0
"""Of the kernel, exp(SHARPNESS (cosine - 1))."""
_NOISE = 0.01
_NO_NAME = -4.0
"""SigLIP's logit at which a name's text is as likely as none."""
_LEAST_TRUST = 0.4
"""The prior's weight for a name with many photos. With none it is 1."""
_THRESHOLDS = (0.3, 0.55)
_CLEAR_LEAD = 0.1
_FEWEST_PHOTOS, _LEAST_FOUND = 4, 0.8
_TEXTS_AT_ONCE = 32


class Example(NamedTuple):
    embedding: Tensor
    names: tuple[str, ...]
    """By `label_key`. It lacks all others."""


def text_embeddings(matcher: Matcher, phrases: Sequence[str]) -> Tensor:
    texts = [f"a photo of {phrase.lower()}." for phrase in phrases]  # as SigLIP was trained
    parts = (texts[start : start + _TEXTS_AT_ONCE] for start in range(0, len(texts), _TEXTS_AT_ONCE))
    return torch.cat([matcher.embed(part) for part in parts]).cpu()


def name_texts(matcher: Matcher, names: Iterable[Name]) -> Tensor:
    """(names, width + 1): from a unit embedding and a 1 to each name's logit, over that of no name."""
    texts = (
        text_embeddings(matcher, [name.said[0] for name in names]) * matcher.model.logit_scale.exp().item()
    )
    return F.pad(texts, (0, 1), value=matcher.model.logit_bias.item() - _NO_NAME)


class Tagger(Tensors):
    """It keeps its examples, so that it can take more names with no earlier photo."""

    texts: Tensor  # (names, width + 1)
    trust: Tensor  # (names,)
    photos: Tensor  # (examples, width)
    shows: Tensor  # (examples, names)
    weights: Tensor  # (examples, names)
    threshold: Tensor

    @classmethod
    def load(cls, file: Location) -> "Tagger":
        return cls(read_tensors(file, "tagger"))

    @classmethod
    def fit(cls, naming: Naming, texts: Tensor, examples: Sequence[Example]) -> tuple["Tagger", Naming]:
        """The naming comes back saying which names need more photos."""
        photos = torch.stack([one.embedding for one in examples]) if examples else texts[:0, :-1]
        shows = torch.zeros(len(examples), len(naming.names), dtype=torch.bool)
        for row, example in zip(shows, examples, strict=True):
            row[:] = torch.tensor([key in example.names for key in naming.names])
        trust = _LEAST_TRUST + (1 - _LEAST_TRUST) / (1 + shows.sum(dim=0))
        tagger = cls({"texts": texts, "trust": trust, "photos": photos.half(), "shows": shows})

        unit = F.normalize(tagger.photos.double())
        inverse = torch.linalg.inv(tagger._kernel(unit).add_(_NOISE * torch.eye(len(unit))))
        weights = inverse @ (shows.double() - tagger._prior(unit))
        left_out = shows.double() - weights / inverse.diag()[:, None]  # each photo's scores from the others
        tagger.register_buffer("weights", weights.float())
        tagger.register_buffer("threshold", torch.tensor(_threshold(left_out, shows)))

        verdicts = zip(tagger._decide(left_out, naming), examples, strict=True)
        found = Counter(key for verdict, one in verdicts for key in verdict.names if key in one.names)
        counts = dict(zip(naming.names, shows.sum(dim=0).tolist(), strict=True))
        lacks = {
            key: 0 < own < _FEWEST_PHOTOS or found[key] < _LEAST_FOUND * own for key, own in counts.items()
        }
        names = {
            key: name.model_copy(update={"needs_photos": lacks[key]}) for key, name in naming.names.items()
        }
        return tagger, naming.model_copy(update={"names": names})

    def examples(self, keys: Iterable[str]) -> list[Example]:
        """`keys` are those of its naming."""
        every = list(keys)
        shown = (tuple(every[column] for column in row.nonzero()[:, 0]) for row in self.shows)
        return list(map(Example, self.photos, shown))

    def forward(self, embeddings: Tensor) -> Tensor:
        """(photos, names): about 1 where the photo shows the name, and about 0 elsewhere."""
        unit = F.normalize(embeddings.cpu().double())
        return self._prior(unit) + self._kernel(unit) @ self.weights.double()

    def verdicts(self, embeddings: Tensor, naming: Naming) -> list[Verdict]:
        return self._decide(self(embeddings), naming)

    def _prior(self, unit: Tensor) -> Tensor:
        logits = F.pad(unit, (0, 1), value=1) @ self.texts.double().T
        return self.trust * F.pad(logits, (0, 1)).softmax(dim=1)[:, :-1]

    def _kernel(self, unit: Tensor) -> Tensor:
        return (unit @ F.normalize(self.photos.double()).T).sub_(1).mul_(SHARPNESS).exp_()

    def _decide(self, scores: Tensor, naming: Naming) -> list[Verdict]:
        """A photo gets several names only where an example had several."""
        keys, has_several = list(naming.names), bool((self.shows.sum(dim=1) > 1).any())
        threshold, verdicts = self.threshold.item(), []
        best = scores.topk(min(MOST_NAMES_OF_A_PHOTO, len(keys)))
        for values, columns in zip(best.values.tolist(), best.indices.tolist(), strict=True):
            names = tuple(keys[own] for value, own in zip(values, columns, strict=True) if value > threshold)
            kind = naming.names[keys[columns[0]]].kind
            is_alike = [naming.names[keys[own]].kind == kind for own in columns]
            first, *rivals = compress(values, is_alike)
            is_close = bool(kind and rivals) and first - rivals[0] < _CLEAR_LEAD and not has_several
            if names and not is_close:
                verdicts.append(Verdict(names if has_several else names[:1]))
            else:
                together = first + sum(max(own, 0) for own in rivals)
                verdicts.append(Verdict(kind=kind if together > threshold else ()))
        return verdicts


def _threshold(left_out: Tensor, shows: Tensor) -> float:
    """A little below the scores of 95% of the named photos, since others will be less like them.

    But above those of 90% of the photos with no name.
    """
    named, unnamed = left_out[shows & (shows.sum(dim=0) > 1)], left_out[~shows.any(dim=1)].amax(dim=1)
    keeps = 0.9 * named.quantile(0.05).item() if len(named) else sum(_THRESHOLDS) / 2
    refuses = unnamed.quantile(0.9).item() if len(unnamed) else 0.0
    return min(max(keeps, refuses, _THRESHOLDS[0]), _THRESHOLDS[1])
