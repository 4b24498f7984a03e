"""From labels as people name folders and tags to the words that a caption would use."""

import csv
import difflib
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import combinations, pairwise

from raycap.errors import InputError
from raycap.files import read_lines
from raycap.locations import Location
from raycap.text.forms import WordForms
from raycap.text.labels import FUNCTION_WORDS, label_key, label_phrase, label_text
from raycap.text.phrases import finder, folded
from raycap.text.tokenizer import tokenize

WordRanks = Mapping[str, int]
"""Words of the language; the commonest has the lowest number."""
_COMMON_WORDS = 12_000
_SHORTEST_PART, _MOST_PARTS, _LEAST_MEAN_LENGTH = 3, 3, 4
_LONGEST_RUN = 40
_HUMP = re.compile(r"(?<=[a-z]{3})(?=[A-Z][a-z])")
_HEADERS = ("label", "labels", "tag", "class", "name", "names", "folder", "species", "breed", "variety")
_BULLET = re.compile(r"(?:[-*•]|\d+[.)]) +")
_CELL = re.compile(r'\s*"([^"]+)"|((?:\([^()]*\)|[^,;\t=|])+)')
_LONGEST_NAME = 120
MOST_NAMES = 5000


def read_names(path: Location) -> list[str]:
    """A name on each line, as it is to be written."""
    lines = [(number, line.strip()) for number, line in read_lines(path) if not line.lstrip().startswith("#")]
    is_a_list = all(_BULLET.match(line) for _, line in lines)
    names: dict[str, str] = {}
    for number, line in lines:
        line = _BULLET.sub("", line, count=1) if is_a_list else line
        is_table = path.suffix.lower() == ".csv" or line.startswith('"')
        cells = next(csv.reader([line])) if is_table else line.rstrip(",;").split("\t")
        name, *more = [" ".join(cell.split()) for cell in cells if cell.strip()] or [""]
        if more or ";" in name or (len(lines) == 1 and "," in name and "(" not in name and not is_table):
            raise InputError(f"{path}, line {number}: holds several cells; put one name alone on each line.")
        if len(name) > _LONGEST_NAME:
            raise InputError(f"{path}, line {number}: is over {_LONGEST_NAME} letters long; give a name.")
        if any(map(str.isalnum, name)) and (number != lines[0][0] or label_key(name) not in _HEADERS):
            names.setdefault(label_key(name), name)
    if not 0 < len(names) <= MOST_NAMES:
        raise InputError(f"{path}: has {len(names):,} names; give 1 to {MOST_NAMES:,}, one on each line.")
    return list(names.values())


def read_wording(path: Location, labels: Collection[str]) -> dict[str, list[str]]:
    """On each line a label, and then one or more phrases for it."""
    wording: dict[str, list[str]] = {}
    for number, line in read_lines(path):
        cells = ((quoted or bare).strip(' "') for quoted, bare in _CELL.findall(line))
        name, *phrases = [cell for cell in cells if tokenize(cell)] or [""]
        label = label_key(name)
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
        own = list(filter(None, map(label_phrase, (wording or {}).get(label, ()))))
        if label in known and not own:
            forms[label] = known[label]
            continue
        if not own and runs_together and phrase not in caption_words:
            own = [_taken_apart(phrase, dictionary, caption_words)]
        forms[label] = _distinct(map((synonyms or WordForms()).of, own or [phrase]))
    return forms


def written_forms(
    names: Iterable[str],
    dictionary: Callable[[], WordRanks],
    captions: Iterable[str] = (),
    wording: Mapping[str, list[str]] | None = None,
    synonyms: WordForms | None = None,
    taught: Mapping[str, tuple[str, ...]] | None = None,
) -> dict[str, tuple[str, ...]]:
    """The same for a pretrained base, which can write anything. So a name stays as the user wrote it.

    Only the folder `Dog` is "dog" where the captions have it so, and `tenniscourt` is taken apart.
    """
    written = {label_key(name): label_text(name) for name in sorted(names)}
    written = {label: name for label, name in written.items() if tokenize(name)}
    runs_together, text = not re.search("[ -]", "".join(written.values())), label_text(" / ".join(captions))
    words = set(tokenize(text)) if written else set()
    spelt = {text[found.start() : found.end()] for found in finder(frozenset(written)).finditer(folded(text))}
    forms = {}
    for label, name in written.items():
        own = (wording or {}).get(label)
        if not own and label in (taught or {}):
            forms[label] = (taught or {})[label]
            continue
        name = name.lower() if name.lower() in spelt and name == name.capitalize() else name
        if runs_together and name.islower() and name not in words:
            name = _taken_apart(name, dictionary, words)
        forms[label] = _distinct(map((synonyms or WordForms()).as_written, own or [name]))
    return forms


def _distinct(groups: Iterable[list[str]]) -> tuple[str, ...]:
    every = [form for group in groups for form in group]
    doubled = {f"{form}es" for form in every if re.search(r"[^su]s$", form)}  # "tanks" is a plural already
    return tuple(form for form in dict.fromkeys(every) if form not in doubled)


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
