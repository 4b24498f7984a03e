"""The shared-prefix path: all captions of a photo share one copy of its prefix.

The prefix is all that stands before a caption: the chat template, the image tokens and the prompt.
"""

from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import NamedTuple

import torch
from PIL import Image
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from raycap.decoding.protocol import token_mask
from raycap.text.vocabulary import END
from raycap.vlm import attention, cpu_text_model
from raycap.vlm.captioner import LoraCaptioner, PromptedImages
from raycap.vlm.memory import MemoryModel
from raycap.vlm.network import FrozenBase
from raycap.vlm.processor import chat_text

# What a place in a packed sequence belongs to, where it is not the index of a caption.
_PREFIX = -1
_PADDING = -2


class Prefixes(NamedTuple):
    embeddings: Tensor  # (photos, tokens, width)
    attention_mask: Tensor
    """(photos, tokens): False for the padding, which stands between the image tokens and a short prompt."""
    position_ids: Tensor
    """(photos, tokens), or (3, photos, tokens) where image tokens have a row and a column."""


class SharedPrefixCaptioner(LoraCaptioner):
    def __init__(self, frozen: FrozenBase, memory: MemoryModel, device_bytes: float) -> None:
        super().__init__(frozen, memory, device_bytes)
        attention.use_attend_argument(self.text_model)
        self._ids_after_image = lru_cache(maxsize=256)(self._tokenize_after_image)

    def encode_images(self, pictures: Sequence[Image.Image]) -> Sequence[Tensor]:
        image_tokens = self.frozen.image_tokens(pictures)
        return image_tokens.half().float().unbind()  # rounded as the feature store rounds them

    def forward(self, features: PromptedImages[Tensor], captions: Tensor) -> Tensor:
        """Each photo is one packed sequence: its prefix, then its captions, each masked from the others."""
        prefixes = self.prefixes(features)
        photos, prefix_length = prefixes.attention_mask.shape
        is_target = token_mask(captions)  # (photos, captions, length)

        # A caption's token is an input if another is predicted from it. The inputs are packed to the left.
        is_input = is_target[..., 1:]
        photo, caption, index = is_input.nonzero(as_tuple=True)  # each (inputs,)
        packed_place = (is_input.flatten(1).cumsum(dim=1) - 1).view_as(is_input)
        packed_length = int(is_input.sum(dim=(1, 2)).max())

        def packed(values: Tensor, padding: int) -> Tensor:
            rows = values.new_full((photos, packed_length), padding)
            rows[photo, packed_place[is_input]] = values
            return rows

        ids = packed(captions[photo, caption, index], padding=END)
        embeddings = torch.cat([prefixes.embeddings, self.embed(ids)], dim=1)

        # Every caption's positions go on from the prefix.
        caption_positions = prefixes.position_ids[..., -1:] + 1 + packed(index, padding=0)
        positions = torch.cat([prefixes.position_ids, caption_positions], dim=-1)

        # A token sees the earlier ones of its own caption, and the prefix.
        prefix_segment = torch.where(prefixes.attention_mask, _PREFIX, _PADDING)
        segment = torch.cat([prefix_segment, packed(caption, padding=_PADDING)], dim=1)
        query_segment, key_segment = segment[:, :, None], segment[:, None]
        mask = ((key_segment == query_segment) | (key_segment == _PREFIX)).tril()
        hidden = self.run_text_model(embeddings, positions, attention.masked(mask))

        # A caption's first token is predicted at the prefix's last, and any other at the one before it.
        predicted_at = torch.full_like(captions, prefix_length - 1)
        predicted_at[..., 1:] = prefix_length + packed_place
        photo_of_target = is_target.nonzero()[:, 0]
        return self.logits(hidden[photo_of_target, predicted_at[is_target]])

    def prefill(self, features: PromptedImages[Tensor]) -> "_SharedPrefixDecoder":
        if self._cpu_text_model:
            self._cpu_text_model.read_adapter()
        return _SharedPrefixDecoder(self, self.prefixes(features))

    def prefixes(self, features: PromptedImages[Tensor]) -> Prefixes:
        """The blank input with each photo's image tokens, and then each photo's own prompt."""
        blank = self.frozen.blank_input
        photos = len(features)
        prompt_start = len(blank.is_image_token) - len(self._ids_after_image(self.frozen.base.prompt))

        # Up to the prompt, photos differ only in their image tokens.
        image_part = blank.embeddings[:, :prompt_start].repeat(photos, 1, 1)
        image_part[:, blank.is_image_token[:prompt_start]] = torch.stack(list(features.images)).to(image_part)

        # Prompts are padded on the left, so that every prefix ends at the same index.
        prompt_ids = [torch.tensor(self._ids_after_image(prompt)) for prompt in features.prompts]
        padded_ids = pad_sequence(prompt_ids, batch_first=True, padding_value=-1, padding_side="left")
        padded_ids = padded_ids.to(self.device)
        prompt_mask = padded_ids >= 0
        prompt_part = self.embed_tokens(padded_ids.clamp(min=0))

        blank_positions = blank.position_ids.expand(*blank.position_ids.shape[:-2], photos, -1)
        prompt_positions = blank_positions[..., prompt_start, None] + prompt_mask.cumsum(dim=1) - 1
        return Prefixes(
            embeddings=torch.cat([image_part, prompt_part], dim=1),
            attention_mask=torch.cat([prompt_mask.new_ones(photos, prompt_start), prompt_mask], dim=1),
            position_ids=torch.cat([blank_positions[..., :prompt_start], prompt_positions], dim=-1),
        )

    def embed(self, ids: Tensor) -> Tensor:
        return self.embed_tokens(self.to_hub_ids(ids))

    def run_text_model(self, embeddings: Tensor, positions: Tensor, attend: attention.Attend) -> Tensor:
        """The last hidden states. `attend` takes the place of the attention mask and of the cache."""
        with self.autocast():
            output = self.text_model(
                inputs_embeds=embeddings, position_ids=positions, use_cache=False, attend=attend
            )
        return output.last_hidden_state

    def logits(self, hidden: Tensor) -> Tensor:
        with self.autocast():
            return self.from_hub_logits(self.lm_head(hidden))

    # For the decoder, which needs no gradients

    def last_hidden(self, embeddings: Tensor, positions: Tensor, attend: attention.Attend) -> Tensor:
        """(batch, width): the state of each sequence's last token."""
        if self._cpu_text_model:
            return self._cpu_text_model.last_hidden(embeddings, positions, attend)
        return self.run_text_model(embeddings, positions, attend)[:, -1]

    def distribution_after(self, hidden: Tensor) -> Tensor:
        if self._cpu_text_model:
            return self.next_token_distribution(self.from_hub_logits(self._cpu_text_model.lm_head(hidden)))
        return self.next_token_distribution(self.logits(hidden))

    @cached_property
    def _cpu_text_model(self) -> cpu_text_model.CpuTextModel | None:
        if not cpu_text_model.can_run(self.text_model):
            return None
        return cpu_text_model.CpuTextModel(self.text_model, self.lm_head)

    def _tokenize_after_image(self, prompt: str) -> list[int]:
        """The hub ids from the image to the start of the answer."""
        text = chat_text(self.frozen.base, prompt)
        ids: list[int] = self.tokenizer.hub_tokenizer.encode(text, add_special_tokens=False)
        return ids[ids.index(self.frozen.model.config.image_token_id) + 1 :]


