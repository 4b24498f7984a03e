"""Phrases and sentences in a text as it is written, with its signs, in any script."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, reduce

from raycap.text.tokenizer import ALNUM, UNSPACED, tokenize

_SIGN = rf"(?:{ALNUM}|[+#&])"
_LETTER_BEFORE, _LETTER_AFTER = rf"(?<={_SIGN})(?<!{UNSPACED})", rf"(?={_SIGN})(?!{UNSPACED})"
_EDGE = rf"(?!{_LETTER_BEFORE}-?{_LETTER_AFTER}|(?<={_SIGN}-){_LETTER_AFTER})"
_NO_SPACE = re.compile(UNSPACED * 2)
_BREAK = re.compile(r"""(\S*[.!?।؟…])["'”’»)]* (?=\S)|[。！？][」』]?+(?=.)""")


def folded(text: str) -> str:
    """For matching in any letter case. Each character keeps its place in the NFC form."""
    return unicodedata.normalize("NFC", text).replace("İ", "I").replace("’", "'").lower()


@lru_cache(maxsize=1 << 10)
def finder(phrases: frozenset[str]) -> re.Pattern[str]:
    """For folded text. The longest phrase wins, and none counts inside a word: "pug-like" is no pug."""
    longest_first = sorted(set(map(folded, phrases)), key=lambda phrase: (-len(phrase), phrase))
    return re.compile(f"{_EDGE}(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'}){_EDGE}")


def holds(text: str, phrases: Iterable[str]) -> bool:
    return bool(finder(frozenset(phrases)).search(folded(text)))


def named_in(text: str, forms: Mapping[str, Sequence[str]]) -> list[str]:
    """The label at each place where the text has one of its phrases."""
    owners = _owners(tuple((label, tuple(own)) for label, own in forms.items()))
    return [label for found in finder(frozenset(owners)).findall(folded(text)) for label in owners[found]]


@lru_cache(maxsize=8)
def _owners(forms: tuple[tuple[str, tuple[str, ...]], ...]) -> dict[str, list[str]]:
    owners = defaultdict(list)
    for label, own in forms:
        for phrase in set(map(folded, own)):
            owners[phrase].append(label)
    return owners


def joined(*parts: str) -> str:
    """With a space between them, where their script has spaces."""

    def join(left: str, right: str) -> str:
        is_tight = not left or not right or left.endswith(" ") or _NO_SPACE.match(left[-1] + right[0])
        return left + right if is_tight else f"{left} {right}"

    return reduce(join, parts, "")


def capitalised(text: str) -> str:
    """As a sentence starts. "iPhone" has its own capitals."""
    return text[0].upper() + text[1:] if text.islower() and len(text[0].upper()) == 1 else text


def count_sentences(text: str) -> int:
    """The last may be unfinished. An abbreviation or an initial ends none."""
    ends = (tokenize(f"{found[1] or ''} x")[-2:-1] for found in _BREAK.finditer(text))
    return 1 + sum(not "".join(last).endswith(".") for last in ends)
