"""Whole jobs in this process: the real engine, with plain loops where Ray would be."""

from dataclasses import dataclass, field
from types import SimpleNamespace
from unittest.mock import Mock

import pyarrow as pa
import torch

from raycap.cluster.extraction import in_folder, missing
from raycap.cluster.loop import Worker
from raycap.data.prepared import open_prepared, source_key, write_manifest
from raycap.data.record import RawData
from raycap.data.shards import group_into_shards, write_shard, write_table
from raycap.engine.loader import Loader
from raycap.engine.plan import RunPlan
from raycap.engine.publishing import Publisher
from raycap.engine.worker import run_stages
from raycap.recipes.launch import plan_job
from raycap.recipes.request import Request
from raycap.runs.folder import RunFolder
from raycap.runs.home import cache
from raycap.training.features import FeatureRecipe

CPU = torch.device("cpu")


class LocalLoader(Loader):
    def prepared(self, data, captioned=True, folder=None):
        if isinstance(data, RawData):
            folder, groups = cache("data", source_key(data)), group_into_shards(data.records)
            shards = [write_shard(folder / name, group)[0] for name, group in groups.items()]
            write_manifest(folder, data.format, shards, [])
            data = open_prepared(folder)
        return super().prepared(data, captioned)

    def _pass(self, shards, task):
        results = in_folder(shards, task.folder)
        work = missing(shards, results)
        extract = task.build(CPU) if work else None
        for shard, target in work:
            write_table(target, extract(shard.read(task.columns), lambda photos: None))
        return results


@dataclass(frozen=True)
class LocalWorker(Worker):
    streams: dict = field(default_factory=dict)

    def batches(self, name, batch_size):
        stream = self.streams[name]
        rows = pa.concat_tables(stream.read(window) for window in stream.windows())
        return (rows.slice(start, batch_size) for start in range(0, len(rows), batch_size))

    def has_notice(self):
        return False


def features(job):
    own = job.settings
    return FeatureRecipe(
        backbone=own.backbone, precision=own.precision, small=job.small_view, base=own.pretrained
    )


def stages(job):
    return job.stages(LocalLoader(job.settings, features(job), None, None, Mock()))


def run(name, options, out, config=None, listen=lambda event: None):
    """Gives the plan, the scores, the events, and the lines that the user would read."""
    lines, events, folder = [], [], RunFolder(out)
    job = plan_job(name, Request(options, config), lines.append)
    publisher = Publisher(job, folder, Mock(say=lines.append), Mock())

    def emit(event):
        events.append(event)
        publisher.record(event)
        listen(event)

    with folder.held(job.settings.model_dump(mode="json")):
        publisher.begin()
        plan = RunPlan.of(stages(job), job.settings, folder, job.result)
        run_stages(plan, LocalWorker(CPU, 0, emit, streams=plan.streams))
        corpus = plan.stages[job.result].stage.corpus
        scores = publisher.score(corpus, concludes=True)
        publisher.publish(corpus, scores, job.result)
    return SimpleNamespace(
        plan=plan, scores=scores, events=events, text="\n".join(lines), folder=out, corpus=corpus
    )