class _State(NamedTuple):
    photo_of_row: Tensor  # (rows,)
    cache_mask: Tensor
    """(rows, cache length): True for the entries of the cache that are the row's prefix and own tokens."""
    steps: int


class _SharedPrefixDecoder:
    def __init__(self, captioner: SharedPrefixCaptioner, prefixes: Prefixes) -> None:
        self.captioner = captioner
        self.prefixes = prefixes
        self.photos = len(prefixes.embeddings)
        self.device = captioner.device
        self.cache = attention.SharedCache()
        attend = self.cache.prefill(prefixes.attention_mask)
        self.last_hidden = captioner.last_hidden(prefixes.embeddings, prefixes.position_ids, attend)

    def start(self, photo_of_row: Tensor) -> _State:
        self.cache.crop(self.prefixes.attention_mask.shape[1])  # an earlier search's entries are free again
        return _State(photo_of_row, self.prefixes.attention_mask[photo_of_row], steps=0)

    def step(self, state: _State, tokens: Tensor) -> tuple[Tensor, _State]:
        captioner = self.captioner
        if state.steps == 0:  # the prefill has predicted the first token
            hidden, cache_mask = self.last_hidden[state.photo_of_row], state.cache_mask
        else:
            attend, cache_mask = self.cache.extend(state.photo_of_row, state.cache_mask)
            positions = self.prefixes.position_ids[..., state.photo_of_row, -1:] + state.steps
            hidden = captioner.last_hidden(captioner.embed(tokens[:, None]), positions, attend)
        log_probabilities = captioner.distribution_after(hidden)
        return log_probabilities, _State(state.photo_of_row, cache_mask, state.steps + 1)

    def reorder(self, state: _State, rows: Tensor) -> _State:
        return _State(state.photo_of_row[rows], state.cache_mask[rows], state.steps)
