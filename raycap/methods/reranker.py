"""How the loop chooses among a photo's proposed captions. docs/turbo.md has the formula.

Captions vote on each proposal with their CIDEr-D against it. The voters are the user's captions and, where
there is a drawing model, the proposals themselves. A voter weighs as much as its drawing fits the photo.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from raycap.data.record import Record, Records
from raycap.data.shards import Shards, column
from raycap.engine.features import FeatureCache
from raycap.engine.model import Batch, Context, Networks
from raycap.metrics.cider import DocumentFrequencies
from raycap.metrics.ngrams import Tokens
from raycap.metrics.reward import CiderMatrix, ended
from raycap.models.features import FeatureExtractor, read_embeddings
from raycap.models.hub import HubModel
from raycap.tagging.siglip import (
    CaptionEmbeddings,
    ImageEmbeddings,
    TextEncoder,
    image_projection,
    read_caption_embeddings,
)
from raycap.text.tokenizer import tokenize

IMAGE_TO_IMAGE = 1 / 6
"""Scales the cosines of two pictures, which lie six times as far apart as those of texts with pictures."""
_PHOTOS_FOR_THE_USUAL_FIT = 5000

DrawingFit = Callable[[Sequence[str], Batch], Tensor]
"""Draws each text, and gives the logit of its weight: how well the drawing fits the batch's one photo."""


class Drawer(Protocol):
    def bind(self, reranker: "Reranker", context: Context, networks: Networks) -> DrawingFit: ...


@dataclass(frozen=True)
class RerankerData:
    """All that a `Reranker` is made of."""

    siglip: HubModel | None
    """Embeds the photos and the user's captions. Without it, the mean of a photo's features serves."""
    channels: int | None
    """Of those features."""
    photos: tuple[Shards, ...]
    """The embeddings of each source's photos."""
    voters: Shards
    """Those of the captioned photos whose captions vote."""
    voter_captions: Shards = ()
    """SigLIP's embeddings of these captions."""
    drawer: Drawer | None = None
    """Of the proposals. Without one they do not vote."""
    taught_words: frozenset[str] = frozenset()
    """No caption of the user's has these, so those captions do not vote where one is proposed."""

    @classmethod
    def prepare(
        cls,
        cache: FeatureCache,
        embedder: FeatureExtractor,
        captioned: Records,
        most_captions: int,
        photos: Sequence[Records],
        channels: int | None = None,
    ) -> "RerankerData":
        """Without `channels` the embedder is SigLIP, and its text side embeds the captions."""
        voters = first_with_captions(captioned, most_captions)
        store = cache.extract(embedder, [*voters, *(photo for of_source in photos for photo in of_source)])
        voters = [photo for photo in voters if store.key(photo) in store.places]
        of_sources = tuple(map(store.shards, photos))
        if channels:
            return cls(None, channels, of_sources, store.shards(voters))

        assert isinstance(embedder, ImageEmbeddings)
        caption_store = cache.extract(CaptionEmbeddings(embedder.model), voters)
        return cls(embedder.model, None, of_sources, store.shards(voters), caption_store.shards(voters))


def first_with_captions(photos: Records, captions: int) -> list[Record]:
    """Photos come shuffled, so the first that have so many captions are a random sample."""
    chosen = []
    for photo in photos:
        if captions <= 0:
            break
        chosen.append(photo)
        captions -= len(photo.captions)
    return chosen


class WrittenVotes:
    """The user's captions vote on proposals with their CIDEr-D, each as much as it fits the photo."""

    def __init__(self, captions_by_photo: Sequence[Sequence[str]], fit_for_some_photos: Tensor) -> None:
        """`fit_for_some_photos` are (photos, written captions) logits."""
        tokenized = [list(map(tokenize, captions)) for captions in captions_by_photo]
        self.frequencies = DocumentFrequencies.of([ended(tokenized)])
        self.matrix = self.votes_of([caption for captions in tokenized for caption in captions])
        # Without this, a vague caption that fits every photo a little would outvote the others.
        self.usual_fit = fit_for_some_photos.logsumexp(dim=0)

    def __call__(self, proposals: Sequence[str], fit: Tensor) -> Tensor:
        """(proposals,), from the written captions' logits for one photo."""
        weights = (fit - self.usual_fit).softmax(dim=0)
        votes = torch.from_numpy(self.matrix(ended([list(map(tokenize, proposals))]))).to(weights)
        return votes @ (weights - 1 / len(weights))

    def votes_of(self, voters: Sequence[Tokens]) -> CiderMatrix:
        return CiderMatrix(ended([[caption] for caption in voters]), self.frequencies)


