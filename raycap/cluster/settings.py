"""What a job asks of the cluster."""

from typing import Literal

from pydantic import PositiveInt

from raycap.settings import Precision, Settings


class ClusterSettings(Settings):
    workers: PositiveInt | None = None
    """Training workers. By default one for each GPU, or one on CPUs."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes GPUs where the cluster has them."""
    precision: Precision = "auto"
    """`auto` mixes in bfloat16 where the hardware is fast at it."""
