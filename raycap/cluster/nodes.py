"""The cluster's machines: which are there, asking for more, and whether they share files."""

import os
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import ray

from raycap.cluster.plan import Node, Plan, demands, plan_slots
from raycap.cluster.settings import ClusterSettings
from raycap.errors import InputError
from raycap.locations import Location


def on_node(node_id: str | None = None) -> dict[str, object]:
    """Options that put a task or an actor on a node, by default this one."""
    return {
        "num_cpus": 0,
        "label_selector": {"ray.io/node-id": node_id or ray.get_runtime_context().get_node_id()},
    }


def usable_nodes() -> list[Node]:
    """Those that are alive, and that have not been told to go."""
    leaving = ray._private.state.state.get_draining_nodes()
    resources = [node["Resources"] for node in ray.nodes() if node["Alive"] and node["NodeID"] not in leaving]
    return [Node(int(node.get("CPU", 0)), int(node.get("GPU", 0))) for node in resources]


def wait_for_plan(
    settings: ClusterSettings, say: Callable[[str], None], jobs: int = 1, shrink: bool = False
) -> Plan:
    """A plan for the nodes that are there, or that the autoscaler starts. `shrink` allows a smaller one."""
    try:
        return plan_slots(usable_nodes(), settings, jobs)
    except InputError:
        if settings.wait_minutes:
            say(f"Waiting up to {settings.wait_minutes:g} minutes for nodes")
            # A placement group, since `request_resources` would outlive a killed job and keep its nodes up.
            wanted = ray.util.placement_group(demands(settings))
            try:
                wanted.wait(60 * settings.wait_minutes)
            finally:
                ray.util.remove_placement_group(wanted)
    nodes = usable_nodes()
    for workers in range(settings.workers or 1, 0, -1) if shrink else ():
        for actors in ({}, {"actors": 0}):
            with suppress(InputError):
                return plan_slots(nodes, settings.model_copy(update={"workers": workers, **actors}), jobs)
    return plan_slots(nodes, settings, jobs)


def check_shared(outputs: Sequence[Location], inputs: Sequence[Location]) -> None:
    """Refuse a local path unless every working node finds the same files there."""
    own = ray.get_runtime_context().get_node_id()
    others = [
        node
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("CPU") and node["NodeID"] != own
    ]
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
