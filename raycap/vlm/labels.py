"""Which labels a base learns, and which names its tagger gets."""

import re
from collections import defaultdict

from raycap.data.readers.folders import folder_above
from raycap.data.record import Records
from raycap.data.table import PhotoTable
from raycap.locations import location
from raycap.methods.labels import LabelSet, label_forms, labels_to_teach, with_label_keys, written_labels
from raycap.tagging.names import Name
from raycap.text.english import FUNCTION_WORDS, both_numbers, plurals, singular
from raycap.text.labels import Forms, Phrases, label_key, label_text
from raycap.text.phrases import finder, folded
from raycap.text.wording import read_names
from raycap.vlm.settings import VlmSettings

_NEXT_WORD = re.compile(r" ([a-z]+)\b")


def choose_labels(
    settings: VlmSettings, table: PhotoTable, earlier_names: dict[str, Name]
) -> tuple[LabelSet, dict[str, Name]]:
    """The labels to teach, and all the tagger's names: those of the start, and these labels."""
    training, captioned = table.of_split("train"), table.captioned("train")
    listed = (
        {label_key(name): name for name in read_names(location(settings.names))} if settings.names else {}
    )
    written = {**written_labels(table.photos), **listed}
    earlier_runs = [settings.teacher_run, settings.start]
    forms = label_forms(settings, written.values(), captioned, lower_case=False, earlier_runs=earlier_runs)

    taught = labels_to_teach(settings, training, forms)
    if settings.teacher_run:  # the teacher's captions have the names, so there is no tagger
        return LabelSet.of_taught(forms, taught, captioned, settings.labels.rare_below), {}

    # A tagger takes every proper name too, since a captioner mixes up even those that it has read often.
    in_training = written_labels(training).keys() & forms.keys()
    taught |= {key for key in in_training if key in earlier_names or not forms[key][0].islower()}
    taught |= listed.keys() & forms.keys()
    taught |= written_labels(photo for photo in training if photo.relabelled).keys() & forms.keys()
    labels = LabelSet.of_taught(forms, taught, captioned, settings.labels.rare_below)

    names = dict(earlier_names)
    kinds = _kinds_by_folder(training) | _kinds_in_captions(captioned, labels.forms)
    for key, phrases in labels.forms.items():
        if key not in names or names[key].phrases != phrases:
            names[key] = Name(
                label=label_text(written[key]),
                phrases=phrases,
                kind=_kind_in_wording(phrases[0], key) or kinds.get(key, ()),
                is_ordinary=key not in labels.rare and phrases[0].islower(),
            )
    return labels, names


def _kind_in_wording(wording: str, label: str) -> Phrases:
    """The "pears" of "Conference pears", as a user words the label `Conference`."""
    match = re.fullmatch(rf"{re.escape(folded(label))} (?:.* )?([a-z]+)", folded(wording))
    return both_numbers(match[1]) if match else ()


def _kinds_in_captions(captioned: Records, forms: Forms) -> dict[str, Phrases]:
    """The noun that always follows a name, as in "Anjou pears", with its plural first.

    To be told from a verb, it must follow two names, and stand in the plural at least once.
    """
    label_of_phrase = {folded(phrase): label for label, phrases in forms.items() for phrase in phrases}
    next_words = defaultdict(set)
    for text in (folded(caption) for photo in captioned for caption in photo.captions):
        for mention in finder(frozenset(label_of_phrase)).finditer(text):
            next_word = _NEXT_WORD.match(text, mention.end())
            next_words[label_of_phrase[mention[0]]].add(next_word[1] if next_word else "")

    labels_by_noun = defaultdict(list)
    for label, words in next_words.items():
        if "" not in words and words.isdisjoint(FUNCTION_WORDS):
            noun, *others = set(map(singular, words))
            if not others and words != {noun}:
                labels_by_noun[noun].append(label)
    return {
        label: (*plurals(noun), noun)
        for noun, labels in labels_by_noun.items()
        if len(labels) > 1
        for label in labels
    }


def _kinds_by_folder(photos: Records) -> dict[str, Phrases]:
    """The `Pears` of `Pears/Conference`, if all the label's photos lie there."""
    folders_above = defaultdict(set)
    for photo in map(with_label_keys, photos):
        for label in () if photo.relabelled else photo.labels:  # its folder is of its old label
            folders_above[label].add(label_key(folder_above(photo.id, label)))

    kinds = {}
    for label, (folder, *others) in folders_above.items():
        if not others and re.fullmatch("[a-z]+", folder):
            kinds[label] = both_numbers(folder)
    return kinds
