"""A pretrained base as a captioner. Only a LoRA adapter on its text model learns.

Three subclasses run it. `SharedPrefixCaptioner` is the fastest, `BatchedCaptioner` serves any base with image
tokens in its prompt, and `PlainCaptioner` the others.
"""

import math
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, Self, TypeVar

import torch
from PIL import Image
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from raycap.decoding.caption_constraints import Constraints
from raycap.decoding.protocol import Decoder, token_mask
from raycap.decoding.search import Noise, SearchResult
from raycap.decoding.settings import SearchSettings
from raycap.decoding.text_search import fewest_tokens, text_beam_search
from raycap.models.captioner import NOT_LEARNT, Captioner, Snapshot
from raycap.text.vocabulary import END
from raycap.vlm.lora import add_adapter
from raycap.vlm.memory import MemoryModel
from raycap.vlm.network import FrozenBase, adapted_layers
from raycap.vlm.processor import tokenizer_of
from raycap.vlm.tokenizer import SubwordTokenizer
from raycap.vlm.tower import EncodedImage

ImageT = TypeVar("ImageT", Tensor, EncodedImage, Image.Image)
_ROUNDING_TOLERANCE = 0.1
"""The share of a distribution that rounding in bfloat16 may move."""


@dataclass(frozen=True)
class PromptedImages(Generic[ImageT]):
    """A batch of photos as a base takes them."""

    images: Sequence[ImageT]
    """By the path, each photo's (tokens, width) image tokens, its `EncodedImage` or its picture."""
    prompts: Sequence[str]

    def __len__(self) -> int:
        return len(self.images)

    def __getitem__(self, photos: slice | list[int]) -> Self:
        indices = range(len(self))[photos] if isinstance(photos, slice) else photos
        images = [self.images[index] for index in indices]
        prompts = [self.prompts[index] for index in indices]
        return type(self)(images, prompts)


