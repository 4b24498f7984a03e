"""From labels as people name folders and tags to the words that a caption would use."""

import difflib
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import combinations, pairwise

from raycap.errors import InputError
from raycap.files import read_lines
from raycap.locations import Location
from raycap.text.forms import WordForms
from raycap.text.labels import FUNCTION_WORDS, label_key, label_phrase
from raycap.text.tokenizer import tokenize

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
        name, *cells = [cell.strip(' "') for cell in re.split(r"[,;\t=|]", line) if tokenize(cell)] or [""]
        label, phrases = label_key(name), list(filter(None, map(label_phrase, cells)))
        if label not in labels:  # as a caption would write it, where that is one label alone
            phrase = label_phrase(name)
            fitting = [own for own in labels if phrase in (own, label_phrase(own)) and "(" not in name]
            label = fitting[0] if len(fitting) == 1 else phrase if phrase in labels else label
        is_header = not wording and label in _HEADERS and label not in labels
        if not label or is_header or line.lstrip().startswith("#"):
            continue
        if not phrases:
            raise InputError(f"{path}, line {number}: a label alone; write `tenniscourt, tennis court`.")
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
    taught: Mapping[str, tuple[str, ...]] | None = None,
) -> dict[str, tuple[str, ...]]:
    """For each label, under its `label_key`, the phrases that name it. The first is its wording.

    Whoever writes `Maine_Coon` means one word by `Ragdoll`. So words are taken apart only where no label
    has a separator. A label that a model was `taught` keeps its phrases, unless `wording` has others.
    """
    written = {label_key(name): _HUMP.sub(" ", name) for name in sorted(names)}
    phrases = {label: phrase for label, name in written.items() if (phrase := label_phrase(name))}
    runs_together = not any(" " in phrase or "-" in phrase for phrase in phrases.values())
    alike, known = Counter(phrases.values()), dict(taught or {})
    for label, phrase in phrases.items():  # format 3 may know a label by its phrase alone
        if label not in known and label_phrase(label) in known and alike[phrase] == 1:
            known[label] = known.pop(label_phrase(label))
    alike.update(own[0] for label, own in known.items() if label not in written)
    for label, name in written.items():  # what stands in brackets is said where nothing else tells two apart
        if alike[phrases.get(label, "")] != 1 and (whole := label_phrase(re.sub(r"[()]", " ", name))):
            phrases[label] = whole
    forms = {}
    for label, phrase in phrases.items():
        own = (wording or {}).get(label)
        if label in known and not own:
            forms[label] = known[label]
            continue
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
    could_be_several = word.isalpha() and 2 * _LEAST_MEAN_LENGTH <= len(word) <= _LONGEST_RUN
    if not could_be_several or word in (ranks := dictionary()):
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
