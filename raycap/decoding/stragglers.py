"""Keeps a long caption from holding up its batch.

A step costs nearly as much for one row as for a dozen. So where a few photos go on long after the others
have ended, their search is given up. The caller then captions such photos of many batches together.
"""

import math
from typing import Any, NamedTuple

from torch import Tensor

from raycap.decoding.protocol import Decoder, DecoderWrapper

_SHARE_OF_STRAGGLERS = 1 / 8
_PATIENCE = 24
"""The steps that a batch waits for them. Starting again is not worth it for the end of one sentence."""


class _State(NamedTuple):
    inner: Any
    photo_of_row: Tensor
    steps_waited: int


class WithoutStragglers(DecoderWrapper):
    """Ends a straggler's search by leaving it no token. Whatever a search returns for it means nothing."""

    def __init__(self, inner: Decoder) -> None:
        super().__init__(inner)
        self.given_up: set[int] = set()

    def start(self, photo_of_row: Tensor) -> _State:
        return _State(self.inner.start(photo_of_row), photo_of_row, steps_waited=0)

    def step(self, state: _State, tokens: Tensor) -> tuple[Tensor, _State]:
        log_probabilities, inner_state = self.inner.step(state.inner, tokens)
        photo_of_row = state.photo_of_row.tolist()
        live_photos = set(photo_of_row)
        are_few = len(live_photos) <= _SHARE_OF_STRAGGLERS * self.photos
        steps_waited = state.steps_waited + are_few
        if steps_waited > _PATIENCE:
            self.given_up |= live_photos

        rows = [row for row, photo in enumerate(photo_of_row) if photo in self.given_up]
        log_probabilities[rows] = -math.inf
        return log_probabilities, _State(inner_state, state.photo_of_row, steps_waited)

    def reorder(self, state: _State, rows: Tensor) -> _State:
        return _State(self.inner.reorder(state.inner, rows), state.photo_of_row[rows], state.steps_waited)
