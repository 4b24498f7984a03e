"""A pretrained image-to-text model as a captioner. Only a LoRA adapter on its text model learns."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from raycap.decoding.protocol import word_mask
from raycap.models import attention
from raycap.models.base import LoadedBase, codec_of
from raycap.models.captioner import Captioner
from raycap.text.vocabulary import END


class Memory(NamedTuple):
    cache: attention.KeyValueCache
    last: Tensor
    """(images, width): the output at the prompt's last token, which predicts a caption's first piece."""


class State(NamedTuple):
    image: Tensor  # (rows,)
    visible: Tensor  # (rows, entries of the cache)
    steps: int


def _adapted(layer: Any, inputs: Tensor) -> Tensor:
    """peft's LoRA layer, less its two passes over the wide output: the last product adds itself to that."""
    rows = inputs.flatten(0, -2)
    outputs, narrow = layer.base_layer(rows), layer.lora_A.default(rows)
    outputs.addmm_(narrow, layer.lora_B.default.weight.T.to(narrow.dtype), alpha=layer.scaling["default"])
    return outputs.unflatten(0, inputs.shape[:-1])


class PretrainedCaptioner(Captioner):
    """Its features are a photo's image tokens, and its `state_dict` is the adapter alone."""

    scores_afterwards = True

    def __init__(self, base: LoadedBase) -> None:
        from peft import LoraConfig, inject_adapter_in_model

        super().__init__()
        self.base, self.codec = base, codec_of(base.settings)
        self.decoder, self.head = base.decoder, base.model.get_output_embeddings()
        self.embedding = self.decoder.get_input_embeddings()
        linear = {name for name, module in self.decoder.named_modules() if isinstance(module, nn.Linear)}
        lora = base.settings.lora
        self.lora = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=sorted(linear))
        inject_adapter_in_model(self.lora, self.decoder)
        for weight in self.adapter.values():
            weight.data = weight.data.float()  # bfloat16 would round small updates away
        for module in self.decoder.modules():
            if hasattr(module, "lora_A"):
                module.forward = MethodType(_adapted, module)
        attention.take_over(self.decoder)
        never = [*self.codec.special, *range(len(self.codec), self.head.out_features)]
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

    def forward(self, features: Tensor, captions: Tensor) -> Tensor:
        """All captions of a photo stand in one row after its prompt, and none sees another."""
        prompts, start = self._prompts(features), len(self.base.prompt.is_image)
        counted = word_mask(captions)  # (images, captions, length)
        is_read = counted[..., 1:].flatten(1)  # a piece is read if another is predicted from it
        column = is_read.cumsum(dim=1) - 1  # of each piece that is read, after the prompt
        row, place = is_read.nonzero(as_tuple=True)
        each = max(captions.shape[2] - 1, 1)

        def packed(values: Tensor, padding: int) -> Tensor:
            rows = values.new_full((len(captions), int(is_read.sum(dim=1).max())), padding)
            rows[row, column[row, place]] = values
            return rows

        ids = packed(captions[..., :-1].flatten(1)[row, place], END)
        owner = torch.cat([ids.new_full((len(ids), start), -1), packed(place // each, -2)], dim=1)
        visible = ((owner[:, :, None] == owner[:, None]) | (owner[:, None] == -1)).tril()
        inputs = torch.cat([prompts, self._embedded(ids)], dim=1)
        shared = self.base.prompt.positions
        prompt_positions = shared.expand(*shared.shape[:-2], len(ids), -1)
        positions = torch.cat([prompt_positions, self._positions(packed(place % each, 0))], dim=-1)
        hidden = self._run(inputs, positions, attention.within(visible))

        predicted_at = torch.full_like(captions, start - 1)
        predicted_at[..., 1:] = start + column.view_as(counted[..., 1:])
        return self.logits(hidden[counted.nonzero()[:, 0], predicted_at[counted]])

    def logits(self, hidden: Tensor) -> Tensor:
        with self._mixed():
            logits, end = self.head(hidden), self.codec.end
        logits[:, [END, end]] = logits[:, [end, END]]
        return logits

    def encode(self, features: Tensor) -> Memory:
        cache = attention.KeyValueCache()
        hidden = self._run(self._prompts(features), self.base.prompt.positions, cache.read_prompts)
        return Memory(cache, hidden[:, -1])

    def start(self, memory: Memory, images: Tensor) -> State:
        length = len(self.base.prompt.is_image)
        return State(images, images.new_ones(len(images), length, dtype=torch.bool), 0)

    def step(self, memory: Memory, state: State, words: Tensor) -> tuple[Tensor, State]:
        if state.steps:
            attend, visible = memory.cache.extend(state.image, state.visible)
            positions = self._positions(torch.full_like(words[:, None], state.steps - 1))
            hidden = self._run(self._embedded(words[:, None]), positions, attend)[:, 0]
        else:
            hidden, visible = memory.last[state.image], state.visible
        logits = self.logits(hidden).float().index_fill_(1, self._never, -math.inf)
        return logits.log_softmax(dim=1)[:, : len(self.codec)], State(state.image, visible, state.steps + 1)

    def reorder(self, state: State, rows: Tensor) -> State:
        return State(state.image[rows], state.visible[rows], state.steps)

    def _prompts(self, features: Tensor) -> Tensor:
        prompt = self.base.prompt
        embeddings = prompt.embeddings.repeat(len(features), 1, 1)
        embeddings[:, prompt.is_image] = features.to(embeddings.dtype)
        return embeddings

    def _embedded(self, ids: Tensor) -> Tensor:
        end = self.codec.end
        return self.embedding(torch.where(ids == END, end, torch.where(ids == end, END, ids)))

    def _positions(self, in_caption: Tensor) -> Tensor:
        """From (rows, pieces) places in a caption."""
        return self.base.prompt.positions[..., -1:] + 1 + in_caption

    def _run(self, inputs: Tensor, positions: Tensor, attend: attention.Attend) -> Tensor:
        with self._mixed():
            output = self.decoder(
                inputs_embeds=inputs, position_ids=positions, use_cache=False, attend=attend
            )
        return output.last_hidden_state

    def _mixed(self) -> torch.autocast:
        """The base's own precision, whatever the caller's."""
        enabled = self.embedding.weight.dtype == torch.bfloat16
        return torch.autocast(self.base.device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)
