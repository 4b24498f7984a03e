"""A pretrained image-to-text model as a captioner. Only a LoRA adapter on its text model learns."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from raycap.models.base import LoadedBase, Pictures, codec_of, linear_layers
from raycap.models.captioner import Captioner
from raycap.models.memory import Needs
from raycap.text.vocabulary import END


class PretrainedCaptioner(Captioner):
    """Its `state_dict` is the adapter alone, which is the same on the plain path and on the shared one."""

    scores_afterwards = True
    encoder: LoadedBase | Pictures
    """What makes its features."""
    needs: Needs
    room: float
    """The memory of its device, in bytes."""

    def __init__(self, base: LoadedBase) -> None:
        from peft import LoraConfig, inject_adapter_in_model

        super().__init__()
        self.base, self.codec = base, codec_of(base.settings)
        self.decoder, self.head = base.decoder, base.model.get_output_embeddings()
        self.embedding = self.decoder.get_input_embeddings()
        lora, linear = base.settings.lora, linear_layers(base.settings)
        self.lora = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=linear)
        inject_adapter_in_model(self.lora, self.decoder)
        for weight in self.adapter.values():
            weight.data = weight.data.float()  # bfloat16 would round small updates away
        never = list(range(len(self.codec), self.head.out_features))
        never += [piece for piece in self.codec.special if piece < self.head.out_features]
        self._never = torch.tensor(never, dtype=torch.long, device=base.device)

    @property
    def adapter(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.decoder.named_parameters() if ".lora_" in name}

    def state_dict(self, *arguments: Any, **options: Any) -> Any:
        return {name: weight.detach() for name, weight in self.adapter.items()}

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any], *arguments: Any, **options: Any) -> Any:
        adapter = self.adapter
        if state_dict.keys() != adapter.keys():
            raise RuntimeError("The adapter is for another base.")
        for name, weight in adapter.items():
            weight.copy_(state_dict[name].reshape_as(weight))

    @contextmanager
    def using(self, adapter: Mapping[str, Tensor]) -> Iterator[None]:
        """Run with another adapter, without gradients."""
        weights = self.adapter
        own = {name: weight.data for name, weight in weights.items()}
        try:
            for name, weight in weights.items():
                weight.data = adapter[name]
            with torch.no_grad():
                yield
        finally:
            for name, weight in weights.items():
                weight.data = own[name]

    def learns_at_once(self, captions: int, pieces: int) -> int:
        """Where even one photo would not fit, its layers are checkpointed from now on."""
        from transformers.modeling_layers import GradientCheckpointingLayer

        photos, recomputes = self.needs.pace_of_learning(self.room, captions, pieces)
        # transformers' own switch works only in training mode, which would bring dropout.
        for layer in self.decoder.modules() if recomputes else ():
            if isinstance(layer, GradientCheckpointingLayer) and not isinstance(layer.forward, partial):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
        return photos

    def writes_at_once(self, pieces: int) -> int:
        return self.needs.pace_of_writing(self.room, pieces)

    @abstractmethod
    def prompted(self, features: Tensor, instructions: Sequence[str]) -> Tensor:
        """Features that carry each photo's own instruction, as more rows."""

    def _in_our_order(self, logits: Tensor) -> Tensor:
        logits[:, [END, self.codec.end]] = logits[:, [self.codec.end, END]]
        return logits

    def _their_ids(self, ids: Tensor) -> Tensor:
        end = self.codec.end
        return torch.where(ids == END, end, torch.where(ids == end, END, ids))

    def _next_piece(self, logits: Tensor) -> Tensor:
        """Log-probabilities in which no mark has a share. It may overwrite the logits."""
        return logits.float().index_fill_(1, self._never, -math.inf).log_softmax(dim=1)[:, : len(self.codec)]

    def _mixed(self) -> torch.autocast:
        """The base's own precision, whatever the caller's."""
        enabled = self.embedding.weight.dtype == torch.bfloat16
        return torch.autocast(self.base.device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)
