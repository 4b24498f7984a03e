"""Labels as words: their names, their mentions in captions, and labels taken from captions."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from functools import cache

import Stemmer

from raycap.text.tokenizer import detokenize, tokenize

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


def label_phrase(name: str) -> str:
    """How a caption would write a class name: "Orange (fruit)" is "orange". It may be empty."""
    return detokenize(tokenize(re.sub(r"\(.*?\)", " ", name).replace("&", " and ").replace("_", " ")))


@cache
def stem(word: str) -> str:
    return str(Stemmer.Stemmer("english").stemWord(word))


def by_stem(words: Iterable[str]) -> dict[str, list[str]]:
    groups = defaultdict(list)
    for word in words:
        groups[stem(word)].append(word)
    return dict(groups)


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


def commonest_words(images: Iterable[Sequence[str]], count: int) -> list[str]:
    """The content words that most images' captions hold, each stem once and in its shortest common form."""
    stems: Counter[str] = Counter()
    spellings: Counter[str] = Counter()
    for captions in images:
        words = {word for text in captions for word in tokenize(text) if word.isalpha()} - FUNCTION_WORDS
        spellings.update(words)
        stems.update({stem(word) for word in words})
    groups = by_stem(spellings)
    commonest = sorted(stems, key=lambda root: (-stems[root], root))[:count]
    return [
        min(groups[root], key=lambda word: (10 * spellings[word] < stems[root], len(word), word))
        for root in commonest
    ]
