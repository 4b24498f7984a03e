"""The cluster's machines: which are there, asking for more, and whether they share files."""

import math
import os
import time
import uuid
from collections.abc import Iterator, Sequence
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

_POLL_SECONDS = 5
_GPU_PROBE_SECONDS = 120
_ROLL_CALL_SECONDS = 120
"""By default Ray gives a silent node up after about 65 seconds."""
_CUDA_BUSY_MESSAGES = ("out of memory", "busy or unavailable")
_answers: dict[str, "Gpu"] = {}
"""The result of each node's GPU probe, by node id. It is kept because each probe imports torch anew."""

_NodeInfo = dict[str, Any]
"""An entry of `ray.nodes()`."""


class Gpu(NamedTuple):
    name: str = ""
    problem: str = ""
    """Why torch cannot use the GPU. It is empty if torch can."""
    memory: int = 0
    """The total memory in bytes."""


class UnusableGpuError(InputError):
    """Ray could place a worker on a GPU that torch cannot use."""


def on_node(node_id: str | None = None) -> dict[str, object]:
    """Return the options that put a task or an actor on a node, by default this one."""
    node_id = node_id or ray.get_runtime_context().get_node_id()
    return {"num_cpus": 0, "label_selector": {"ray.io/node-id": node_id}}


def counted_nodes() -> list[Node]:
    """Return the nodes that are alive and not draining, with all the GPUs that Ray counts."""
    return [_resources(node) for node in _active_nodes()]


def usable_nodes() -> list[Node]:
    """Return the nodes that are alive and not draining, with only the GPUs that torch can use."""
    nodes = _active_nodes()
    unusable_ids = {node_id for node_id, gpu in _probe_gpus(nodes).items() if gpu.problem}
    usable = []
    for node in nodes:
        resources = _resources(node)
        if node["NodeID"] in unusable_ids:
            resources = resources._replace(gpus=0)
        usable.append(resources)
    return usable


def plan_now(settings: ClusterSettings, jobs: int = 1) -> Plan:
    """Plan for the nodes that are there now. The plan names the GPUs that it takes, or why it takes none."""
    if settings.device == "cpu":
        return plan_slots(counted_nodes(), settings, jobs)
    nodes = _active_nodes()
    gpus = _probe_gpus(nodes)
    working_gpus = [gpu for gpu in gpus.values() if not gpu.problem]
    hardware = ", ".join(sorted({gpu.name for gpu in working_gpus}))
    for node in nodes:
        gpu = gpus.get(node["NodeID"])
        if gpu and gpu.problem:
            hardware = f"torch cannot use the GPU of {node['NodeManagerAddress']}: {gpu.problem}"
            if working_gpus or settings.device == "cuda":  # Ray could put any GPU worker on that node
                raise UnusableGpuError(f"{hardware}; install a torch that fits it, or give --device cpu.")
    least_memory = min((gpu.memory for gpu in working_gpus), default=0)
    plan = plan_slots(usable_nodes(), settings, jobs)
    return replace(plan, hardware=hardware, gpu_memory=least_memory)


def wait_for_plan(settings: ClusterSettings, say: Say, jobs: int = 1, shrink: bool = False) -> Plan:
    """Plan for the nodes that are there, after giving the autoscaler time to start any that are lacking.

    With `shrink`, a job that still does not fit gets fewer workers, or no completion actors.
    """
    if settings.wait_minutes and not _fits(settings, jobs):
        say(f"Waiting up to {settings.wait_minutes:g} minutes for nodes")
        deadline = time.monotonic() + 60 * settings.wait_minutes
        # A sweep's trials take turns, or each would ask for the nodes of all.
        turn = lock(local_home() / "autoscaler") if jobs > 1 else nullcontext()
        with turn:
            _ask_for_nodes(settings, jobs, deadline)
    if shrink and not _fits(settings, jobs):
        for smaller in _smaller_settings(settings):
            if _fits(smaller, jobs):
                return plan_now(smaller, jobs)
    return plan_now(settings, jobs)


def wait_for_roll_call() -> None:
    """Wait until each node has answered, or Ray has given it up.

    A worker's peers notice its loss sooner than Ray notices its node's, and a plan must not count that node.
    """
    answer = ray.remote(max_retries=0)(lambda: None)
    calls = {node["NodeID"]: answer.options(**on_node(node["NodeID"])).remote() for node in _active_nodes()}
    deadline = time.monotonic() + _ROLL_CALL_SECONDS
    while time.monotonic() < deadline:
        active_ids = {node["NodeID"] for node in _active_nodes()}
        if all(_has_succeeded(call) for node_id, call in calls.items() if node_id in active_ids):
            break
        time.sleep(0.2)
    for call in calls.values():
        ray.cancel(call)  # or the autoscaler would see a task that waits for a node


def _has_succeeded(call: "ray.ObjectRef") -> bool:
    try:
        ray.get(call, timeout=0)
    except ray.exceptions.RayError:
        return False
    return True


