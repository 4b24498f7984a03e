"""What every worker does: train the stages that are not in the cache, and evaluate the compared ones."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from raycap.cluster.loop import Worker
from raycap.data.results import write_results
from raycap.data.stream import Stream
from raycap.evaluation.validation import caption_shards
from raycap.files import fingerprint, writing
from raycap.metrics.captions import Scores
from raycap.models.weights import load_weights, save_weights
from raycap.recipes.stage import Feed, Feeding, Recipe, Stage
from raycap.recipes.workshop import Corpus, Networks, Workshop
from raycap.runs.events import Pictured, Sampled, Scored
from raycap.runs.folder import RunFolder, flatten
from raycap.runs.home import cache, source_fingerprint
from raycap.training.peers import wait_for_all
from raycap.training.steps import Terms

_SECOND = "-second"
_DECIDE_EVERY_STAGE = ("seed", "precision", "captions_per_image", "search.max_words", "captioner.min_count")
_CODE_THAT_TRAINS = ("text", "data", "metrics", "decoding", "models", "objectives", "training", "recipes")


@dataclass(frozen=True)
class Program:
    """The driver decides every path, so all workers agree on what is cached."""

    recipe: Recipe[Any]
    corpus: Corpus
    run: RunFolder
    checkpoints: dict[str, Path]
    streams: dict[str, Stream]
    """Of the stages that have to train."""

    @classmethod
    def plan(cls, recipe: Recipe[Any], corpus: Corpus, run: RunFolder, workers: int) -> "Program":
        values = flatten(recipe.settings.model_dump())
        shared = [
            source_fingerprint(*_CODE_THAT_TRAINS),
            corpus.lexicon.vocabulary.words,
            corpus.lexicon.vectors_version,
            workers,
        ]
        checkpoints: dict[str, Path] = {}
        streams: dict[str, Stream] = {}
        for stage in recipe.stages():
            wanted = {*stage.settings, *_DECIDE_EVERY_STAGE}
            settings = {
                name: value for name, value in values.items() if {name, name.partition(".")[0]} & wanted
            }
            earlier = [checkpoints[other.name].name for other in stage.after]
            # Not by name, so that a control gets the same batches.
            seed = _seed(recipe.settings.seed, len(stage.after), stage.trains)
            parts = {stage.name: (stage.reads, ("captions", *stage.columns), stage.schedule.batch_size)}
            if second := stage.second:
                parts[stage.name + _SECOND] = (second.reads, second.columns, second.batch_size)
            own = {
                name: Stream(
                    getattr(corpus, reads), columns, stage.schedule.steps, -(-size // workers) * workers, seed
                )
                for name, (reads, columns, size) in parts.items()
            }
            # A shard's folder names its features, and its file its content.
            data = [[(s.path.parent.name, s.path.name) for s in stream.shards] for stream in own.values()]
            key = fingerprint([shared, data, settings, stage.schedule.model_dump(), stage.inputs, earlier])
            checkpoints[stage.name] = cache("stages", f"{stage.name}-{key}.safetensors")
            if not checkpoints[stage.name].exists():
                streams |= own
        return cls(recipe, corpus, run, checkpoints, streams)

    def __call__(self, worker: Worker) -> None:
        workshop = self.recipe.workshop(self.corpus, worker.device)
        stages = self.recipe.stages()
        for stage in stages:
            if stage.name in self.streams:
                self._train(stage, workshop, worker)
            if worker.rank == 0:
                self.run.keep_checkpoint(stage.name, self.checkpoints[stage.name])
                self.run.keep_completions(self._completions(stage))
            if stage.compared:
                self._evaluate(stage, workshop, worker, self.recipe.gives_model and stage is stages[-1])

    def networks(self, stage: Stage, workshop: Workshop[Any], trained: bool = False) -> Networks:
        """The networks as the stage starts with them, or as it leaves them."""
        networks = Networks()
        sources = {
            name: other
            for other in (*stage.pictured_with, *stage.after, *[stage] * trained)
            for name in other.trains
        }
        for name in dict.fromkeys((*sources, *stage.trains)):
            torch.manual_seed(_seed(self.recipe.settings.seed, name))  # equal on all workers
            networks.add_module(name, network := workshop.build(name))
            if name in sources:
                load_weights(self.checkpoints[sources[name].name], {name: network})
            if trained or name not in stage.trains:
                network.requires_grad_(False).eval()
        return networks.to(workshop.device)

    def _train(self, stage: Stage, workshop: Workshop[Any], worker: Worker) -> None:
        networks, stream = self.networks(stage, workshop), self.streams[stage.name]
        step = stage.make_step(workshop, networks)
        torch.manual_seed(_seed(stream.seed, worker.rank))

        with self._feed(stage, workshop, networks, worker) as feed:
            items: list[Any] = []

            def train(rows: pa.Table) -> Terms:
                items[:] = [next(feed)] if feed else []
                return step(workshop.collate(rows), *items)

            def show(done: int) -> None:
                if worker.rank == 0:
                    self._show(stage.name, done, workshop, networks, items, worker)

            worker.train(stage.name, stream.steps, stream.batch_size, train, show)
        if worker.rank == 0:
            save_weights(
                self.checkpoints[stage.name], {name: getattr(networks, name) for name in stage.trains}
            )
        wait_for_all()

    def _feed(
        self, stage: Stage, workshop: Workshop[Any], networks: Networks, worker: Worker
    ) -> AbstractContextManager[Feed | None]:
        if not stage.second:
            return nullcontext()
        batches = worker.batches(stage.name + _SECOND, self.streams[stage.name + _SECOND].batch_size)
        return stage.second.feed(workshop, networks, Feeding(worker, batches, self._completions(stage)))

    def _completions(self, stage: Stage) -> Path:
        return cache("completions", self.checkpoints[stage.name].stem)

    def _show(
        self,
        stage: str,
        done: int,
        workshop: Workshop[Any],
        networks: Networks,
        items: list[Any],
        worker: Worker,
    ) -> None:
        with _evaluating(networks):
            grid = self.recipe.picture(workshop, networks)
        if grid:
            with writing(file := self.run.picture(stage, done)) as scratch:
                grid.save(scratch, "PNG")
            worker.emit(Pictured(stage, done, file))
        for item in items:
            worker.emit(Sampled(stage, done, self.recipe.samples(workshop, item)))

    def _evaluate(self, stage: Stage, workshop: Workshop[Any], worker: Worker, is_result: bool) -> None:
        networks = self.networks(stage, workshop, trained=True)
        model = workshop.model(networks)
        if worker.rank == 0:
            model.save(self.run.model(None if is_result else stage.name))
        plain = caption_shards(model, self.corpus.val, workshop.collate)
        worker.emit(Scored(stage.name, self.recipe.more_scores(workshop, networks)))
        for suffix, captions in {"": plain, **self.recipe.more_captions(workshop, networks)}.items():
            if worker.rank == 0:
                write_results(self.run.captions(stage.name + suffix), captions)
            if suffix.startswith("_"):
                worker.emit(Scored(stage.name + suffix, Scores({}, [])))


def _seed(*parts: object) -> int:
    return int(fingerprint(parts), 16) >> 1


@contextmanager
def _evaluating(networks: Networks) -> Iterator[None]:
    training = [module for module in networks.modules() if module.training]
    networks.eval()
    try:
        yield
    finally:
        for module in training:
            module.training = True
