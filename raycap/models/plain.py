"""The plain path, for any base: transformers' own processor, `forward` and cache, one photo at a time."""

import inspect
from collections.abc import Sequence
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor

from raycap.decoding.protocol import word_mask
from raycap.errors import InputError
from raycap.models.base import LoadedBase, Pictures
from raycap.models.pretrained import PretrainedCaptioner
from raycap.text.vocabulary import END

Arguments = dict[str, Any]
_TOLERANCE = 0.1
"""The share of a distribution that rounding in bfloat16 may move."""


class _Reading(NamedTuple):
    """What the rows of one photo have read."""

    ids: Tensor  # (rows, tokens)
    arguments: Arguments
    """As `generate` keeps them between steps. The cache has all the rows, and each tensor has one."""
    logits: Tensor  # (rows, vocab)


class State(NamedTuple):
    image: list[int]
    """Of each row."""
    readings: dict[int, _Reading]
    """By photo. A step changes their caches, so a state serves once."""
    steps: int = 0


class PlainCaptioner(PretrainedCaptioner):
    """Its features are the pictures themselves, since each family joins tower and text in its own way."""

    encoder: Pictures

    def __init__(self, base: LoadedBase) -> None:
        super().__init__(base)
        self.encoder, config = Pictures(base.settings), base.model.config
        self._ids = "decoder_input_ids" if config.is_encoder_decoder else "input_ids"
        self._can_skip_logits = "logits_to_keep" in inspect.signature(base.model.forward).parameters

    def prompted(self, features: Tensor, instructions: Sequence[str]) -> Tensor:
        return self.encoder.with_instructions(features, instructions)

    def forward(self, features: Tensor, captions: Tensor) -> Tensor:
        logits = []
        for own, rows, counted in zip(features, captions, word_mask(captions), strict=True):
            inputs = self._inputs(own)
            for ids, count in zip(self._their_ids(rows), counted.sum(dim=1).tolist(), strict=True):
                more = {"logits_to_keep": count} if self._can_skip_logits else {}
                with self._mixed():
                    output = self.base.model(**self._with(inputs, ids[: count - 1]), **more, use_cache=False)
                logits.append(output.logits[0, -count:])
        return self._in_our_order(torch.cat(logits))

    def encode(self, features: Tensor) -> dict[int, _Reading]:
        return {image: self._prompt(self._inputs(own)) for image, own in enumerate(features)}

    def start(self, memory: dict[int, _Reading], images: Tensor) -> State:
        return self.reorder(State(list(memory), deepcopy(memory)), images)  # the memory may serve again

    def step(self, memory: object, state: State, words: Tensor) -> tuple[Tensor, State]:
        readings, order = dict(state.readings), []
        for image, reading in state.readings.items():
            order += (rows := [row for row, own in enumerate(state.image) if own == image])
            if state.steps:
                ids = torch.cat([reading.ids, self._their_ids(words[rows, None])], dim=1)
                readings[image] = self._read(ids, reading.arguments, is_first=False)
        logits = torch.cat([reading.logits for reading in readings.values()])[
            words.new_tensor(order).argsort()
        ]
        return self._next_piece(self._in_our_order(logits)), State(state.image, readings, state.steps + 1)

    def reorder(self, state: State, rows: Tensor) -> State:
        chosen, readings = rows.tolist(), {}
        for image in sorted({state.image[row] for row in chosen}):
            own = [row for row, other in enumerate(state.image) if other == image]
            kept = rows.new_tensor([own.index(row) for row in chosen if state.image[row] == image])
            ids, arguments, logits = state.readings[image]
            arguments["cache"].reorder_cache(kept)
            readings[image] = _Reading(ids[kept], arguments, logits[kept])
        return State([state.image[row] for row in chosen], readings, state.steps)

    @torch.no_grad()
    def check(self) -> None:
        """Refuses a base that training would see otherwise than the search does, as one that looks ahead."""
        features = self.encoder.features([Image.radial_gradient("L").convert("RGB")]).to(self.base.device)
        ids = torch.tensor(self.codec.encode(["A", "grey", "disc."]), device=self.base.device)
        memory, rows = self.encode(features), ids.new_zeros(2)
        state, whole = self.start(memory, rows), self._next_piece(self(features, ids[None, None]))
        for word, expected in zip([END, *ids.tolist()], whole, strict=False):
            found, state = self.step(memory, state, rows + word)
            if not (found[1].exp() - expected.exp()).abs().sum() < 2 * _TOLERANCE:
                name = self.base.settings.name
                raise InputError(f"{name}: does not write its answer piece by piece; give another --base.")

    def _inputs(self, features: Tensor) -> Arguments:
        picture, instruction = self.encoder.read(features)
        inputs = dict(self.base.inputs([picture], instruction))
        inputs.pop("labels", None)
        if self._ids not in inputs:
            inputs[self._ids] = torch.tensor([self.base.decoder_start], device=self.base.device)
        return inputs

    def _with(self, inputs: Arguments, caption: Tensor) -> Arguments:
        """What stands for each token goes on as for the prompt's last."""
        longer = inputs | {self._ids: torch.cat([inputs[self._ids], caption[None]], dim=1)}
        for name in _for_each_token(inputs) if self._ids == "input_ids" else ():
            last = inputs[name][:, -1:]
            if name == "token_type_ids" and self.base.model.config.model_type == "paligemma":
                last = torch.ones_like(last)  # its prompt has 0, and sees all that has 0
            longer[name] = torch.cat([inputs[name], last.repeat_interleave(len(caption), dim=1)], dim=1)
        return longer

    def _prompt(self, inputs: Arguments) -> _Reading:
        model, ids = self.base.model, inputs.pop(self._ids)
        if self._ids != "input_ids":
            with self._mixed():  # its own forward joins the picture to the prompt
                output = model(**inputs, decoder_input_ids=ids, use_cache=True)
            arguments = {"cache": output.cache, "encoder_outputs": output.encoder_last_hidden_state}
            return _Reading(ids, arguments, output.logits[:, -1])
        inputs["position_ids"] = model._prepare_position_ids_for_generation(ids, inputs)
        if "position_ids" not in inspect.signature(model.forward).parameters:
            del inputs["position_ids"]
        reading = self._read(ids, inputs, is_first=True)
        kept = {"cache", "position_ids", *_for_each_token(inputs)}
        return reading._replace(
            arguments={name: own for name, own in reading.arguments.items() if name in kept}
        )

    def _read(self, ids: Tensor, arguments: Arguments, is_first: bool) -> _Reading:
        model, more = self.base.model, {"logits_to_keep": 1} if self._can_skip_logits else {}
        how = {
            "next_sequence_length": None if is_first else 1,
            "is_first_iteration": is_first,
            "use_cache": True,
        }
        rows = {name: _for_rows(name, own, len(ids)) for name, own in arguments.items()}
        with self._mixed():
            output = model(**model.prepare_inputs_for_generation(ids, **how, **more, **rows))
        later = model._update_model_kwargs_for_generation(
            output, dict(arguments), model.config.is_encoder_decoder
        )
        return _Reading(ids, later, output.logits[:, -1])


def _for_each_token(inputs: Arguments) -> list[str]:
    return [
        name for name in inputs if name.endswith(("token_type_ids", "attention_mask")) and "pixel" not in name
    ]


def _for_rows(name: str, value: Any, rows: int) -> Any:
    if name == "encoder_outputs":
        from transformers.modeling_outputs import BaseModelOutput

        return BaseModelOutput(value.expand(rows, -1, -1))
    if rows == 1 or not isinstance(value, Tensor):
        return value
    return value.repeat_interleave(rows, dim=-2 if name == "position_ids" else 0)
