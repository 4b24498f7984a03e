"""Join the cluster that RAY_ADDRESS names, or else start a private one on this machine."""

import gc
import os
import traceback
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from raycap.cluster.slots import ClusterSettings, Node
from raycap.errors import InputError, RaycapError
from raycap.runs.cache import using_cache

_CLOSED_PORT = "http://127.0.0.1:9"
# Storage clients that obey the proxy variables; S3's does not.
_WITHOUT_PROXY = "127.0.0.1,localhost,::1,.googleapis.com,.core.windows.net,login.microsoftonline.com"
_CPU_OBJECT_STORE_BYTES = 768 << 20
# Ray lowers its workers' priority by 15, so any other busy process would take a trainer's core.
_NORMAL_PRIORITY = {"RAY_worker_niceness": "0"}
_JOINED = "RAYCAP_JOINED_A_CLUSTER"
"""It is set for the processes that a job starts on a cluster, since Ray does not hand RAY_ADDRESS on."""


@contextmanager
def connected() -> Iterator[list[Node]]:
    """Yield the nodes as Ray counts them. A connection that the caller has made is used and left open."""
    address = os.environ.get("RAY_ADDRESS")
    if not address:
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # bind to loopback; read on import
    import ray

    with using_cache():
        if ray.is_initialized():
            with _closing_iterators():
                yield _set_up_driver()
            return
        try:
            if address:
                _join(address)
            else:
                _start_local()
            with _closing_iterators():
                yield _set_up_driver()
        finally:
            ray.shutdown()


def is_on_a_cluster() -> bool:
    """Return whether this process joins a cluster, or is a sweep's trial in one."""
    return bool(os.environ.get("RAY_ADDRESS") or os.environ.get(_JOINED))


def has_gpus() -> bool:
    """Return whether torch can use a GPU on the cluster that RAY_ADDRESS names, or else on this machine."""
    if os.environ.get("RAY_ADDRESS"):
        with connected():
            from raycap.cluster.nodes import usable_nodes

            return any(node.gpus for node in usable_nodes())
    import torch

    return torch.cuda.is_available()  # `device_count` also counts those whose driver is too old


def takes_gpus(settings: ClusterSettings) -> bool:
    """Return whether a job with these settings will run on GPUs."""
    return has_gpus() if settings.device == "auto" else settings.device == "cuda"


def worker_environment() -> dict[str, str]:
    """Return the environment variables for Ray's workers, apart from those that the user has set."""
    return {name: value for name, value in _NORMAL_PRIORITY.items() if name not in os.environ}


@contextmanager
def _closing_iterators() -> Iterator[None]:
    """Release the Ray Data iterators that an error's traceback keeps alive, while Ray still runs.

    An iterator that is closed after Ray has shut down prints a traceback of its own.
    """
    try:
        yield
    except (RaycapError, KeyboardInterrupt) as error:
        chained: BaseException | None = error
        while chained:
            traceback.clear_frames(chained.__traceback__)
            chained = chained.__context__
        gc.collect()
        raise


def _join(address: str) -> None:
    import ray

    try:
        ray.init(address, runtime_env={"env_vars": worker_environment() | {_JOINED: "1"}})
    except ConnectionError:
        raise InputError(f"No Ray cluster answers at {address}; start it, or unset RAY_ADDRESS.") from None


def _start_local() -> None:
    import ray

    # Ray's head asks cloud metadata hosts even with usage statistics off. Its processes inherit a
    # proxy that refuses; they need no other host, since the driver has fetched all weights by now.
    proxy = {"http_proxy": _CLOSED_PORT, "https_proxy": _CLOSED_PORT, "no_proxy": _WITHOUT_PROXY}
    inherited = proxy | {name.upper(): value for name, value in proxy.items()}
    inherited |= {"RAY_USAGE_STATS_ENABLED": "0", "HF_HUB_OFFLINE": "1"}
    inherited |= worker_environment()
    inherited |= {"RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0"}  # a process, for notices that never come here
    if os.uname().sysname == "Linux":
        inherited |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    object_store_bytes = None if has_gpus() else _CPU_OBJECT_STORE_BYTES
    with _environment(inherited):
        ray.init("local", include_dashboard=False, object_store_memory=object_store_bytes)


def _set_up_driver() -> list[Node]:
    """Configure Ray Data for this driver, and return the cluster's nodes."""
    import ray

    from raycap.cluster.nodes import counted_nodes

    context = ray.data.DataContext.get_current()
    context.enable_progress_bars = False
    context.execution_options.preserve_order = True
    return counted_nodes()


@contextmanager
def _environment(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables for the length of the block."""
    before = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(before)
