"""The judges of the loop, which say how well a sentence fits a photo, and how much each of them knows.

A judge puts photos and sentences into one space. `text` is SigLIP's. For the others the generator draws the
sentence several times, and the drawings are seen in one of the spaces of `perception.py`.
"""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import scipy.optimize
import scipy.special
import torch
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from raycap.cluster.peers import gather
from raycap.data.shards import Shards, column
from raycap.decoding.protocol import encode_captions
from raycap.engine.model import Batch, Context, Networks
from raycap.lstm.backbone import to_pictures
from raycap.methods.reranker import RerankerData, WrittenVotes
from raycap.methods.self_critical import log_probabilities
from raycap.models.captioner import Captioner
from raycap.models.features import embeddings_by_id
from raycap.papers import perception
from raycap.papers.features import DrawingBatch, small_pixels
from raycap.tagging.siglip import image_projection, read_caption_embeddings

TEXT = "text"
SPACES = {"colours": perception.colours, "edges": perception.edges}
JUDGES = (TEXT, *SPACES)
_DESCRIPTIONS = {
    TEXT: "SigLIP's text side",
    "colours": "the drawings' colours",
    "edges": "the drawings' edges",
}

_UNMEASURED_WEIGHT = 8.0
_LEAST_EVIDENCE = 3.0
"""The log-likelihood that the judges must add. Three that know nothing add so much once in about 25 times."""
_WEIGHT_DECAY = 1e-3
"""It keeps finite the weight of a judge that is always right."""
_CIDER_FOR_A_LOGIT = 0.1
"""What the fit of a proposal's own drawings counts beside its votes."""
_DRAWN_SHARE = 0.25
"""Of a photo's proposals, those with the most votes are drawn."""
_PIXELS_AT_ONCE = 1 << 17

Codes = dict[str, Tensor]
"""For each judge, (photos or sentences, width)."""


class JudgeWeights(nn.Module):
    """A judge's cosine times its weight is a logit. This is a network so that checkpoints hold it."""

    weights: Tensor
    is_set: Tensor
    measured_photos: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("weights", torch.zeros(len(JUDGES)))
        self.register_buffer("is_set", torch.zeros(()))
        self.register_buffer("measured_photos", torch.zeros(()))

    def set(self, weights: Mapping[str, float], measured_photos: int) -> None:
        self.weights.copy_(torch.tensor([weights.get(name, 0.0) for name in JUDGES], device="cpu"))
        self.is_set.fill_(1)
        self.measured_photos.fill_(measured_photos)

    def by_name(self) -> dict[str, float]:
        """Of the judges that weigh anything."""
        return {name: weight for name, weight in zip(JUDGES, self.weights.tolist(), strict=True) if weight}

    def finding(self) -> str:
        photos = int(self.measured_photos)
        if not photos:
            return "No captioned photos were held out to measure the loop's judges, so they weigh alike."
        if not self.by_name():
            return (
                f"On {photos:,} held-out photos no judge knew more than the captioner, "
                "so the loop learnt from the written captions alone."
            )
        weights = ", ".join(f"{_DESCRIPTIONS[name]} {weight:.1f}" for name, weight in self.by_name().items())
        return (
            f"On {photos:,} held-out photos these judges knew more than the captioner, and weigh: {weights}."
        )


@dataclass(frozen=True)
class NewJudgeWeights:
    kind: ClassVar[str] = "judge weights"

    def __call__(self, context: Context) -> JudgeWeights:
        return JudgeWeights()


@dataclass(frozen=True)
class JudgeData:
    """All that the judges are made of, beside the generator."""

    voters: Shards
    """The captioned photos whose captions vote."""
    held_out: int
    """How many of the first voters no pre-training has seen."""
    drawings: int
    """Of each sentence."""
    siglip: RerankerData | None
    """Its embeddings of the photos, and of the voters' captions."""

    def without_unlabelled(self) -> "JudgeData":
        siglip = self.siglip and replace(self.siglip, photos=self.siglip.photos[:1])
        return replace(self, siglip=siglip)

    @property
    def names(self) -> list[str]:
        return [TEXT] * bool(self.siglip) + list(SPACES) * bool(self.drawings)


