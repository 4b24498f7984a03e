"""From labels as people name folders and tags to the words that a caption would use."""

import difflib
import re
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import combinations, pairwise

from raycap.errors import InputError
from raycap.files import read_lines
from raycap.locations import Location
from raycap.text.forms import WordForms
from raycap.text.labels import FUNCTION_WORDS, label_phrase

WordRanks = Mapping[str, int]
"""Words of the language; the commonest has the lowest number."""
_COMMON_WORDS = 12_000
_SHORTEST_PART, _MOST_PARTS, _LEAST_MEAN_LENGTH = 3, 3, 4
_LONGEST_RUN = 40
_HUMP = re.compile(r"(?<=[a-z]{3})(?=[A-Z][a-z])")
_HEADERS = ("label", "labels", "tag", "class", "name", "folder")


def read_wording(path: Location, labels: Collection[str]) -> dict[str, list[str]]:
    """On each line a label, and then one or more phrases for it."""
    wording: dict[str, list[str]] = {}
    for number, line in read_lines(path):
        label, *phrases = [*filter(None, map(label_phrase, re.split(r"[,;\t=|]", line)))] or [""]
        is_header = not wording and label in _HEADERS and label not in labels
        if not label or is_header or line.lstrip().startswith("#"):
            continue
        if not phrases:
            raise InputError(
                f"{path}, line {number}: a label alone; write it as `tenniscourt, tennis court`."
            )
        if label not in labels:
            guess = difflib.get_close_matches(label, labels, n=1)
            fix = f"did you mean {guess[0]!r}?" if guess else "remove the line."
            raise InputError(f"{path}, line {number}: no photo has the label {label!r}; {fix}")
        wording.setdefault(label, []).extend(phrases)
    return wording


def label_forms(
    names: Iterable[str],
    dictionary: Callable[[], WordRanks],
    caption_words: Collection[str] = (),
    wording: Mapping[str, list[str]] | None = None,
    synonyms: WordForms | None = None,
) -> dict[str, tuple[str, ...]]:
    """For each label, under its `label_phrase`, the phrases that name it. The first is its wording.

    Whoever writes `Maine_Coon` means one word by `Ragdoll`. So words are taken apart only where no label
    has a separator.
    """
    phrases = {
        key: label_phrase(_HUMP.sub(" ", name)) for name in sorted(names) if (key := label_phrase(name))
    }
    runs_together = not any(" " in phrase or "-" in phrase for phrase in phrases.values())
    forms = {}
    for label, phrase in phrases.items():
        own = (wording or {}).get(label)
        if not own and runs_together and phrase not in caption_words:
            own = [_taken_apart(phrase, dictionary, caption_words)]
        every = [form for text in own or [phrase] for form in (synonyms or WordForms()).of(text)]
        doubled = {
            f"{form}es" for form in every if re.search(r"[^su]s$", form)
        }  # "tanks" is a plural already
        forms[label] = tuple(form for form in dict.fromkeys(every) if form not in doubled)
    return forms


def _taken_apart(word: str, dictionary: Callable[[], WordRanks], caption_words: Collection[str]) -> str:
    """Into the fewest common words: "tenniscourt" is "tennis court", and "chaparral" is no "cha par ral"."""
    if not (word.isalpha() and 2 * _LEAST_MEAN_LENGTH <= len(word) <= _LONGEST_RUN) or word in (
        ranks := dictionary()
    ):
        return word

    def is_common(part: str) -> bool:
        known = part in caption_words or ranks.get(part, _COMMON_WORDS) < _COMMON_WORDS
        return known and len(part) >= _SHORTEST_PART and part not in FUNCTION_WORDS

    for count in range(2, min(_MOST_PARTS, len(word) // _LEAST_MEAN_LENGTH) + 1):
        cuts = combinations(range(1, len(word)), count - 1)
        splits = ([word[start:end] for start, end in pairwise([0, *own, len(word)])] for own in cuts)
        if fitting := [parts for parts in splits if all(map(is_common, parts))]:
            return " ".join(min(fitting, key=lambda parts: sum(ranks.get(part, 0) for part in parts)))
    return word
