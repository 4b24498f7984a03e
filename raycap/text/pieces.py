"""The codec of a pretrained model: its tokenizer's pieces."""

import codecs
import re
from collections.abc import Iterable, Sequence
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Any

from raycap.text.vocabulary import END

_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_SPACE_BEFORE_PUNCTUATION = re.compile(r" +(?=[.,;:!?](?: |$))")
_ANCHOR = "a"


class Pieces:
    """Ids are the tokenizer's own, except that its end token and its token number END change places.

    `before` is how the prompt ends, and `lead` is what the chat template puts between that and a caption.
    """

    def __init__(self, tokenizer: Any, end: int, before: str = ":", lead: str = " ") -> None:
        self.tokenizer, self.end, self.before, self.lead = tokenizer, end, before, lead
        self._after = lru_cache(1 << 14)(self._pieces_after)

    def __len__(self) -> int:
        return len(self.tokenizer)

    def __contains__(self, word: object) -> bool:
        return True

    def swapped(self, piece: int) -> int:
        """From the tokenizer's id to ours, and back."""
        return {END: self.end, self.end: END}.get(piece, piece)

    def split(self, text: str) -> list[str]:
        """With capitals and punctuation. Flickr8k writes "a dog runs ." and the model would learn to."""
        return _SPACE_BEFORE_PUNCTUATION.sub("", " ".join(text.split())).split()

    def encode(self, tokens: Sequence[str]) -> list[int]:
        return [*self._after(self.before, self.lead + " ".join(tokens)), END]

    def spelling(self, text: str, is_first: bool = False) -> tuple[int, ...]:
        if is_first and text:
            return self._after(self.before, self.lead + text)
        return self._after("\n", text)  # which no piece of the text will take in

    def draft(self, ids: Sequence[int]) -> tuple[str, bool] | None:
        content = b"".join(self.contents[piece] for piece in ids)
        try:
            text, used = codecs.utf_8_decode(content, "strict", False)
        except UnicodeDecodeError:
            return None
        return " ".join(f"{text}.".split())[:-1], used == len(content)  # it keeps a space at the end

    def decode(self, ids: Iterable[int]) -> list[str]:
        pieces = takewhile(lambda piece: piece != END, ids)
        return b"".join(self.contents[piece] for piece in pieces).decode(errors="ignore").split()

    def text(self, ids: Iterable[int]) -> str:
        return " ".join(self.decode(ids))

    @cached_property
    def special(self) -> frozenset[int]:
        """Ids that mark images and turns. No caption may hold one."""
        added = self.tokenizer.added_tokens_decoder
        return frozenset(self.swapped(piece) for piece, token in added.items() if token.special) - {END}

    @cached_property
    def contents(self) -> list[bytes]:
        """The UTF-8 bytes that each id adds to a text. A piece may be part of a letter."""
        from transformers.convert_slow_tokenizer import bytes_to_unicode

        byte_of = {letter: byte for byte, letter in bytes_to_unicode().items()}
        theirs = [self.swapped(piece) for piece in range(len(self))]
        anchor = self._encode(_ANCHOR)  # a decoder may drop the space at a text's start
        texts = self.tokenizer.backend_tokenizer.decode_batch([[*anchor, piece] for piece in theirs], True)
        contents = []
        for token, text in zip(self.tokenizer.convert_ids_to_tokens(theirs), texts, strict=True):
            if "\ufffd" not in text or "\ufffd" in token:
                contents.append(text.lstrip().removeprefix(_ANCHOR).encode())
            elif byte := _BYTE_TOKEN.fullmatch(token):
                contents.append(bytes.fromhex(byte[1]))
            else:
                contents.append(bytes(byte_of[letter] for letter in token))
        return contents

    def __reduce__(self) -> tuple[Any, ...]:
        """Actors get it without its caches."""
        return Pieces, (self.tokenizer, self.end, self.before, self.lead)

    def _pieces_after(self, start: str, text: str) -> tuple[int, ...]:
        return tuple(map(self.swapped, self._encode(start + text)[len(self._encode(start)) :]))

    def _encode(self, text: str) -> list[int]:
        """Text stays text: "<image>" in a caption is seven letters."""
        return list(self.tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True))
