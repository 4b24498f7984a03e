"""What every worker does: train the stages that are not finished, and caption with the compared ones."""

from functools import cache
from typing import TYPE_CHECKING

import torch

from raycap.data.results import write_results
from raycap.engine.context import Context, Networks
from raycap.engine.identity import seed_from
from raycap.engine.plan import RunPlan, StagePlan
from raycap.engine.stage_run import StageRun
from raycap.evaluation.validation import LABELLED, caption_shards
from raycap.metrics.captions import Scores
from raycap.models.weights import load_weights, peek_state
from raycap.runs.events import Measured, Said, Scored
from raycap.training.peers import wait_for_all

if TYPE_CHECKING:
    from raycap.cluster.loop import Worker


def run_stages(plan: RunPlan, worker: "Worker") -> None:
    context_of = cache(lambda corpus: Context(plan.settings, corpus, worker.device))
    for own in plan.stages.values():
        context = context_of(own.stage.corpus)
        if own.streams:
            StageRun(own, context, stage_networks(plan, own, context), worker, plan.run).train()
            wait_for_all()
        elif own.stage.terms and worker.rank == 0:
            _adopt(plan, own, worker)
        if own.stage.compared:
            _evaluate(plan, own, context, worker)


def stage_networks(plan: RunPlan, own: StagePlan, context: Context, trained: bool = False) -> Networks:
    """The networks as the stage starts with them, or as it leaves them."""
    stage, networks = own.stage, Networks()
    finished = [*stage.judged_with, *stage.after]
    if trained and stage.terms:
        finished.append(stage)
    files = {name: plan.stages[other.name].weights for other in finished for name in other.trains}
    for name in dict.fromkeys((*files, *stage.trains)):
        torch.manual_seed(seed_from(own.seed, name))  # equal on all workers
        networks.add_module(name, network := context.build(name, stage.start))
        if name in files:
            load_weights(files[name], {name: network})
        if trained or name not in stage.trains:
            network.requires_grad_(False).eval()
    return networks.to(context.device)


def _adopt(plan: RunPlan, own: StagePlan, worker: "Worker") -> None:
    """Take a finished stage into the run, with its curves."""
    if own.weights != own.files.result:
        plan.run.keep_checkpoint(own.stage.name, own.weights)
    for step, terms in (peek_state(own.weights) or {}).get("history", ()):
        worker.emit(Measured(own.stage.name, step, terms))


def _evaluate(plan: RunPlan, own: StagePlan, context: Context, worker: "Worker") -> None:
    stage, run, validation = own.stage, plan.run, own.stage.corpus.validation
    networks = stage_networks(plan, own, context, trained=True)
    model = context.model(networks)
    if worker.rank == 0 and stage.name == plan.result:
        model.save(run.model())
        worker.emit(Said(f"The model is ready to use: {run.model()}"))
    elif worker.rank == 0:
        model.save(run.model(stage.name))
    captions = {}
    for part, shards in (("", validation.captioned), (LABELLED, validation.labelled)):
        if shards:
            captions[stage.name, part] = caption_shards(model, shards, context.collate)
        if shards and stage.variants:
            variants = stage.variants(context, networks, shards)
            captions |= {(stage.name + suffix, part): texts for suffix, texts in variants.items()}
    more = stage.more_scores(context, networks) if stage.more_scores else Scores({}, [])
    worker.emit(Scored(stage.name, more))
    for (name, part), texts in captions.items() if worker.rank == 0 else ():
        write_results(run.captions(name + part), texts)
        if name != stage.name:
            worker.emit(Scored(name, Scores({}, [])))
