"""Phrases and sentences in a text as it is written, with its punctuation, in any script."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache

from raycap.text.tokenizer import ALNUM, UNSPACED, tokenize

_WORD_CHARACTER = rf"(?:{ALNUM}|[+#&])"  # so that "C++" and "AT&T" are words
_LETTER_BEFORE = rf"(?<={_WORD_CHARACTER})(?<!{UNSPACED})"
_LETTER_AFTER = rf"(?={_WORD_CHARACTER})(?!{UNSPACED})"
# Any position that is not inside a word. Both sides of the hyphen in "pug-like" are inside one.
_WORD_BOUNDARY = rf"(?!{_LETTER_BEFORE}-?{_LETTER_AFTER}|(?<={_WORD_CHARACTER}-){_LETTER_AFTER})"
WORD = re.compile(rf"{UNSPACED}|(?:(?!{UNSPACED}){ALNUM})+")
"""In a script without spaces, each character counts as one."""
_MATCHES_NOTHING = "(?!)"
_TWO_UNSPACED_CHARACTERS = re.compile(UNSPACED * 2)
# A sentence mark that more text follows. In scripts with spaces, group 1 is the word that carries it.
_SENTENCE_BREAK = re.compile(r"""(\S*[.!?।؟…])["'”’»)]* (?=\S)|[。！？][」』]?+(?=.)""")


def folded(text: str) -> str:
    """Lower-case a text for matching. Each character keeps the index that it has in the NFC form."""
    # "İ".lower() is two characters long.
    return unicodedata.normalize("NFC", text).replace("İ", "I").replace("’", "'").lower()


def has_a_digit(text: str) -> bool:
    return any(map(str.isdigit, text))


def words_in(text: str) -> list[str]:
    """Return the runs of letters and digits, as they are written."""
    return WORD.findall(text)


@lru_cache(maxsize=1 << 10)
def finder(phrases: frozenset[str]) -> re.Pattern[str]:
    """Return a pattern that finds any of the phrases in a text that has been through `folded`.

    The longest phrase wins, and none matches inside a word: "pug" is not found in "pug-like".
    """
    longest_first = sorted(set(map(folded, phrases)), key=lambda phrase: (-len(phrase), phrase))
    alternatives = "|".join(map(re.escape, longest_first)) or _MATCHES_NOTHING
    return re.compile(f"{_WORD_BOUNDARY}(?:{alternatives}){_WORD_BOUNDARY}")


def holds(text: str, phrases: Iterable[str]) -> bool:
    """Return whether the text has any of the phrases as whole words, in any letter case."""
    return bool(finder(frozenset(phrases)).search(folded(text)))


def named_in(text: str, forms: Mapping[str, Sequence[str]]) -> list[str]:
    """Return the labels whose phrases the text has, once for each mention and in the order of the text."""
    hashable_forms = tuple((label, tuple(phrases)) for label, phrases in forms.items())
    labels_by_phrase = _labels_by_phrase(hashable_forms)
    mentions = finder(frozenset(labels_by_phrase)).findall(folded(text))
    return [label for phrase in mentions for label in labels_by_phrase[phrase]]


@lru_cache(maxsize=8)
def _labels_by_phrase(forms: tuple[tuple[str, tuple[str, ...]], ...]) -> dict[str, list[str]]:
    labels_by_phrase = defaultdict(list)
    for label, phrases in forms:
        for phrase in set(map(folded, phrases)):
            labels_by_phrase[phrase].append(label)
    return labels_by_phrase


def joined(*parts: str) -> str:
    """Join texts with a space between them, unless their script is written without spaces."""
    text = ""
    for part in parts:
        if _needs_space(text, part):
            text += " "
        text += part
    return text


def _needs_space(left: str, right: str) -> bool:
    if not left or not right or left.endswith(" "):
        return False
    return not _TWO_UNSPACED_CHARACTERS.match(left[-1] + right[0])


def capitalised(text: str) -> str:
    """Give a text a capital first letter, unless it has capitals already, as "iPhone" does."""
    if not text.islower():
        return text
    capital = text[0].upper()
    if len(capital) > 1:  # the capital of "ß" is "SS"
        return text
    return capital + text[1:]


def counted(count: int, noun: str) -> str:
    """Return a count with a noun whose plural ends in s: "1 photo", "1,200 photos"."""
    if count == 1:
        return f"1 {noun}"
    return f"{count:,} {noun}s"


def counted_subject(count: int, noun: str, singular: str, plural: str) -> str:
    """Return a count with the predicate that agrees with it: "1 row has a gap", "2 rows have a gap"."""
    return f"{counted(count, noun)} {singular if count == 1 else plural}"


def count_sentences(text: str) -> int:
    """Count the sentences, including an unfinished last one. An abbreviation or an initial ends none."""
    sentences = 1
    for sentence_break in _SENTENCE_BREAK.finditer(text):
        last_word = sentence_break[1] or ""
        if not _is_abbreviation(last_word):
            sentences += 1
    return sentences


def _is_abbreviation(word: str) -> bool:
    """Return whether the tokenizer keeps the word's final full stop, as in "Dr." or "J."."""
    # An initial keeps its full stop only if another word follows it.
    tokens = tokenize(f"{word} x")[:-1]
    return bool(tokens) and tokens[-1].endswith(".")
