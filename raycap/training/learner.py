"""A network with its optimiser."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from raycap.training.peers import average_in_place
from raycap.training.settings import DecayedSchedule

_MAX_GRADIENT_NORM = 5.0


class Learner:
    """Averages gradients over the workers itself.

    DistributedDataParallel expects one forward pass for each backward pass and a gradient for every
    parameter. A turbo step gives it neither.
    """

    def __init__(
        self, network: nn.Module, optimiser: torch.optim.Optimizer, pace: Callable[[int], float], clip: bool
    ) -> None:
        self.network, self.optimiser, self.clip = network, optimiser, clip
        self.parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, pace)

    @classmethod
    def cosine(cls, network: nn.Module, schedule: DecayedSchedule, updates_per_step: int = 1) -> "Learner":
        """AdamW with clipping, a warm-up over a twentieth of the stage, and a cosine decay."""
        updates = schedule.steps * updates_per_step

        def pace(update: int) -> float:
            return min((update + 1) / max(updates // 20, 1), (1 + math.cos(math.pi * update / updates)) / 2)

        optimiser = torch.optim.AdamW(
            network.parameters(), schedule.learning_rate, weight_decay=schedule.weight_decay, fused=True
        )
        return cls(network, optimiser, pace, clip=True)

    @classmethod
    def adversarial(cls, network: nn.Module, learning_rate: float) -> "Learner":
        """Adam as AttnGAN uses it."""
        optimiser = torch.optim.Adam(network.parameters(), learning_rate, betas=(0.5, 0.999), fused=True)
        return cls(network, optimiser, lambda update: 1.0, clip=False)

    def apply_gradients(self) -> None:
        gradients = []
        for parameter in self.parameters:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            gradients.append(parameter.grad)
        statistics = [buffer for buffer in self.network.buffers() if buffer.is_floating_point()]
        average_in_place(gradients + statistics)
        if self.clip:
            nn.utils.clip_grad_norm_(self.parameters, _MAX_GRADIENT_NORM)
        self.optimiser.step()
        self.schedule.step()
        self.optimiser.zero_grad()


def descend(loss: Tensor, *learners: Learner) -> None:
    """Update these learners on one loss. No other weight gets a gradient."""
    loss.backward(inputs=[parameter for learner in learners for parameter in learner.parameters])
    for learner in learners:
        learner.apply_gradients()
