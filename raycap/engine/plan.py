"""The driver decides every path and stream, so all workers agree on what is cached and where to resume."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from raycap.data.stream import Stream
from raycap.engine.identity import cache_key, seed_from, stage_identity
from raycap.engine.settings import JobSettings
from raycap.engine.stage import Stage, needed_for
from raycap.files import fingerprint
from raycap.locations import Location
from raycap.models.weights import peek_state
from raycap.runs.checkpoints import Checkpoints, Saved
from raycap.runs.folder import RunFolder
from raycap.runs.home import cache


@dataclass(frozen=True)
class StagePlan:
    stage: Stage
    seed: int
    files: Checkpoints
    weights: Location
    """Where its finished weights are, or will be."""
    saved: Saved | None
    """Its newest file in this run."""
    streams: dict[str, Stream]
    """One for each source, if it has to train."""


@dataclass(frozen=True)
class RunPlan:
    settings: JobSettings
    run: RunFolder
    stages: dict[str, StagePlan]
    result: str

    @classmethod
    def of(
        cls,
        stages: Sequence[Stage],
        settings: JobSettings,
        run: RunFolder,
        result: str,
        workers: int = 1,
        has_actors: bool = False,
        only: bool = False,
    ) -> "RunPlan":
        """With `only`, for the `result` stage alone and those that it needs."""
        plan = cls(settings, run, {}, result)
        pretraining = {other.name for stage in stages for other in (*stage.after, *stage.judged_with)}
        for stage in needed_for(result, stages) if only else stages:
            shared = settings.pretraining_seed if stage.name in pretraining else None
            seed = settings.seed if shared is None else shared
            plan.stages[stage.name] = plan._stage(stage, seed, workers, has_actors)
        return plan

    @property
    def streams(self) -> dict[str, Stream]:
        return {name: stream for own in self.stages.values() for name, stream in own.streams.items()}

    def _stage(self, stage: Stage, seed: int, workers: int, has_actors: bool) -> StagePlan:
        earlier = [self.stages[other.name].files for other in stage.after]
        identity = stage_identity(stage, self.settings, seed, [files.identity for files in earlier])
        key = cache_key(stage, identity, workers, has_actors, [files.key for files in earlier])
        files = Checkpoints(self.run.path / "checkpoints", stage.name, identity, key)
        saved = files.newest()
        if saved and saved.key != key:  # begun with other code or workers, so no other run may take it
            files = replace(files, key=fingerprint([key, saved.key]))
        if saved and saved.path == files.result:
            return StagePlan(stage, seed, files, saved.path, saved, {})
        cached = cache("stages", f"{stage.name}-{files.key}.safetensors")
        if cached.exists() and peek_state(cached) is not None:
            return StagePlan(stage, seed, files, cached, saved, {})
        return StagePlan(stage, seed, files, cached, saved, _streams(stage, seed, workers, saved))


def _streams(stage: Stage, seed: int, workers: int, saved: Saved | None) -> dict[str, Stream]:
    order = seed_from(seed, len(stage.after), stage.trains)  # not by name, so that a control gets the same
    streams = {}
    for source in stage.sources:
        rounded_up = source.batch_size + -source.batch_size % workers
        streams[f"{stage.name}-{source.name}"] = Stream(
            source.shards, source.columns, stage.schedule.steps, rounded_up, order, saved.step if saved else 0
        )
    return streams
