"""What every worker does: train the stages that are not finished, and evaluate the compared ones."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from raycap.cluster.loop import Worker
from raycap.data.results import write_results
from raycap.data.stream import Stream
from raycap.evaluation.validation import caption_shards
from raycap.files import fingerprint
from raycap.locations import Location
from raycap.metrics.captions import Scores
from raycap.models.weights import load_weights, peek_state
from raycap.recipes.stage import Feed, Feeding, Recipe, Stage
from raycap.recipes.stage_run import StageRun
from raycap.recipes.workshop import Corpus, Networks, Workshop
from raycap.runs.checkpoints import Checkpoints, Saved
from raycap.runs.events import Measured, Scored
from raycap.runs.folder import RunFolder, flatten
from raycap.runs.home import cache, source_fingerprint
from raycap.training.peers import wait_for_all

_SECOND = "-second"
_DECIDE_EVERY_STAGE = ("seed", "precision", "captions_per_image", "search.max_words", "captioner.min_count")
_CODE_THAT_TRAINS = ("text", "data", "metrics", "decoding", "models", "objectives", "training", "recipes")


@dataclass(frozen=True)
class Program:
    """The driver decides every path, so all workers agree on what is cached and where to resume."""

    recipe: Recipe[Any]
    corpus: Corpus
    run: RunFolder
    checkpoints: dict[str, Location]
    """Where each stage's finished weights are, or will be."""
    streams: dict[str, Stream]
    """Of the stages that have to train."""
    files: dict[str, Checkpoints] = field(default_factory=dict)
    resumed: dict[str, Saved] = field(default_factory=dict)
    """The stages that this run has begun or finished before."""

    @classmethod
    def plan(cls, recipe: Recipe[Any], corpus: Corpus, run: RunFolder, workers: int) -> "Program":
        program = cls(recipe, corpus, run, {}, {})
        shared = [corpus.lexicon.vocabulary.words, corpus.lexicon.vectors_version]
        made_with = [
            source_fingerprint(*_CODE_THAT_TRAINS),
            workers,
            getattr(recipe.settings, "actors", None),
        ]
        for stage in recipe.chosen_stages():
            program._plan(stage, shared, made_with, workers)
        return program

    def _plan(self, stage: Stage, shared: object, made_with: object, workers: int) -> None:
        streams, wanted = self._streams(stage, workers), {*stage.settings, *_DECIDE_EVERY_STAGE}
        values = flatten(self.recipe.settings.model_dump()) | {"seed": self.recipe.seed(stage)}
        settings = {name: value for name, value in values.items() if {name, name.partition(".")[0]} & wanted}
        # A shard's folder names its features, and its file its content.
        data = [[(s.path.parent.name, s.path.name) for s in stream.shards] for stream in streams.values()]
        earlier = [self.files[other.name] for other in stage.after]
        own = [shared, data, settings, stage.schedule.model_dump(), stage.inputs]
        identity = fingerprint([own, [files.identity for files in earlier]])
        key = fingerprint([identity, made_with, [files.key for files in earlier]])
        files = Checkpoints(self.run.path / "checkpoints", stage.name, identity, key)
        if saved := files.newest():
            self.resumed[stage.name] = saved
            if saved.key != key:  # begun with other code or workers, so no other run may take it for its own
                files = replace(files, key=fingerprint([key, saved.key]))
        self.files[stage.name] = files
        if saved and saved.path == files.result:
            self.checkpoints[stage.name] = saved.path
            return
        self.checkpoints[stage.name] = cache("stages", f"{stage.name}-{files.key}.safetensors")
        if not self.checkpoints[stage.name].exists():
            start = saved.step if saved else 0
            self.streams.update({name: replace(stream, start=start) for name, stream in streams.items()})

    def _streams(self, stage: Stage, workers: int) -> dict[str, Stream]:
        # Not by name, so that a control gets the same batches.
        seed = _seed(self.recipe.seed(stage), len(stage.after), stage.trains)
        parts = {stage.name: (stage.reads, ("captions", *stage.columns), stage.schedule.batch_size)}
        if second := stage.second:
            parts[stage.name + _SECOND] = (second.reads, second.columns, second.batch_size)
        return {
            name: Stream(
                getattr(self.corpus, reads), columns, stage.schedule.steps, size + -size % workers, seed
            )
            for name, (reads, columns, size) in parts.items()
        }

    def __call__(self, worker: Worker) -> None:
        workshop = self.recipe.workshop(self.corpus, worker.device)
        stages = self.recipe.chosen_stages()
        for stage in stages:
            if stage.name in self.streams:
                self._train(stage, workshop, worker)
            elif worker.rank == 0:
                self._adopt(stage.name, worker)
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
            torch.manual_seed(_seed(self.recipe.seed(stage), name))  # equal on all workers
            networks.add_module(name, network := workshop.build(name))
            if name in sources:
                load_weights(self.checkpoints[sources[name].name], {name: network})
            if trained or name not in stage.trains:
                network.requires_grad_(False).eval()
        return networks.to(workshop.device)

    def _train(self, stage: Stage, workshop: Workshop[Any], worker: Worker) -> None:
        networks, stream = self.networks(stage, workshop), self.streams[stage.name]
        step = stage.make_step(workshop, networks)
        with self._feed(stage, workshop, networks, worker) as feed:
            torch.manual_seed(_seed(stream.seed + stream.start, worker.rank))
            run = StageRun(
                self.recipe, stage, workshop, networks, step, feed, worker, self.run, self.files[stage.name]
            )
            if stream.start:
                run.restore(self.resumed[stage.name].path)
            replace(worker, emit=run.emit).train(
                stage.name,
                stream.steps,
                stream.batch_size,
                run.train,
                run.review,
                start=stream.start,
                save=run.save,
                save_seconds=60 * self.recipe.settings.checkpoints.minutes,
            )
        run.finish(self.checkpoints[stage.name])
        wait_for_all()

    def _feed(
        self, stage: Stage, workshop: Workshop[Any], networks: Networks, worker: Worker
    ) -> AbstractContextManager[Feed | None]:
        if not stage.second:
            return nullcontext()
        stream = self.streams[stage.name + _SECOND]
        batches = worker.batches(stage.name + _SECOND, stream.batch_size)
        return stage.second.feed(workshop, networks, Feeding(worker, batches, self.run.path, stream.start))

    def _adopt(self, name: str, worker: Worker) -> None:
        """Take a finished stage into the run, with its curves."""
        if self.checkpoints[name] != self.files[name].result:
            self.run.keep_checkpoint(name, self.checkpoints[name])
        for step, terms in (peek_state(self.checkpoints[name]) or {}).get("history", ()):
            worker.emit(Measured(name, step, terms))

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
