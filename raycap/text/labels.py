"""Labels as words: their names, their mentions in captions, and labels taken from captions."""

import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, lru_cache

import Stemmer

from raycap.text.tokenizer import detokenize, tokenize

Texts = Mapping[str, Sequence[str]]
"""Several for each photo or label: captions, labels or phrases."""
Phrases = tuple[str, ...]
Forms = Mapping[str, Phrases]
"""For each label, the phrases that name it."""
_FUNCTION_WORDS = """
    a an the this that these those some any each every another both all no not and or but as if than so
    while when where which who what whose there here it its he she his her him they them their we our you
    your i my itself himself herself is are was were be been being am has have had do does did can will of
    in on at to by for from with without into onto over under near next through down up out off about above
    below across along against among around behind beside between beneath inside outside past toward towards
    during after before like very just also too together away one two three four five six seven eight nine
    ten
"""
FUNCTION_WORDS = frozenset(_FUNCTION_WORDS.split())


@lru_cache(maxsize=1 << 16)
def label_key(name: str) -> str:
    """What tells labels apart. `Maine_Coon` is `maine coon`, but `Crane (bird)` is no `Crane (machine)`."""
    return label_text(name).lower()


def label_text(name: str) -> str:
    """As the user wrote it, with a space for each underscore."""
    return " ".join(unicodedata.normalize("NFC", name).replace("_", " ").split())


def label_phrase(name: str) -> str:
    """How a caption would write a class name: "Orange (fruit)" is "orange". It may be empty."""
    return detokenize(tokenize(re.sub(r"\(.*?\)", " ", name).replace("&", " and ").replace("_", " ")))


@cache
def stem(word: str) -> str:
    return str(Stemmer.Stemmer("english").stemWord(word))


class Mentions:
    """Finds the objects that text names, given the phrases that count for each."""

    def __init__(self, forms: Mapping[str, Iterable[str]]) -> None:
        self._starting_with: dict[str, list[tuple[list[str], str]]] = defaultdict(list)
        for name, phrases in forms.items():
            for words in filter(None, map(tokenize, phrases)):
                self._starting_with[words[0]].append((words, name))

    def __call__(self, *texts: str) -> set[str]:
        captions = map(tokenize, texts if self._starting_with else ())
        return {name for tokens in captions for _, name in self.places(tokens)}

    def places(self, tokens: Sequence[str]) -> set[tuple[int, str]]:
        """Each place in a tokenized text at which an object's name starts, with that object."""
        return {
            (place, name)
            for place, token in enumerate(tokens)
            for words, name in self._starting_with.get(token, ())
            if list(tokens[place : place + len(words)]) == words
        }


def seldom_named(forms: Forms, captions: Iterable[Sequence[str]], below: int) -> tuple[str, ...]:
    """The labels that the captions of fewer than `below` photos mention. Every job calls those new."""
    mentions = Mentions(forms)
    seen = Counter(label for group in captions for label in mentions(*group))
    return tuple(label for label in forms if seen[label] < below)
