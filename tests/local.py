"""Whole jobs in this process: the real engine, with plain loops where Ray would be."""

import json
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from unittest.mock import Mock

import cloudpickle
import pytest
import torch

from raycap.cli.jobs import job_kind
from raycap.cluster.slots import NO_SLOTS, Node, plan_slots
from raycap.cluster.trainer import Worker
from raycap.engine.features import InProcessCache
from raycap.engine.plan import ExecutionPlan
from raycap.engine.publishing import Publisher
from raycap.engine.request import Request
from raycap.engine.worker import run_stages
from raycap.runs.folder import RunFolder
from raycap.vlm.shared_prefix import SharedPrefixCaptioner

CPU = torch.device("cpu")


def plan_job(name, request, say=lambda line: None):
    return job_kind(name).plan(request, say)


def claim(run, settings):
    with run.held(settings):
        pass


@dataclass(frozen=True)
class LocalWorker(Worker):
    def has_notice(self):
        return False


def feature_cache(settings, terminal=None):
    return InProcessCache(Mock(extractors=NO_SLOTS), terminal or Mock(), settings.max_skipped)


def experiment(job):
    return job.prepare(feature_cache(job.settings))


def stages(job):
    return experiment(job).stages


def run(name, options, out, config=None, listen=lambda event: None):
    """Gives the plan, the scores, the events, and the lines that the user would read."""
    lines, events, progress = [], [], []
    folder = RunFolder(out)
    job = plan_job(name, Request(options, config, str(out)), lines.append)
    terminal = Mock(say=lines.append, show=progress.append)

    with folder.held(job.config):
        cache = feature_cache(job.settings, terminal)
        prepared = job.prepare(cache)
        publisher = Publisher(job, prepared, folder, terminal, Mock())

        def emit(event):
            events.append(event)
            publisher.record(event)
            listen(event)

        publisher.begin(cache.skipped.values())
        plan = ExecutionPlan.of(prepared, job.settings, folder, job.result)
        run_stages(plan, LocalWorker(CPU, 0, emit, streams=plan.streams))
        scores = publisher.score(concludes=True)
        publisher.publish(scores, job.result)
    return SimpleNamespace(
        plan=plan,
        scores=scores,
        events=events,
        text="\n".join(lines),
        folder=out,
        experiment=prepared,
        model=prepared.stage(job.result).model,
        job=job,
        encoded=sum(event.steps for event in progress if event.stage == "features" and not event.step),
    )


def without_ray(patch):
    """Lets the commands themselves run in this process. What Ray would send is still pickled."""

    def sent(value):
        return cloudpickle.loads(cloudpickle.dumps(value))

    def wait_for_plan(settings, *more, **options):
        return plan_slots([Node(1, 0)], settings.model_copy(update={"workers": 1, "actors": 0}))

    def on_actors(build, parts, slots):
        work = sent(build)("cpu")
        return (json.loads(json.dumps(work(sent(part)))) for part in parts)

    def fit(program, streams, slots, on_event):
        sent(program)(LocalWorker(CPU, 0, on_event, streams=streams))

    def tune_trials(run, book, *more):
        while begun := book.begin():
            book.end(begun[0], sent(run)(*begun, lambda quarter, score: None), "")

    for module in ("engine.driver", "sweeps.sweep", "cli.workers"):
        patch.setattr(f"raycap.{module}.connected", nullcontext)
    patch.setattr("raycap.cluster.nodes.check_shared", lambda *paths: None)
    patch.setattr("raycap.cluster.nodes.wait_for_plan", wait_for_plan)
    patch.setattr("raycap.engine.features.is_on_a_cluster", lambda: True)  # so that each pass is sent
    patch.setattr("raycap.cluster.streams.on_actors", on_actors)
    patch.setattr("raycap.cluster.trainer.fit", fit)
    patch.setattr("raycap.cluster.tuning.tune_trials", tune_trials)


def train_noting_prompts(options, folder):
    """With its home in the folder. The result also has all the prompts that the base was `asked`."""
    asked = set()

    def prefixes(self, features, real=SharedPrefixCaptioner.prefixes):
        asked.update(features.prompts)
        return real(self, features)

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYCAP_HOME", str(folder / "home"))
        patch.setattr(SharedPrefixCaptioner, "prefixes", prefixes)
        result = run("train", options, folder / "run")
    result.asked = asked
    return result