class Reranker:
    def __init__(self, data: RerankerData, sharpness: float, context: Context, networks: Networks) -> None:
        self.data = data
        self.sharpness = sharpness
        self.device = context.device

        shards = [shard for of_source in data.photos for shard in of_source]
        embeddings = read_embeddings(shards, data.channels).to(self.device)
        self.embedding_of = dict(zip(column(shards, "id"), embeddings, strict=True))

        voter_photos = read_embeddings(data.voters, data.channels).to(self.device)
        self.centre = F.normalize(voter_photos).mean(dim=0)
        captions_by_photo = list(column(data.voters, "captions"))

        # A written caption's "drawing" is its embedding, or with no text encoder that of its own photo.
        if data.siglip:
            self.project = image_projection(data.siglip, self.device)
            self.drawings = torch.cat(read_caption_embeddings(data.voter_captions)).to(self.device)
        else:
            photo_of_caption = [photo for photo, captions in enumerate(captions_by_photo) for _ in captions]
            self.drawings = self.centred(voter_photos)[photo_of_caption]

        some_photos = torch.stack(list(islice(self.embedding_of.values(), _PHOTOS_FOR_THE_USUAL_FIT)))
        self.written = WrittenVotes(captions_by_photo, self._fit_of_written(some_photos))
        self.fit_of_proposals = data.drawer.bind(self, context, networks) if data.drawer else None

    def __call__(self, proposals: Sequence[str], photo: Batch) -> Tensor:
        """(proposals,): their scores for the batch's one photo."""
        distinct = list(dict.fromkeys(proposals))
        index_of_each = list(map(distinct.index, proposals))
        captions = list(map(tokenize, distinct))
        scores = self.centre.new_zeros(len(distinct))

        if self.fit_of_proposals:
            weights = self.fit_of_proposals(distinct, photo).float()[index_of_each].softmax(dim=0)
            among_proposals = self.written.votes_of(captions)(ended([captions]))
            votes = torch.from_numpy(among_proposals).to(weights)[:, index_of_each]
            # Drawings that all fit alike tell nothing, and then the commonest proposal would win.
            unevenness = (weights - 1 / len(weights)).abs().sum()
            scores += unevenness * (votes * weights).sum(dim=1)

        if all(map(self.data.taught_words.isdisjoint, captions)):
            with torch.autocast(self.device.type, enabled=False):  # the votes lie close together
                (fit,) = self._fit_of_written(self.embedding_of[photo.ids[0]][None])
                scores += self.written(distinct, fit)
        return scores[index_of_each]

    def centred(self, embeddings: Tensor) -> Tensor:
        """What all photos share says nothing of one."""
        return F.normalize(F.normalize(embeddings.float()) - self.centre)

    def _fit_of_written(self, photos: Tensor) -> Tensor:
        """(photos, written captions) logits."""
        if self.data.siglip:
            return self.sharpness * self.project(photos) @ self.drawings.T
        return self.sharpness * IMAGE_TO_IMAGE * self.centred(photos) @ self.drawings.T


@dataclass(frozen=True)
class TextEmbeddingDrawer:
    """SigLIP "draws" a proposal as an embedding."""

    kind: ClassVar[str] = "text embedding"

    def bind(self, reranker: Reranker, context: Context, networks: Networks) -> DrawingFit:
        assert reranker.data.siglip
        encoder = TextEncoder(reranker.data.siglip, context.device)

        def fit(texts: Sequence[str], photo: Batch) -> Tensor:
            image = reranker.project(reranker.embedding_of[photo.ids[0]])
            return reranker.sharpness * (encoder.embed_captions(texts) * image).sum(dim=1)

        return fit
