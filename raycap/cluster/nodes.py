"""The cluster's machines: which are there, asking for more, and whether they share files."""

import math
import os
import time
import uuid
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import ray

from raycap.cluster.ray_private import draining_nodes
from raycap.cluster.slots import ClusterSettings, Node, Plan, demands, plan_slots
from raycap.errors import InputError, Say
from raycap.home import local_home, lock
from raycap.locations import Location

_SECONDS_BETWEEN_LOOKS = 5
_SECONDS_FOR_AN_ANSWER = 120
_BUSY = ("out of memory", "busy or unavailable")
_answers: dict[str, "Gpu"] = {}
"""By node id, since each question imports torch anew."""


class Gpu(NamedTuple):
    name: str = ""
    problem: str = ""
    """Why torch cannot use it."""
    memory: int = 0


class UnusableGpuError(InputError):
    pass


def on_node(node_id: str | None = None) -> dict[str, object]:
    """Options that put a task or an actor on a node, by default this one."""
    node_id = node_id or ray.get_runtime_context().get_node_id()
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": node_id}}


def counted_nodes() -> list[Node]:
    """Those that are alive and have not been told to go, with the GPUs that Ray counts."""
    return [_size(node) for node in _staying()]


def usable_nodes() -> list[Node]:
    """The same, with the GPUs alone that torch can use there."""
    nodes = _staying()
    unusable = {node_id for node_id, gpu in _gpus_of(nodes).items() if gpu.problem}
    return [_size(node)._replace(gpus=0) if node["NodeID"] in unusable else _size(node) for node in nodes]


def plan_now(settings: ClusterSettings, jobs: int = 1) -> Plan:
    """A plan for the nodes that are there. It says which GPUs it takes, or why it takes none."""
    if settings.device == "cpu":
        return plan_slots(counted_nodes(), settings, jobs)
    nodes = _staying()
    gpus = _gpus_of(nodes)
    names = sorted({gpu.name for gpu in gpus.values() if not gpu.problem})
    hardware = ", ".join(names)
    for node in nodes:
        if problem := gpus.get(node["NodeID"], Gpu()).problem:
            hardware = f"torch cannot use the GPU of {node['NodeManagerAddress']}: {problem}"
            if names or settings.device == "cuda":  # Ray could put any GPU worker on that node
                raise UnusableGpuError(f"{hardware}; install a torch that fits it, or give --device cpu.")
    memory = min((gpu.memory for gpu in gpus.values() if not gpu.problem), default=0)
    return replace(plan_slots(usable_nodes(), settings, jobs), hardware=hardware, gpu_memory=memory)


def wait_for_plan(settings: ClusterSettings, say: Say, jobs: int = 1, shrink: bool = False) -> Plan:
    """A plan for the nodes that are there, or that the autoscaler starts. `shrink` allows a smaller one."""
    if settings.wait_minutes and not _fits(settings, jobs):
        say(f"Waiting up to {settings.wait_minutes:g} minutes for nodes")
        deadline = time.monotonic() + 60 * settings.wait_minutes
        # A sweep's trials take turns, or each would ask for the nodes of all.
        with lock(local_home() / "autoscaler") if jobs > 1 else nullcontext():
            _ask_for_nodes(settings, jobs, deadline)
    for workers in range(settings.workers or 1, 0, -1) if shrink and not _fits(settings, jobs) else ():
        for actors in ({}, {"actors": 0}):
            if _fits(smaller := settings.model_copy(update={"workers": workers, **actors}), jobs):
                return plan_now(smaller, jobs)
    return plan_now(settings, jobs)


def _fits(settings: ClusterSettings, jobs: int) -> bool:
    try:
        plan_now(settings, jobs)
    except UnusableGpuError:
        raise  # no wait would mend it
    except InputError:
        return False
    return True


def _ask_for_nodes(settings: ClusterSettings, jobs: int, deadline: float) -> None:
    if _fits(settings, jobs):
        return
    # A placement group, since `request_resources` would outlive a killed job and keep its nodes up.
    wanted = ray.util.placement_group(demands(settings, jobs))
    try:
        # It is never placed while other trials hold a part of the nodes, so the nodes are counted too.
        while (left := deadline - time.monotonic()) > 0:
            if wanted.wait(math.ceil(min(left, _SECONDS_BETWEEN_LOOKS))) or _fits(settings, jobs):
                return
    finally:
        ray.util.remove_placement_group(wanted)


def _staying() -> list[dict[str, Any]]:
    leaving = draining_nodes()
    return [node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in leaving]


def _size(node: dict[str, Any]) -> Node:
    return Node(int(node["Resources"].get("CPU", 0)), int(node["Resources"].get("GPU", 0)))


def _gpus_of(nodes: Sequence[dict[str, Any]]) -> dict[str, Gpu]:
    """What torch says on each node with a GPU. The task reserves none, so a busy cluster answers too."""
    wanted = [node["NodeID"] for node in nodes if _size(node).gpus]
    ask = ray.remote(max_calls=1, max_retries=0)(own_gpu)  # its process ends, and frees the GPU's memory
    asked = {node: ask.options(**on_node(node)).remote() for node in wanted if node not in _answers}
    for node, answer in asked.items():
        try:
            _answers[node] = ray.get(answer, timeout=_SECONDS_FOR_AN_ANSWER)
        except ray.exceptions.RayTaskError as error:
            _answers[node] = Gpu(problem=repr(error.cause))
        except ray.exceptions.RayError:
            ray.cancel(answer, force=True)  # the node may be going; a worker there would fail and be retried
    return {node: _answers[node] for node in wanted if node in _answers}


def check_shared(outputs: Sequence[Location], inputs: Sequence[Location]) -> None:
    """Refuse a local path unless every working node finds the same files there."""
    own = ray.get_runtime_context().get_node_id()
    working = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    others = [node for node in working if node["NodeID"] != own]
    if not others:
        return
    marks = {path: path / f".raycap-{uuid.uuid4().hex}" for path in outputs if isinstance(path, Path)}
    wanted = marks | {path: path for path in inputs if isinstance(path, Path) and path not in marks}
    try:
        for mark in marks.values():
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
        look = ray.remote(lambda: [path for path, file in wanted.items() if not os.access(file, os.F_OK)])
        answers = [look.options(**on_node(node["NodeID"])).remote() for node in others if wanted]
        for node, missing in zip(others, ray.get(answers), strict=False):
            if missing:
                raise InputError(
                    f"{missing[0]}: the node {node['NodeManagerAddress']} lacks this path; use a shared "
                    "mount, or a URI such as s3://bucket/folder, for the data, --out and RAYCAP_HOME."
                )
    finally:
        for mark in marks.values():
            mark.unlink(missing_ok=True)


def own_gpu() -> Gpu:
    """Ray also counts Apple's, and those of a CPU build. It starts CUDA, so call it in a short process."""
    import torch

    if not torch.backends.cuda.is_built():
        return Gpu(problem=f"torch {torch.__version__} is built without CUDA")
    try:
        name = torch.cuda.get_device_name()  # raises where the driver is missing or too old
    except RuntimeError as error:
        return Gpu(problem=_first_sentence(error))
    try:
        torch.ones(1, device="cuda").add(1).item()  # raises where torch has no kernels for this card
    except RuntimeError as error:
        if not any(sign in str(error) for sign in _BUSY):  # another job's use of it is Ray's business
            return Gpu(name, _first_sentence(error))
    return Gpu(name, memory=torch.cuda.get_device_properties().total_memory)


def _first_sentence(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
