"""All that decoding knows about a captioner."""

from typing import Any, Protocol

from torch import Tensor


class Decoder(Protocol):
    """Memory belongs to images and state to hypotheses ("rows"). Decoding looks inside neither."""

    def encode(self, features: Tensor) -> Any:
        """The memory of (images, regions, channels) features."""

    def start(self, memory: Any, images: Tensor) -> Any:
        """The state before the first word, with a row for each index in `images`."""

    def step(self, memory: Any, state: Any, words: Tensor) -> tuple[Tensor, Any]:
        """Read a word in each row. Return (rows, vocab) log-probabilities of the next, and the new state."""

    def reorder(self, state: Any, rows: Tensor) -> Any:
        """The state of the given rows, which may repeat."""
