"""A PS3 worker's parts: the grown captioner, the completer, and the stream of completed batches."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import nn

from raycap.decoding.settings import SearchSettings
from raycap.locations import Location, location
from raycap.models.predictor import LabelPredictor
from raycap.models.trained import TrainedModel, build_captioner
from raycap.recipes.ps3_corpus import LabelledCorpus
from raycap.recipes.settings import PS3Settings
from raycap.recipes.stage import Feed, Feeding
from raycap.recipes.workshop import Networks, Workshop
from raycap.training.completion import Completer, OnlineCompletions
from raycap.training.offline import OfflineCompletions, completion_file


class PS3Workshop(Workshop[PS3Settings]):
    corpus: LabelledCorpus

    @cached_property
    def labels(self) -> list[str]:
        return list(self.corpus.constraints.forms)

    @cached_property
    def new_words(self) -> torch.Tensor:
        """(vocab,). Words that are part of a longer phrase have other uses, and are left out."""
        words = {form for label in self.corpus.unmentioned for form in self.corpus.constraints.forms[label]}
        return torch.tensor([word in words for word in self.vocabulary.words], device=self.device)

    def completer(self, search: SearchSettings) -> Completer:
        settings = self.settings
        return Completer(
            self.corpus.constraints, self.vocabulary, search, self.channels, settings.precision, settings.seed
        )

    def build(self, name: str) -> nn.Module:
        if name == "predictor":
            return LabelPredictor(self.channels, len(self.labels))
        network = super().build(name)
        if self.settings.start:
            weights = TrainedModel.load(location(self.settings.start)).captioner.state_dict()
            old, grown = weights["embedding.weight"], network.state_dict()["embedding.weight"]
            network.load_state_dict(weights | {"embedding.weight": torch.cat([old, grown[len(old) :]])})
        return network


@contextmanager
def completions(workshop: PS3Workshop, networks: Networks, feeding: Feeding) -> Iterator[Feed]:
    from raycap.cluster.pool import Pool, complete_all

    settings, model, worker = workshop.settings, networks.captioner, feeding.worker
    own = settings.completion
    search = SearchSettings(
        beam_size=own.beam_size,
        max_words=settings.search.max_words,
        min_words=own.min_words,
        block_repeats=own.block_repeats,
    )
    completer = replace(workshop.completer(search), noise=own.noise)
    build = partial(
        build_captioner, workshop.blueprint.captioner, len(workshop.vocabulary), workshop.channels
    )

    def complete_round(number: int) -> list[Location]:
        folder = feeding.folder / "completions" / f"round-{number + 1}"
        complete_all(model, build, completer, worker.actors, workshop.corpus.partial, number, folder)
        return [completion_file(shard, folder) for shard in workshop.corpus.partial]

    if own.mode == "offline":
        yield OfflineCompletions(
            feeding.batches, complete_round, -(-settings.ps3.steps // own.rounds), feeding.start
        )
    elif not worker.actors.count:
        yield OnlineCompletions(model, completer, feeding.batches, step=feeding.start)
    else:
        with worker.beside_actors():
            pool = Pool(build, completer, worker.actors)
            yield OnlineCompletions(model, completer, feeding.batches, pool, own.staleness, feeding.start)
            pool.close()  # after a failure they end with their owner, and no worker waits for another
