"""What a job asks of the cluster."""

from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from raycap.settings import Precision, Settings, Share


class ClusterSettings(Settings):
    workers: PositiveInt | None = None
    """Training workers. By default one for each GPU, or one on CPUs. RAYCAP_WORKERS sets the default."""
    threads: PositiveInt | None = None
    """The most CPU threads of each worker. By default the workers share all cores."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes GPUs where the cluster has some that torch can use."""
    precision: Precision = "auto"
    """`auto` mixes in bfloat16 where the hardware is fast at it."""
    retries: NonNegativeInt = 3
    """How often in a row to resume after a lost worker, with no checkpoint gained."""
    wait_minutes: NonNegativeFloat = 0.0
    """How long to wait for the autoscaler where nodes are lacking. RAYCAP_WAIT_MINUTES sets the default."""


class PoolSettings(ClusterSettings):
    actors: NonNegativeInt | None = None
    """Completion actors, which all workers share. As far as CPUs are spare, by default one for each worker,
    or four on CPUs for each GPU worker. With 0, workers complete in their own process."""
    actor_gpus: Share = 0.0
    """The part of a GPU that each actor takes. With 0 they run on CPUs."""