class LoraCaptioner(Captioner):
    """Its `state_dict` is the adapter alone, which is the same for both subclasses."""

    tokenizer: SubwordTokenizer
    decoder_has_gradients = False

    def __init__(self, frozen: FrozenBase, memory: MemoryModel, device_bytes: float) -> None:
        super().__init__()
        self.frozen = frozen
        self.memory = memory
        self.device_bytes = device_bytes
        self.tokenizer = tokenizer_of(frozen.base)

        # A checkpoint's optimiser knows the parameters by their order, so these three must keep theirs.
        self.text_model = frozen.text_model
        self.lm_head = frozen.model.get_output_embeddings()
        self.embed_tokens = self.text_model.get_input_embeddings()

        add_adapter(self.text_model, adapted_layers(frozen.base), frozen.base.lora)

        vocab_size = self.lm_head.out_features
        without_a_token = range(len(self.tokenizer), vocab_size)  # the head is often padded
        special = [token for token in self.tokenizer.special_ids if token < vocab_size]
        self._suppressed_ids = torch.tensor(
            [*without_a_token, *special], dtype=torch.long, device=self.device
        )

    @property
    def device(self) -> torch.device:
        return self.frozen.device

    @abstractmethod
    def encode_images(self, pictures: Sequence[Image.Image]) -> Sequence[Any]:
        """The `images` of a `PromptedImages`, just as the feature store would give them."""

    def targets(self, captions: Tensor) -> Tensor:
        """Nothing is learnt at a gap, where a caption had a person's name or a date."""
        gaps = [self.tokenizer.gaps(ids) for ids in captions.flatten(0, -2).tolist()]
        is_gap = torch.tensor(gaps, dtype=torch.bool, device=captions.device).view_as(captions)
        return captions.masked_fill(is_gap, NOT_LEARNT)[token_mask(captions)]

    # The adapter

    @property
    def adapter(self) -> dict[str, Tensor]:
        return {name: weight for name, weight in self.text_model.named_parameters() if ".lora_" in name}

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return {name: weight.detach() for name, weight in self.adapter.items()}

    @torch.no_grad()
    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        adapter = self.adapter
        if state_dict.keys() != adapter.keys():
            raise RuntimeError("The adapter is for another base.")
        for name, weight in adapter.items():
            weight.copy_(state_dict[name].reshape_as(weight))

    def snapshot(self) -> Snapshot:
        """A base is too large to copy, so only its adapter is."""
        adapter = {name: weight.clone() for name, weight in self.state_dict().items()}
        return partial(self.using_adapter, adapter)

    @contextmanager
    def using_adapter(self, other_adapter: Mapping[str, Tensor]) -> Iterator[Self]:
        """Run with other weights for a while, without gradients."""
        parameters = self.adapter
        usual_weights = {name: parameter.data for name, parameter in parameters.items()}
        try:
            for name, parameter in parameters.items():
                parameter.data = other_adapter[name]
            with torch.no_grad():
                yield self
        finally:
            for name, parameter in parameters.items():
                parameter.data = usual_weights[name]

    # Constraints are checked on the text, since a word may be spelt with many sequences of tokens.

    def constrained_search(
        self,
        decoder: Decoder,
        constraints: Sequence[Constraints],
        settings: SearchSettings,
        noise: Noise | None = None,
    ) -> SearchResult:
        return text_beam_search(decoder, settings, constraints, self.tokenizer, noise)

    def fewest_tokens(self, constraints: Constraints) -> int | None:
        return fewest_tokens(constraints, self.tokenizer)

    # Memory

    def training_batch_limit(self, captions_per_photo: int, max_tokens: int) -> int:
        """Where even one photo would not fit, this turns gradient checkpointing on."""
        micro_batch = self.memory.training_batch(self.device_bytes, captions_per_photo, max_tokens)
        if micro_batch.needs_checkpointing:
            self._enable_gradient_checkpointing()
        return micro_batch.photos

    def generation_batch_limit(self, max_tokens: int) -> int:
        return self.memory.generation_batch(self.device_bytes, max_tokens)

    def _enable_gradient_checkpointing(self) -> None:
        """transformers' own switch works only in training mode, which would bring dropout."""
        from transformers.modeling_layers import GradientCheckpointingLayer

        for layer in self.text_model.modules():
            if isinstance(layer, GradientCheckpointingLayer) and not isinstance(layer.forward, partial):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    # For the subclasses. `tokenizer.py` says why two ids change places.

    def to_hub_ids(self, ids: Tensor) -> Tensor:
        hub_end_id = self.tokenizer.hub_end_id
        return torch.where(ids == END, hub_end_id, torch.where(ids == hub_end_id, END, ids))

    def from_hub_logits(self, logits: Tensor) -> Tensor:
        """Puts (rows, vocab) logits into the order of raycap's ids, in place."""
        hub_end_id = self.tokenizer.hub_end_id
        of_hub_end = logits[:, hub_end_id].clone()  # a list of indices would be sent to the device each time
        logits[:, hub_end_id] = logits[:, END]
        logits[:, END] = of_hub_end
        return logits

    def next_token_distribution(self, logits: Tensor) -> Tensor:
        """Log-probabilities in which no special token has a share. It may overwrite the logits."""
        logits = logits.float().index_fill_(1, self._suppressed_ids, -math.inf)
        return logits.log_softmax(dim=1)[:, : len(self.tokenizer)]

    def autocast(self) -> torch.autocast:
        """To the base's own precision, whatever the caller's."""
        is_bfloat16 = self.embed_tokens.weight.dtype == torch.bfloat16
        return torch.autocast(self.device.type, torch.bfloat16, enabled=is_bfloat16, cache_enabled=False)


def are_alike(log_probabilities: Tensor, expected: Tensor) -> bool:
    """Whether each row's two distributions differ by no more than rounding."""
    total_variation = (log_probabilities.exp() - expected.exp()).abs().sum(dim=1) / 2
    return bool((total_variation < _ROUNDING_TOLERANCE).all())  # false where it is NaN
