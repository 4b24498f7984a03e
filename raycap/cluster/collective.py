"""One exchange between the workers of a plan, as their first training step would make it."""

import socket
import tempfile
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from raycap.cluster.slots import Slots
from raycap.errors import TrainingError

_NUMBERS = 1 << 18  # a megabyte, which needs more of a network than a greeting does


class _Peer:
    def address(self) -> tuple[str, int]:
        with socket.create_server((host := ray.util.get_node_ip_address(), 0)) as listener:
            return host, listener.getsockname()[1]

    def add_up(self, meeting: str, rank: int, slots: Slots, seconds: float) -> float:
        import torch
        import torch.distributed as dist

        backend, device = ("nccl", "cuda") if slots.gpus else ("gloo", "cpu")
        dist.init_process_group(backend, meeting, timedelta(seconds=seconds), slots.count, rank)
        ones = torch.ones(_NUMBERS, device=device)
        dist.all_reduce(ones)
        total = ones.mean().item()
        dist.destroy_process_group()
        return total

    def run(self, work: Callable[[], object]) -> object:
        return work()


def try_collective(slots: Slots, seconds: float, on_other_machines: Callable[[], object]) -> str:
    """Says what worked. Plain actors, since a TorchTrainer starts slowly and takes no deadline."""
    deadline = time.monotonic() + seconds

    def get(answers: list["ray.ObjectRef"]) -> list:
        return ray.get(answers, timeout=max(deadline - time.monotonic(), 0.1))

    resources = {"num_cpus": slots.cpus, "num_gpus": slots.gpus}
    bundle = {"CPU": slots.cpus} | ({"GPU": slots.gpus} if slots.gpus else {})
    group = ray.util.placement_group([bundle] * slots.count, slots.placement)
    try:
        if not group.wait(int(seconds / 3)):
            raise TrainingError("Other jobs hold the workers' slots; wait for them, or lower --workers.")
        place = PlacementGroupSchedulingStrategy(group)
        kind = ray.remote(_Peer).options(scheduling_strategy=place, **resources)
        peers = [kind.remote() for _ in range(slots.count)]
        addresses = get([peer.address.remote() for peer in peers])
        hosts, own = {host for host, _ in addresses}, ray.util.get_node_ip_address()
        with tempfile.TemporaryDirectory() as folder:
            # torch's server listens on every interface, which one machine does not need.
            file = Path(folder, "meeting").as_uri()
            meeting = file if hosts == {own} else "tcp://{}:{}".format(*addresses[0])
            totals = get([one.add_up.remote(meeting, at, slots, seconds) for at, one in enumerate(peers)])
        if set(totals) != {slots.count}:
            raise TrainingError(f"The workers' sums are {totals}, not {slots.count}; check the GPUs' links.")
        elsewhere = {host: peer for peer, (host, _) in zip(peers, addresses, strict=True) if host != own}
        for host, peer in elsewhere.items():
            if problem := get([peer.run.remote(on_other_machines)])[0]:
                raise TrainingError(f"On {host}: {problem}")
    except ray.exceptions.RayError as error:
        reason = str(getattr(error, "cause", error)).strip().partition("\n")[0][:200].rstrip(".")
        raise TrainingError(
            f"The workers did not finish an exchange ({reason}); open all ports between the nodes, and name "
            "their interface in NCCL_SOCKET_IFNAME or GLOO_SOCKET_IFNAME."
        ) from None
    finally:
        ray.util.remove_placement_group(group)  # which ends its actors
    return f"{'NCCL' if slots.gpus else 'Gloo'} adds up right; workers: {slots.count}, machines: {len(hosts)}"
