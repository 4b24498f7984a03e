"""A trial all-reduce between the workers of a plan, like that of their first training step."""

import socket
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raycap.cluster.network import use_rays_interface
from raycap.cluster.slots import Slots
from raycap.errors import TrainingError

_TENSOR_SIZE = 1 << 18  # a megabyte of floats, which tests more of a network than a handshake does
_LONGEST_REASON = 200


class _Peer:
    """An actor that stands in for one training worker."""

    def address(self) -> tuple[str, int]:
        """Return this node's IP address and a port that is free on it."""
        host = ray.util.get_node_ip_address()
        with socket.create_server((host, 0)) as listener:
            return host, listener.getsockname()[1]

    def all_reduce(self, init_method: str, rank: int, slots: Slots, seconds: float) -> float:
        """Sum a tensor of ones over all peers. Return its mean, which should be the world size."""
        import torch
        import torch.distributed as dist

        use_rays_interface()
        backend = "nccl" if slots.gpus else "gloo"
        timeout = timedelta(seconds=seconds)
        dist.init_process_group(backend, init_method, timeout, world_size=slots.count, rank=rank)
        ones = torch.ones(_TENSOR_SIZE, device=slots.device)
        dist.all_reduce(ones)
        total = ones.mean().item()
        dist.destroy_process_group()
        return total

    def run(self, function: Callable[[], object]) -> object:
        return function()


def try_collective(slots: Slots, seconds: float, on_other_machines: Callable[[], object]) -> str:
    """Run an all-reduce in the given slots within `seconds`, and return a line that says what worked.

    `on_other_machines` is called once on each machine but the driver's, and returns a problem or nothing.
    The workers are plain actors, since a TorchTrainer starts slowly and takes no deadline.
    """
    deadline = time.monotonic() + seconds
    group = ray.util.placement_group([slots.resources] * slots.count, slots.placement)
    try:
        if not group.wait(int(seconds / 3)):
            raise TrainingError("Other jobs hold the workers' slots; wait for them, or lower --workers.")
        peer_class = ray.remote(_Peer).options(
            scheduling_strategy=PlacementGroupSchedulingStrategy(group),
            num_cpus=slots.cpus,
            num_gpus=slots.gpus,
        )
        peers = [peer_class.remote() for _ in range(slots.count)]
        addresses = _get([peer.address.remote() for peer in peers], deadline)
        _check_all_reduce(peers, addresses, slots, seconds, deadline)
        peer_by_host = {host: peer for peer, (host, _) in zip(peers, addresses, strict=True)}
        _check_other_machines(peer_by_host, on_other_machines, deadline)
    except ray.exceptions.RayError as error:
        cause = getattr(error, "cause", error)
        first_line = str(cause).strip().partition("\n")[0]
        reason = first_line[:_LONGEST_REASON].rstrip(".")
        raise TrainingError(
            f"The workers did not finish an exchange ({reason}); open all ports between the nodes, and name "
            "their interface in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME."
        ) from None
    finally:
        ray.util.remove_placement_group(group)  # which ends its actors
    backend = "NCCL" if slots.gpus else "Gloo"
    return f"{backend} adds up right; workers: {slots.count}, machines: {len(peer_by_host)}"


def _check_all_reduce(
    peers: list[Any], addresses: list[tuple[str, int]], slots: Slots, seconds: float, deadline: float
) -> None:
    driver_host = ray.util.get_node_ip_address()
    with tempfile.TemporaryDirectory() as folder:
        if all(host == driver_host for host, _ in addresses):
            # torch's TCP store listens on every interface, which one machine does not need.
            init_method = Path(folder, "rendezvous").as_uri()
        else:
            host, port = addresses[0]
            init_method = f"tcp://{host}:{port}"
        futures = [
            peer.all_reduce.remote(init_method, rank, slots, seconds) for rank, peer in enumerate(peers)
        ]
        totals = _get(futures, deadline)
    if set(totals) != {slots.count}:
        raise TrainingError(f"The workers' sums are {totals}, not {slots.count}; check the GPUs' links.")


def _check_other_machines(peer_by_host: dict[str, Any], check: Callable[[], object], deadline: float) -> None:
    driver_host = ray.util.get_node_ip_address()
    for host, peer in peer_by_host.items():
        if host == driver_host:
            continue
        (problem,) = _get([peer.run.remote(check)], deadline)
        if problem:
            raise TrainingError(f"On {host}: {problem}")


def _get(futures: list["ray.ObjectRef"], deadline: float) -> list[Any]:
    return ray.get(futures, timeout=max(deadline - time.monotonic(), 0.1))
