"""How workers find each other on a cluster that is bound to loopback.

PyTorch's usual meeting point listens on every interface, without authentication. Workers that share
one machine meet through a file instead.
"""

import ipaddress
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import ray
import torch.distributed as dist
from ray.train.backend import Backend
from ray.train.torch import TorchConfig


def torch_config(folder: Path, on_gpus: bool) -> TorchConfig:
    if ipaddress.ip_address(ray.util.get_node_ip_address()).is_loopback:
        return _FileConfig(backend="nccl" if on_gpus else "gloo", file=str(folder / "rendezvous"))
    return TorchConfig()


@dataclass
class _FileConfig(TorchConfig):
    backend: str = "gloo"
    file: str = ""

    @property
    def backend_cls(self) -> type[Backend]:
        return _FileBackend


class _FileBackend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: _FileConfig) -> None:
        count = len(worker_group)
        ray.get(
            [
                worker_group.execute_single_async(rank, _join, backend_config, rank, count)
                for rank in range(count)
            ]
        )


def _join(config: _FileConfig, rank: int, count: int) -> None:
    store, timeout = dist.FileStore(config.file, count), timedelta(seconds=config.timeout_s)
    dist.init_process_group(config.backend, store=store, rank=rank, world_size=count, timeout=timeout)
