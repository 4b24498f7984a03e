"""The small captioner learns from the best of its own samples, as its backbone's text side judges them."""

from collections.abc import Callable
from copy import deepcopy
from itertools import accumulate

import pyarrow as pa
import torch
import torch.nn.functional as F
from torch import Tensor

from raycap.decoding.sampling import fixed_samples
from raycap.engine.context import Context, Networks
from raycap.engine.stage import Corpus, Term
from raycap.models.image_text import Matcher
from raycap.objectives.batch import Batch
from raycap.objectives.captioning import cross_entropy
from raycap.objectives.picking import Jury
from raycap.text.tokenizer import tokenize
from raycap.text.vocabulary import END
from raycap.training.loop import Loss

_CROWD = 5000  # photos that show how well a written caption usually fits


class PickedCaptions(Term):
    """Cross-entropy on the picks. A policy gradient on the same votes ends in a few safe sentences.

    The samples are fixed ones of the stage's start, so a resumed stage picks the same again.
    """

    def inputs(self, corpus: Corpus) -> list[object]:
        return [(shard.path.parent.name, shard.path.name) for shard in corpus.drawn_captions]

    def bind(self, context: Context, networks: Networks) -> Callable[[Batch], Loss]:
        own, length = context.settings.picks, context.settings.search.max_words + 1
        start = deepcopy(networks.captioner).eval()
        embed = Matcher(context.settings.backbone, context.device).photo_side()
        jury, picked = self._jury(context, embed), dict[str, Tensor]()

        @torch.no_grad()
        @torch.autocast(context.device.type, enabled=False)  # the votes lie close together
        def pick(features: Tensor) -> Tensor:
            ids = fixed_samples(start, features, own.samples, length)
            best = jury(ids, embed(features[:, 0])).topk(own.kept).indices
            return F.pad(ids.take_along_dim(best[:, :, None], dim=1), (0, length - ids.shape[2]), value=END)

        def loss(batch: Batch) -> Loss:
            if new := [place for place, name in enumerate(batch.ids) if name not in picked]:
                picked.update(
                    zip([batch.ids[place] for place in new], pick(batch.features[new]), strict=True)
                )
            captions = torch.stack([picked[name] for name in batch.ids])
            value = cross_entropy(networks.captioner, batch.features, captions)
            return Loss(value, {"cross_entropy": value})

        return loss

    def _jury(self, context: Context, embed: Callable[[Tensor], Tensor]) -> Jury:
        rows = pa.concat_tables(own.read(["captions", "drawn"]) for own in context.corpus.drawn_captions)
        drawn = torch.tensor(rows["drawn"].combine_chunks().flatten().to_numpy(), device=context.device)
        written = [tokenize(text) for group in rows["captions"].to_pylist() for text in group]
        shards = self.source.shards
        before = accumulate((shard.rows for shard in shards), initial=0)
        crowd = [
            context.collate.regions(shard.read(["features"]), "features")[:, 0]
            for shard, count in zip(shards, before, strict=False)
            if count < _CROWD
        ]
        return Jury(
            written,
            drawn.view(len(written), -1),
            embed(torch.cat(crowd)),
            context.reward,
            context.settings.picks.sharpness,
        )
