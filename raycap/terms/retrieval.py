"""The loop through an image-text model: a caption is good when its embedding finds its photo among others."""

from collections.abc import Callable

import torch

from raycap.data.shards import column
from raycap.engine.context import Context, Networks
from raycap.engine.stage import Corpus, Term
from raycap.models.image_text import Matcher
from raycap.objectives.batch import Batch
from raycap.objectives.captioning import expectation, scored_samples
from raycap.training.features import read_regions
from raycap.training.loop import Loss

_PHOTOS_TO_CHOOSE_FROM = 256  # among more, only an odd caption would find its photo
_LEAST_SPREAD = 1.0  # in nats; samples that all find their photo teach nothing


class Retrieval(Term):
    """-E[log p(photo | caption)]. Alone it would wear the language down, so its stage has captions too."""

    decided_by = ("samples",)

    def inputs(self, corpus: Corpus) -> list[object]:
        assert corpus.embedded
        return [corpus.embedded.model.name, corpus.embedded.model.revision]

    def bind(self, context: Context, networks: Networks) -> Callable[[Batch], Loss]:
        settings, device, embedded = context.settings, context.device, context.corpus.embedded
        assert embedded
        match = Matcher(embedded.model, device)
        channels = match.model.config.vision_config.hidden_size
        places = {name: place for place, name in enumerate(column(embedded.shards, "id"))}
        photos = torch.cat(
            [
                read_regions(own.read(["features"]), "features", channels, device).half()
                for own in embedded.shards
            ]
        )[:, 0]
        # Shards are shuffled, so the photos after a photo are a random sample.
        following = torch.arange(min(len(photos), _PHOTOS_TO_CHOOSE_FROM), device=device)

        def loss(batch: Batch) -> Loss:
            samples = scored_samples(
                networks.captioner, batch.features, settings.samples, settings.search.max_words + 1
            )
            own = following.new_tensor([places[name] for name in batch.ids])
            captions = [list(map(context.codec.text, rows)) for rows in samples.ids.tolist()]
            logits = match(captions, photos[(own[:, None] + following) % len(photos)])
            rewards = logits.log_softmax(dim=2)[:, :, 0]
            scaled = expectation(
                rewards / (rewards.std(dim=1, keepdim=True) + _LEAST_SPREAD), samples.log_probability
            )
            reward = rewards.mean() + scaled - scaled.detach()
            found = (logits.argmax(dim=2) == 0).float().mean()
            return Loss(-reward, {"retrieval": reward, "photos_found": found})

        return loss
