"""Between text and ids: whole words, or the pieces of a pretrained model's tokenizer."""

from collections.abc import Iterable, Sequence
from typing import Protocol


class Codec(Protocol):
    """In every codec the id `END` closes a caption, starts one and pads one."""

    def __len__(self) -> int: ...

    def __contains__(self, word: object) -> bool:
        """Whether it can write the word."""

    def split(self, text: str) -> list[str]:
        """The words that `encode` takes."""

    def encode(self, tokens: Sequence[str], max_words: int) -> list[int]:
        """At most `max_words` ids, and then END. A caption that is cut short gets no END."""

    def decode(self, ids: Iterable[int]) -> list[str]:
        """The words before the first END."""

    def text(self, ids: Iterable[int]) -> str: ...
