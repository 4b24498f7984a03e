"""Where `raycap caption` and `choose` run their networks: on Ray's actors, or in this process."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from raycap.cli.inference_settings import CaptionSettings, ChooseSettings
from raycap.cluster.connection import connected
from raycap.cluster.slots import Plan, Slots, cluster_settings, take_slot
from raycap.home import local_home
from raycap.locations import Location
from raycap.runs.terminal import Terminal, quiet_terminal

if TYPE_CHECKING:
    from raycap.engine.features import FeatureCache

ANY_MAY_BE_SKIPPED = 1.0


@contextmanager
def on_ray(
    command: str,
    settings: CaptionSettings | ChooseSettings,
    written: Sequence[Location],
    read: Sequence[Location],
    may_print: bool,
) -> Iterator[tuple[Plan, Terminal]]:
    """Once the cluster has room for the workers, and all its nodes see what those write and read.

    Unless it `may_print`, what it says of the wait goes to the log.
    """
    device = None if settings.device == "auto" else settings.device
    cluster = cluster_settings(workers=settings.workers, device=device, threads=settings.threads)
    with quiet_terminal(local_home() / f"cache/logs/{command}.log") as terminal, connected():
        # Ray reads its loopback setting on import, so what imports it waits until `connected` has made it.
        from raycap.cluster.nodes import check_shared, wait_for_plan

        plan = wait_for_plan(cluster, terminal.say if may_print else print)
        check_shared(list(written), list(read))
        yield plan, terminal


def cache_in_this_process(settings: CaptionSettings | ChooseSettings, terminal: Terminal) -> "FeatureCache":
    """Also sets this process's threads."""
    import torch

    from raycap.engine.features import InProcessCache
    from raycap.models.trained import chosen_device

    gpus = int(chosen_device(settings.device).type == "cuda")
    here = Slots(count=1, cpus=0, gpus=gpus, threads=settings.threads or torch.get_num_threads())
    take_slot(here)
    return InProcessCache(Plan(here, readers=0, extractors=here), terminal, ANY_MAY_BE_SKIPPED)