def _smaller_settings(settings: ClusterSettings) -> Iterator[ClusterSettings]:
    """Yield ever smaller jobs. The completion actors are given up before a worker is."""
    for workers in range(settings.workers or 1, 0, -1):
        yield settings.model_copy(update={"workers": workers})
        yield settings.model_copy(update={"workers": workers, "actors": 0})


def _fits(settings: ClusterSettings, jobs: int) -> bool:
    try:
        plan_now(settings, jobs)
    except UnusableGpuError:
        raise  # no wait would mend it
    except InputError:
        return False
    return True


def _ask_for_nodes(settings: ClusterSettings, jobs: int, deadline: float) -> None:
    """Make the autoscaler start nodes, and wait until the jobs fit or the deadline passes."""
    if _fits(settings, jobs):
        return
    # A placement group, since `request_resources` would outlive a killed job and keep its nodes up.
    group = ray.util.placement_group(demands(settings, jobs))
    try:
        while True:
            seconds_left = deadline - time.monotonic()
            if seconds_left <= 0:
                return
            is_placed = group.wait(math.ceil(min(seconds_left, _POLL_SECONDS)))
            # The group is never placed while other trials hold a part of the nodes, so they are counted too.
            if is_placed or _fits(settings, jobs):
                return
    finally:
        ray.util.remove_placement_group(group)


def _active_nodes() -> list[_NodeInfo]:
    draining = draining_nodes()
    return [node for node in ray.nodes() if node["Alive"] and node["NodeID"] not in draining]


def _resources(node: _NodeInfo) -> Node:
    resources = node["Resources"]
    return Node(cpus=int(resources.get("CPU", 0)), gpus=int(resources.get("GPU", 0)))


def _probe_gpus(nodes: Sequence[_NodeInfo]) -> dict[str, Gpu]:
    """Run `own_gpu` on each node that has a GPU, and return the answers by node id.

    The task reserves no GPU, so a busy cluster answers too. A node that gives no answer is left out.
    """
    node_ids = [node["NodeID"] for node in nodes if _resources(node).gpus]
    probe = ray.remote(max_calls=1, max_retries=0)(own_gpu)  # its process ends, and frees the GPU's memory
    unprobed = [node_id for node_id in node_ids if node_id not in _answers]
    futures = {node_id: probe.options(**on_node(node_id)).remote() for node_id in unprobed}
    for node_id, future in futures.items():
        try:
            _answers[node_id] = ray.get(future, timeout=_GPU_PROBE_SECONDS)
        except ray.exceptions.RayTaskError as error:
            _answers[node_id] = Gpu(problem=repr(error.cause))
        except ray.exceptions.RayError:
            ray.cancel(future, force=True)  # the node may be going; a worker there would fail and be retried
    return {node_id: _answers[node_id] for node_id in node_ids if node_id in _answers}


def check_shared(outputs: Sequence[Location], inputs: Sequence[Location]) -> None:
    """Refuse a local path unless every node with CPUs finds the same files there."""
    driver_node_id = ray.get_runtime_context().get_node_id()
    worker_nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]
    other_nodes = [node for node in worker_nodes if node["NodeID"] != driver_node_id]
    if not other_nodes:
        return
    # A node may have a folder of its own under an output's name, so it must find a new file in it.
    markers = {path: path / f".raycap-{uuid.uuid4().hex}" for path in outputs if isinstance(path, Path)}
    file_to_find = dict(markers)
    for path in inputs:
        if isinstance(path, Path):
            file_to_find.setdefault(path, path)
    if not file_to_find:
        return
    try:
        for marker in markers.values():
            marker.parent.mkdir(parents=True, exist_ok=True)
            marker.touch()
        _check_visible(file_to_find, other_nodes)
    finally:
        for marker in markers.values():
            marker.unlink(missing_ok=True)


def _check_visible(file_to_find: dict[Path, Path], nodes: Sequence[_NodeInfo]) -> None:
    """Refuse the first path whose file one of the nodes does not find."""

    def missing_paths() -> list[Path]:
        return [path for path, file in file_to_find.items() if not os.access(file, os.F_OK)]

    task = ray.remote(missing_paths)
    futures = [task.options(**on_node(node["NodeID"])).remote() for node in nodes]
    for node, missing in zip(nodes, ray.get(futures), strict=True):
        if missing:
            raise InputError(
                f"{missing[0]}: the node {node['NodeManagerAddress']} lacks this path; use a shared "
                "mount, or a URI such as s3://bucket/folder, for the data, --out and RAYCAP_HOME."
            )


def own_gpu() -> Gpu:
    """Describe this machine's GPU. This starts CUDA, so call it in a process that ends soon.

    Ray's count is not enough, since it includes Apple's GPUs and those that a CPU build of torch cannot use.
    """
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
        is_busy = any(message in str(error) for message in _CUDA_BUSY_MESSAGES)
        if not is_busy:  # a GPU that another job uses still works, and Ray waits for it
            return Gpu(name, problem=_first_sentence(error))
    return Gpu(name, memory=torch.cuda.get_device_properties().total_memory)


def _first_sentence(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return first_line.partition(". ")[0].rstrip(".")
