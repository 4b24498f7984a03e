"""A network with its optimiser."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from raycap.models.captioner import Captioner
from raycap.training.averaging import averaging
from raycap.training.peers import average_in_place
from raycap.training.settings import DecayedSchedule, PartialSchedule, Schedule

_MAX_GRADIENT_NORM = 5.0


class Learner:
    """`descend` averages its gradients over the workers.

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
    def of(cls, network: nn.Module, schedule: Schedule) -> "Learner":
        if isinstance(schedule, PartialSchedule) and isinstance(network, Captioner) and network.tied:
            return cls.with_embeddings(network, schedule)
        assert isinstance(schedule, DecayedSchedule)
        return cls.cosine(network, schedule)

    @classmethod
    def cosine(cls, network: nn.Module, schedule: DecayedSchedule, updates_per_step: int = 1) -> "Learner":
        """AdamW with clipping, a warm-up over a twentieth of the stage, and a cosine decay."""
        optimiser = torch.optim.AdamW(
            network.parameters(), schedule.learning_rate, weight_decay=schedule.weight_decay, fused=True
        )
        return cls(network, optimiser, _cosine(schedule.steps * updates_per_step), clip=True)

    @classmethod
    def with_embeddings(cls, captioner: Captioner, schedule: PartialSchedule) -> "Learner":
        """PS3 lets tied embeddings learn too, more slowly and without decay."""
        embeddings, rate = captioner.embedding.weight, schedule.learning_rate
        embeddings.requires_grad_(schedule.embedding_speed > 0)
        groups: list[dict[str, Any]] = [
            {"params": [parameter for parameter in captioner.parameters() if parameter is not embeddings]},
            {"params": [embeddings], "lr": rate * schedule.embedding_speed, "weight_decay": 0.0},
        ]
        if schedule.optimiser == "sgd":
            sgd = torch.optim.SGD(groups, rate, momentum=0.9, weight_decay=schedule.weight_decay)
            return cls(captioner, sgd, lambda update: 1 - update / schedule.steps, clip=True)
        adamw = torch.optim.AdamW(groups, rate, weight_decay=schedule.weight_decay, fused=True)
        return cls(captioner, adamw, _cosine(schedule.steps), clip=True)

    @classmethod
    def adversarial(cls, network: nn.Module, learning_rate: float) -> "Learner":
        """Adam as AttnGAN uses it."""
        optimiser = torch.optim.Adam(network.parameters(), learning_rate, betas=(0.5, 0.999), fused=True)
        return cls(network, optimiser, lambda update: 1.0, clip=False)

    def state_dict(self) -> dict[str, Any]:
        return {"optimiser": self.optimiser.state_dict(), "schedule": self.schedule.state_dict()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Also after a trip through JSON, whose keys are text."""
        moments = {int(number): part for number, part in state["optimiser"]["state"].items()}
        self.optimiser.load_state_dict(state["optimiser"] | {"state": moments})
        for parameter, own in self.optimiser.state.items():
            # Files are contiguous, and a fused update pairs channels-last weights and moments by offset.
            own.update(
                {
                    name: torch.empty_like(parameter).copy_(part)
                    for name, part in own.items()
                    if part.ndim == 4
                }
            )
        self.schedule.load_state_dict(state["schedule"])

    def apply_gradients(self) -> None:
        if statistics := [buffer for buffer in self.network.buffers() if buffer.is_floating_point()]:
            average_in_place(statistics)
        if self.clip:
            nn.utils.clip_grad_norm_(self.parameters, _MAX_GRADIENT_NORM)
        self.optimiser.step()
        self.schedule.step()
        self.optimiser.zero_grad()


def _cosine(updates: int) -> Callable[[int], float]:
    warm_up = max(updates // 20, 1)
    return lambda update: min((update + 1) / warm_up, (1 + math.cos(math.pi * update / updates)) / 2)


def descend(loss: Tensor, *learners: Learner) -> None:
    """Update these learners on one loss. No other weight gets a gradient."""
    parameters = [parameter for learner in learners for parameter in learner.parameters]
    with averaging(parameters):
        loss.backward(inputs=parameters)
    for learner in learners:
        learner.apply_gradients()
