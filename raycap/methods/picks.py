"""The small captioner learns from the best of its own samples, as its backbone's text side judges them."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from itertools import accumulate

import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from raycap.decoding.protocol import word_mask
from raycap.decoding.sampling import fixed_samples
from raycap.engine.context import Context, Networks
from raycap.engine.features import Batch
from raycap.engine.loader import Loader
from raycap.engine.loop import Loss
from raycap.engine.stage import Corpus, Source, Stage, Term
from raycap.methods.finetune import cross_entropy
from raycap.methods.rewards import reward_of
from raycap.methods.settings import PickSchedule, TrainSettings
from raycap.metrics.ngrams import Caption, NGrams
from raycap.metrics.reward import CiderMatrix, Reward, ended
from raycap.models.encoders import Matcher
from raycap.photos.record import Records
from raycap.photos.shards import Shards
from raycap.text.tokenizer import tokenize
from raycap.text.vocabulary import END, Vocabulary

_CROWD = 5000  # photos that show how well a written caption usually fits


def pick_stages(
    settings: TrainSettings, corpus: Corpus, captioned: Records, bare: Shards, loader: Loader
) -> list[Stage]:
    """Photos come shuffled, so the first captioned ones are a random jury."""
    own, model, columns = settings.picks, settings.backbone, ("id", "captions", "features")
    before = accumulate((len(photo.captions) for photo in captioned), initial=0)
    jurors = [photo for photo, count in zip(captioned, before, strict=False) if count < own.jury]
    drawn = loader.drawings(jurors, model)
    quarter = max(own.batch_size // 4, 1)
    sources = [Source("captioned", corpus.captioned, quarter, columns)]
    sources.append(Source("unlabelled", bare, max(own.batch_size - quarter, 1), columns))
    terms = [PickedCaptions(source, own, drawn, corpus.captioned) for source in sources]
    return [Stage(f"picks_{number + 1}", corpus, own, terms) for number in range(own.rounds)]


class Jury:
    """Each written caption votes with a sample's CIDEr-D against it, and weighs as much as it fits the photo.

    `drawn` are those captions' embeddings and `crowd` some photos', all of length 1.
    """

    def __init__(
        self, written: Sequence[Caption], drawn: Tensor, crowd: Tensor, reward: Reward, sharpness: float
    ) -> None:
        assert reward.frequencies
        assert isinstance(reward.vocabulary, Vocabulary)
        self.words = reward.vocabulary.words
        self.scores = CiderMatrix(ended([[caption] for caption in written]), reward.frequencies)
        self.keys = sharpness * drawn.T
        # Without this, a vague caption that fits every photo a little would outvote the others.
        self.usual_fit = (crowd @ self.keys).logsumexp(dim=0)

    def __call__(self, ids: Tensor, photos: Tensor) -> Tensor:
        """(images, samples), from (images, samples, length) ids. What suits any photo scores nothing."""
        lengths = word_mask(ids).sum(dim=2).tolist()
        samples = [
            [[self.words[word] for word in row[:length]] for row, length in zip(rows, own, strict=True)]
            for rows, own in zip(ids.tolist(), lengths, strict=True)
        ]
        votes = torch.from_numpy(self.scores(NGrams.of(samples))).to(photos).unflatten(0, ids.shape[:2])
        weights = (photos @ self.keys - self.usual_fit).softmax(dim=1)
        return (votes @ weights[:, :, None])[:, :, 0] - votes.mean(dim=2)


@dataclass(frozen=True)
class PickedCaptions(Term):
    """Cross-entropy on the picks. A policy gradient on the same votes ends in a few safe sentences.

    The samples are fixed ones of the stage's start, so a resumed stage picks the same again.
    """

    settings: PickSchedule
    jurors: Shards
    captioned: Shards

    def bind(self, context: Context, networks: Networks) -> Callable[[Batch], Loss]:
        own, length = self.settings, context.setup.max_words + 1
        start = deepcopy(networks.captioner).eval()
        embed = Matcher(context.setup.features.backbone, context.device).photo_side()
        jury, picked = self._jury(context, embed), dict[str, Tensor]()

        @torch.no_grad()
        @torch.autocast(context.device.type, enabled=False)  # the votes lie close together
        def pick(features: Tensor) -> Tensor:
            ids = fixed_samples(start, features, own.samples, length)
            best = jury(ids, embed(features[:, 0])).topk(own.kept).indices
            return F.pad(ids.take_along_dim(best[:, :, None], dim=1), (0, length - ids.shape[2]), value=END)

        def loss(batch: Batch) -> Loss:
            if new := [place for place, name in enumerate(batch.ids) if name not in picked]:
                picked.update(zip([batch.ids[at] for at in new], pick(batch.features[new]), strict=True))
            captions = torch.stack([picked[name] for name in batch.ids])
            value = cross_entropy(networks.captioner, batch.features, captions)
            return Loss(value, {"cross_entropy": value})

        return loss

    def _jury(self, context: Context, embed: Callable[[Tensor], Tensor]) -> Jury:
        rows = pa.concat_tables(own.read(["captions", "drawn"]) for own in self.jurors)
        drawn = torch.tensor(rows["drawn"].combine_chunks().flatten().to_numpy(), device=context.device)
        written = [tokenize(text) for group in rows["captions"].to_pylist() for text in group]
        shards = self.source.shards
        before = accumulate((shard.rows for shard in shards), initial=0)
        first = [shard for shard, count in zip(shards, before, strict=False) if count < _CROWD]
        crowd = [context.collate.regions(shard.read(["features"]), "features")[:, 0] for shard in first]
        reward = reward_of(context, self.captioned)
        drawn = drawn.view(len(written), -1)
        return Jury(written, drawn, embed(torch.cat(crowd)), reward, self.settings.sharpness)
