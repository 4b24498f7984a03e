"""The fast path: a photo's image tokens are computed once, and its captions share one copy of the prompt."""

from collections.abc import Sequence
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from raycap.decoding.protocol import word_mask
from raycap.models import attention
from raycap.models.base import LoadedBase
from raycap.models.pretrained import PretrainedCaptioner
from raycap.text.vocabulary import END


class Prompts(NamedTuple):
    embeddings: Tensor  # (images, tokens, width)
    present: Tensor
    """(images, tokens): False for padding, which stands between the picture and a short instruction."""
    positions: Tensor
    """(images, tokens), or (3, images, tokens) where image tokens have a row and a column."""


class Memory(NamedTuple):
    prompts: Prompts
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


class SharedCaptioner(PretrainedCaptioner):
    """Its features are a photo's image tokens."""

    def __init__(self, base: LoadedBase) -> None:
        super().__init__(base)
        for module in self.decoder.modules():
            if hasattr(module, "lora_A"):
                module.forward = MethodType(_adapted, module)
        attention.take_over(self.decoder)
        self.encoder, self._after_image = base, len(base.after_image(base.settings.prompt))

    def prompted(self, features: Tensor, instructions: Sequence[str]) -> Tensor:
        ids = (features.new_tensor(self.base.after_image(text), dtype=torch.long) for text in instructions)
        rows = pad_sequence([self.embedding(own) for own in ids], batch_first=True, padding_side="left")
        return torch.cat([features, rows.to(features.dtype)], dim=1)

    def forward(self, features: Tensor, captions: Tensor) -> Tensor:
        """All captions of a photo stand in one row after its prompt, and none sees another."""
        prompts = self._prompts(features)
        start = prompts.present.shape[1]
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
        owner = torch.cat([torch.where(prompts.present, -1, -2), packed(place // each, -2)], dim=1)
        visible = ((owner[:, :, None] == owner[:, None]) | (owner[:, None] == -1)).tril()
        inputs = torch.cat([prompts.embeddings, self._embedded(ids)], dim=1)
        in_caption = prompts.positions[..., -1:] + 1 + packed(place % each, 0)
        positions = torch.cat([prompts.positions, in_caption], dim=-1)
        hidden = self._run(inputs, positions, attention.within(visible))

        predicted_at = torch.full_like(captions, start - 1)
        predicted_at[..., 1:] = start + column.view_as(counted[..., 1:])
        return self.logits(hidden[counted.nonzero()[:, 0], predicted_at[counted]])

    def logits(self, hidden: Tensor) -> Tensor:
        with self._mixed():
            return self._in_our_order(self.head(hidden))

    def encode(self, features: Tensor) -> Memory:
        cache, prompts = attention.KeyValueCache(), self._prompts(features)
        hidden = self._run(prompts.embeddings, prompts.positions, cache.reading(prompts.present))
        return Memory(prompts, cache, hidden[:, -1])

    def start(self, memory: Memory, images: Tensor) -> State:
        memory.cache.length = memory.prompts.present.shape[1]  # an earlier search's entries are free again
        return State(images, memory.prompts.present[images], 0)

    def step(self, memory: Memory, state: State, words: Tensor) -> tuple[Tensor, State]:
        if state.steps:
            attend, visible = memory.cache.extend(state.image, state.visible)
            positions = memory.prompts.positions[..., state.image, -1:] + state.steps
            hidden = self._run(self._embedded(words[:, None]), positions, attend)[:, 0]
        else:
            hidden, visible = memory.last[state.image], state.visible
        return self._next_piece(self.logits(hidden)), State(state.image, visible, state.steps + 1)

    def reorder(self, state: State, rows: Tensor) -> State:
        return State(state.image[rows], state.visible[rows], state.steps)

    def _prompts(self, features: Tensor) -> Prompts:
        usual, images = self.base.prompt, len(features)
        embeddings = usual.embeddings.repeat(images, 1, 1)
        positions = usual.positions.expand(*usual.positions.shape[:-2], images, -1)
        seen, own = features.to(embeddings.dtype).tensor_split([int(usual.is_image.sum())], dim=1)
        embeddings[:, usual.is_image] = seen
        if own.shape[1]:
            cut = embeddings.shape[1] - self._after_image
            later = positions[..., cut, None] + own.any(dim=2).cumsum(dim=1) - 1
            embeddings = torch.cat([embeddings[:, :cut], own], dim=1)
            positions = torch.cat([positions[..., :cut], later], dim=-1)
        present = embeddings.new_ones(embeddings.shape[:2], dtype=torch.bool)
        present[:, present.shape[1] - own.shape[1] :] = own.any(dim=2)
        return Prompts(embeddings, present, positions)

    def _embedded(self, ids: Tensor) -> Tensor:
        return self.embedding(self._their_ids(ids))

    def _run(self, inputs: Tensor, positions: Tensor, attend: attention.Attend) -> Tensor:
        with self._mixed():
            output = self.decoder(
                inputs_embeds=inputs, position_ids=positions, use_cache=False, attend=attend
            )
        return output.last_hidden_state
