"""Which labels a job teaches, and how they are worded. Every job's labels become one `LabelSet`."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from raycap.data.record import Record, Records, some_names
from raycap.errors import InputError
from raycap.locations import location
from raycap.methods.settings import LabelTeachingSettings, TrainSettings
from raycap.models.folder import read_config
from raycap.models.hub import english_words
from raycap.text.forms import WordForms
from raycap.text.labels import Forms, Mentions, label_key, seldom_named
from raycap.text.tokenizer import tokenize
from raycap.text.wording import read_wording, word_labels


@dataclass(frozen=True)
class LabelSet:
    forms: Forms
    """The labels that a completion may mention, by `label_key`, each with the phrases that name it."""
    taught: frozenset[str]
    """Those of them that the job is to teach."""
    rare: tuple[str, ...]
    """Those of the taught ones that the captions seldom name."""

    @classmethod
    def of(cls, forms: Forms, taught: Collection[str], captioned: Records, rare_below: int) -> "LabelSet":
        taught_forms = {label: forms[label] for label in sorted(taught)}
        rare = seldom_named(taught_forms, (photo.captions for photo in captioned), rare_below)
        return cls(forms, frozenset(taught), rare)

    @classmethod
    def of_taught(
        cls, forms: Forms, taught: Collection[str], captioned: Records, rare_below: int
    ) -> "LabelSet":
        """Where completions mention no label that is not taught."""
        return cls.of({label: forms[label] for label in sorted(taught)}, taught, captioned, rare_below)

    def within(self, words: Collection[str], speaker: str, fix: str) -> "LabelSet":
        """With only the phrases that these words can make. Refuses a label that has none left."""
        vocabulary = set(words)
        forms = {
            label: tuple(phrase for phrase in phrases if vocabulary.issuperset(tokenize(phrase)))
            for label, phrases in self.forms.items()
        }
        lacking = [label for label, phrases in forms.items() if not phrases]
        if lacking:
            raise InputError(f"{speaker} for {some_names(lacking)}; reword them with --wording, or {fix}.")
        return replace(self, forms=forms)


def label_forms(
    settings: LabelTeachingSettings,
    labels: Collection[str],
    captioned: Records,
    lower_case: bool,
    earlier_runs: Sequence[str | None] = (),
) -> Forms:
    """The phrases for each label, by the job's --wording and --synonyms, and by what earlier runs taught."""
    taught = {
        label: phrases for run in earlier_runs if run for label, phrases in read_config(run).names.items()
    }
    known_labels = {*map(label_key, labels), *taught}
    return word_labels(
        labels,
        english_words,
        lower_case=lower_case,
        captions=(caption for photo in captioned for caption in photo.captions),
        wording=read_wording(location(settings.wording), known_labels) if settings.wording else None,
        synonyms=read_synonyms(settings.synonyms),
        taught=taught,
    )


def read_synonyms(file: str | None) -> WordForms:
    return WordForms.read(location(file)) if file else WordForms()


def labels_to_teach(settings: TrainSettings, training: Records, forms: Forms) -> set[str]:
    """A label is taught if the captions seldom name it, and one of its photos has no caption that does."""
    captions = [photo.captions for photo in training if photo.captions]
    rare = set(seldom_named(forms, captions, settings.labels.rare_below))
    uncaptioned = [photo for photo in training if not photo.captions]
    of_uncaptioned = written_labels(uncaptioned).keys() & forms.keys()
    if settings.teacher_run:  # a teacher names every label of the photos that it captions
        return of_uncaptioned

    mentions = Mentions(forms)
    unmentioned = set[str]()
    for photo in training:
        if photo.labels:
            unmentioned |= set(map(label_key, photo.labels)) - mentions(*photo.captions)
    taught = rare & unmentioned
    if taught.isdisjoint(of_uncaptioned):  # for those photos, familiar labels beat none at all
        taught |= of_uncaptioned
    return taught


def round_robin(photos: Iterable[Record], labels: Collection[str], each: int | None = None) -> list[Record]:
    """The photos with one of the labels, at most about `each` of a label.

    The labels take turns, so that cutting the list short drops none.
    """
    photos_so_far = Counter[str]()
    with_turns = []
    for photo in photos:
        its_labels = [label for label in photo.labels if label in labels]
        if its_labels:
            with_turns.append((min(photos_so_far[label] for label in its_labels), photo))
            photos_so_far.update(its_labels)
    with_turns.sort(key=lambda pair: pair[0])
    return [photo for turn, photo in with_turns if each is None or turn < each]


def written_labels(photos: Iterable[Record]) -> Mapping[str, str]:
    """By `label_key`, as the user wrote them. A spelling with capitals wins."""
    spellings = sorted({label for photo in photos for label in photo.labels}, reverse=True)
    return {label_key(label): label for label in spellings}


def with_label_keys(photo: Record) -> Record:
    if not photo.labels:
        return photo
    return replace(photo, labels=tuple(sorted(set(map(label_key, photo.labels)))))