class Judges:
    """They draw with the generator as it was when they were made, and each distinct sentence only once."""

    @torch.no_grad()
    def __init__(self, data: JudgeData, context: Context, networks: Networks) -> None:
        self.data = data
        self.context = context
        self.spaces = SPACES if data.drawings else {}
        self.text_encoder = networks.damsm.text
        self.generator = deepcopy(networks.gan.average).eval()
        # With the same noise for all, the drawings of two sentences differ by their words alone.
        self.noise = self.generator.noise(data.drawings, torch.Generator("cpu").manual_seed(0))
        self.drawn: dict[tuple[int, ...], Codes] = {}

        self.captions_by_photo: list[list[str]] = list(column(data.voters, "captions"))
        written = self._drawn([caption for captions in self.captions_by_photo for caption in captions])
        self.embeddings: dict[str, Tensor] = {}
        if data.siglip and data.siglip.siglip:
            written[TEXT] = torch.cat(read_caption_embeddings(data.siglip.voter_captions)).to(context.device)
            self.project = image_projection(data.siglip.siglip, context.device)
            for shards in data.siglip.photos:
                self.embeddings |= embeddings_by_id(shards)

        of_shards = []
        for shard in data.voters:
            rows = shard.read(["id", "small_pixels"])
            pictures = to_pictures(small_pixels(rows, context.device))
            of_shards.append(self._seen(rows["id"].to_pylist(), pictures))
        voter_photos = _joined(of_shards)

        # Drawings differ from photos in ways that say nothing of any one, so each side has its own centre.
        self.centre_of_sentences = {name: codes.mean(dim=0) for name, codes in written.items()}
        self.centre_of_photos = {name: codes.mean(dim=0) for name, codes in voter_photos.items()}
        self.written = _centred(written, self.centre_of_sentences)
        self.voter_photos = _centred(voter_photos, self.centre_of_photos)

    def photos(self, batch: DrawingBatch) -> Codes:
        return _centred(self._seen(batch.ids, batch.small_pictures), self.centre_of_photos)

    def sentences(self, texts: Sequence[str]) -> Codes:
        """By their drawings alone. SigLIP's text side is too slow to read every proposal."""
        return _centred(self._drawn(texts), self.centre_of_sentences)

    def _seen(self, ids: Sequence[str], pictures: Tensor) -> Codes:
        codes = {name: space(pictures) for name, space in self.spaces.items()}
        if self.embeddings:
            embeddings = torch.stack([self.embeddings[photo] for photo in ids])
            codes[TEXT] = self.project(embeddings.to(self.context.device))
        return codes

    def _drawn(self, texts: Sequence[str]) -> Codes:
        """The mean over each sentence's drawings."""
        if not self.spaces:
            return {}
        tokenizer = self.context.tokenizer
        words = [tokenizer.split(text) for text in texts]
        keys = [tuple(tokenizer.encode(of_text)) for of_text in words]
        new = {key: of_text for key, of_text in zip(keys, words, strict=True) if key not in self.drawn}

        new_keys = list(new)
        at_once = max(_PIXELS_AT_ONCE // (self.data.drawings * self.generator.side**2), 1)
        for start in range(0, len(new_keys), at_once):
            part = new_keys[start : start + at_once]
            ids = encode_captions([new[key] for key in part], tokenizer).to(self.context.device)
            means = self._mean_codes(ids)
            for row, key in enumerate(part):
                self.drawn[key] = {name: codes[row : row + 1].half() for name, codes in means.items()}
        return _joined([self.drawn[key] for key in keys])

    def _mean_codes(self, ids: Tensor) -> Codes:
        count = self.data.drawings
        text = self.text_encoder(ids)
        repeated = type(text)(*(part.repeat_interleave(count, dim=0) for part in text))
        with self.context.autocast():
            pictures = self.generator(repeated, self.noise.repeat(len(ids), 1)).pictures[-1]
        return {
            name: space(pictures).unflatten(0, (len(ids), count)).mean(dim=1)
            for name, space in self.spaces.items()
        }


def _joined(parts: Sequence[Codes]) -> Codes:
    return {name: torch.cat([part[name] for part in parts]).float() for name in parts[0]}


def _centred(codes: Codes, centres: Codes) -> Codes:
    return {name: F.normalize(codes[name] - centres[name]) for name in codes}


class JudgedReranker:
    """Scores a photo's proposals by the written captions' votes, and the best of them by their drawings too.

    docs/turbo.md has the formula.
    """

    def __init__(self, judges: Judges, weights: Mapping[str, float]) -> None:
        self.judges = judges
        self.weights = weights
        self.device = judges.context.device
        fit_for_voters = self._fit(judges.voter_photos, judges.written)
        self.votes = WrittenVotes(judges.captions_by_photo, fit_for_voters)

    def __call__(self, proposals: Sequence[str], photo: Batch) -> Tensor:
        assert isinstance(photo, DrawingBatch)
        distinct = list(dict.fromkeys(proposals))
        with torch.autocast(self.device.type, enabled=False):
            codes = self.judges.photos(photo)
            (fit_of_written,) = self._fit(codes, self.judges.written)
            scores = self.votes(distinct, fit_of_written)
            if self.weights.keys() & SPACES.keys():
                count = min(max(round(_DRAWN_SHARE * len(proposals)), 2), len(distinct))
                best = scores.topk(count).indices
                (fit,) = self._fit(codes, self.judges.sentences([distinct[index] for index in best.tolist()]))
                scores[best] += _CIDER_FOR_A_LOGIT * (fit - fit.min())  # so none falls behind the undrawn
        return scores[list(map(distinct.index, proposals))]

    def _fit(self, photos: Codes, sentences: Codes) -> Tensor:
        """(photos, sentences) logits."""
        names = [name for name in sentences if name in self.weights]
        of_each_judge = [self.weights[name] * photos[name] @ sentences[name].T for name in names]
        return torch.stack(of_each_judge).sum(dim=0)


@torch.no_grad()
def weigh_judges(judges: Judges, captioner: Captioner) -> dict[str, float]:
    """Beside a captioner that has not learnt from the held-out photos. All workers call this."""
    data = judges.data
    count = data.held_out
    if not count:
        return dict.fromkeys(data.names, _UNMEASURED_WEIGHT)

    first_captions = np.cumsum([0, *map(len, judges.captions_by_photo)])[:count].tolist()
    cosines = {
        name: judges.voter_photos[name][:count] @ judges.written[name][first_captions].T
        for name in data.names
    }
    captions = [captions[0] for captions in judges.captions_by_photo[:count]]
    of_captioner = _log_likelihoods(data.voters, captions, judges.context, captioner)
    return gather([measured_weights(of_captioner, cosines)])[0]


def _log_likelihoods(
    voters: Shards, captions: Sequence[str], context: Context, captioner: Captioner
) -> Tensor:
    """(photos, captions): of each caption for each of as many first voters, by the captioner."""
    ids = encode_captions(list(map(context.tokenizer.split, captions)), context.tokenizer).to(context.device)
    of_photos: list[Tensor] = []
    for shard in voters:
        if len(of_photos) < len(captions):
            rows = shard.read(context.model.columns, count=len(captions) - len(of_photos))
            features = context.model.features(rows, context.device)
            for row in range(len(rows)):
                of_photos.append(log_probabilities(captioner, features[row : row + 1], ids[None]))
    return torch.cat(of_photos)


def measured_weights(of_captioner: Tensor, cosines: Mapping[str, Tensor]) -> dict[str, float]:
    """The judges' weights with which the captioner and they together best find each caption's photo.

    All are (photos, captions), with the true pairs on the diagonal. No judge gets a weight if together they
    add no more than luck might. Testing them one by one would drop each of two that know the same thing.
    """
    scores = torch.stack([of_captioner, *cosines.values()], dim=2).cpu().double().numpy()
    weights, with_judges = _logistic_regression(scores)
    _, without_judges = _logistic_regression(scores[:, :, :1])
    if with_judges - without_judges < _LEAST_EVIDENCE:
        return {}
    return {name: weight for name, weight in zip(cosines, weights[1:].tolist(), strict=True) if weight}


def _logistic_regression(scores: NDArray[np.float64]) -> tuple[NDArray[np.float64], float]:
    """The best weights of 0 or more for (photos, captions, judges) scores, and their log-likelihood."""
    of_true_pairs = np.einsum("iij->j", scores)

    def loss_and_gradient(weights: NDArray[np.float64]) -> tuple[float, NDArray[np.float64]]:
        log_posterior = scipy.special.log_softmax(scores @ weights, axis=0)  # over the photos
        loss = -np.trace(log_posterior) + _WEIGHT_DECAY * weights @ weights / 2
        expected = np.einsum("pc,pcj->j", np.exp(log_posterior), scores)
        return loss, expected - of_true_pairs + _WEIGHT_DECAY * weights

    start = np.zeros(scores.shape[2])
    best = scipy.optimize.minimize(loss_and_gradient, start, jac=True, bounds=[(0, None)] * len(start))
    return best.x, -float(best.fun)
