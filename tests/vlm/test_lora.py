"""raycap's adapter against peft's."""

from copy import deepcopy

import peft
import torch
from torch import nn

from raycap.vlm.lora import add_adapter
from raycap.vlm.settings import LoraSettings


def test_it_starts_and_learns_as_peft_does():
    ours = nn.Sequential(nn.Linear(6, 5), nn.Tanh(), nn.Linear(5, 4, bias=False), nn.Linear(4, 3))
    theirs = deepcopy(ours.requires_grad_(False))
    torch.manual_seed(0)
    add_adapter(ours, ["2", "0"], LoraSettings(rank=2, alpha=6))
    torch.manual_seed(0)
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, lora_alpha=6, target_modules=["2", "0"]), theirs)

    inputs = torch.randn(2, 7, 6)
    for network in (ours, theirs):
        optimiser = torch.optim.SGD([weight for weight in network.parameters() if weight.requires_grad], 0.1)
        for _ in range(3):
            optimiser.zero_grad()
            network(inputs).square().mean().backward()
            optimiser.step()

    assert list(ours.state_dict()) == list(theirs.state_dict())  # a stored optimiser goes by their order
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert ours[0].up.any()
