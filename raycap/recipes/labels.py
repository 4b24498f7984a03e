"""What PS3 may learn from: which captions are hidden, what each image's labels are, and which are new."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from raycap.data.holdout import held_out
from raycap.data.openimages import Classes, is_open_images
from raycap.data.selection import Texts
from raycap.engine.datasets import DataSet, texts_of
from raycap.errors import InputError
from raycap.files import read_lines
from raycap.locations import location
from raycap.models.dictionary import english_words
from raycap.recipes.settings import PS3Settings
from raycap.text.codec import Codec
from raycap.text.forms import WordForms
from raycap.text.labels import Mentions, by_stem, commonest_words, label_phrase, stem
from raycap.text.tokenizer import tokenize
from raycap.text.vocabulary import Vocabulary
from raycap.text.wording import label_forms, read_wording

_MOST_REPEATS = 8
_NAMES_SHOWN = 12


def seldom_named(
    forms: Mapping[str, Sequence[str]], captions: Iterable[Sequence[str]], below: int
) -> tuple[str, ...]:
    """The labels that the captions of fewer than `below` photos mention. Every job calls those new."""
    mentions = Mentions(forms)
    seen = Counter(label for group in captions for label in mentions(*group))
    return tuple(label for label in forms if seen[label] < below)


def balanced_repeats(counts: Mapping[str, int]) -> Callable[[Texts], int]:
    """How often to show a photo, so that each of the counted labels gets a like share."""
    commonest = max(counts.values(), default=0)

    def repeats(texts: Texts) -> int:
        rarest = min((counts[label] for label in texts.labels if label in counts), default=0)
        return min(round(commonest / rarest), _MOST_REPEATS) if rarest else 1

    return repeats


def listed(names: Sequence[str]) -> str:
    return ", ".join([*names[:_NAMES_SHOWN], *["..."] * (len(names) > _NAMES_SHOWN)])


@dataclass(frozen=True)
class LabelPlan:
    """It reads text alone, so a job that cannot work is refused before Ray starts."""

    settings: PS3Settings
    data: DataSet
    labelled: DataSet | None

    @cached_property
    def synonyms(self) -> WordForms:
        return WordForms.read(location(self.settings.synonyms)) if self.settings.synonyms else WordForms()

    @cached_property
    def hidden(self) -> dict[str, tuple[str, ...]]:
        """The held-out objects, with their forms."""
        return held_out(self.settings.hold_out, self.synonyms)

    def visible(self, texts: Texts) -> Texts | None:
        """An image's captions, unless any of them names a held-out object."""
        return texts._replace(labels=()) if texts.captions and not self._hidden_in(*texts.captions) else None

    def visible_captions(self) -> Iterator[Sequence[str]]:
        return (texts.captions for texts in texts_of(self.data, "train") if self.visible(texts))

    def own_labels(self, texts: Texts) -> Texts:
        """An image of `--data`, with the labels that it teaches."""
        if self._caption_labels is None:
            return self.object_labels(texts)
        stems = {stem(word) for caption in texts.captions for word in tokenize(caption)}
        labels = {self._caption_labels[root] for root in stems & self._caption_labels.keys()}
        return texts._replace(labels=sorted(labels | self._hidden_in(*texts.captions)))

    def object_labels(self, texts: Texts) -> Texts:
        """Class names as a caption would write them. "Tennis racket" becomes the held-out "racket"."""
        phrases = filter(None, map(label_phrase, texts.labels))
        return texts._replace(labels=sorted({min(self._hidden_in(text), default=text) for text in phrases}))

    def label_sets(self) -> Iterator[Sequence[str]]:
        """Of every training image."""
        yield from (self.own_labels(texts).labels for texts in texts_of(self.data, "train"))
        if self.labelled:
            yield from (self.object_labels(texts).labels for texts in texts_of(self.labelled, "train"))

    @cached_property
    def label_counts(self) -> Counter[str]:
        counts = Counter(label for labels in self.label_sets() for label in labels)
        if not counts:
            raise InputError(
                f"{self.settings.data}: no training image has a label; give --labelled a set with labels, "
                "or --hold-out some words."
            )
        return counts

    @cached_property
    def new(self) -> dict[str, tuple[str, ...]]:
        """The labels to teach, with their forms: the held-out and chosen ones, or those seldom named."""
        asked = self.hidden | {
            label: self.worded(label) for label in self._chosen() if label not in self.hidden
        }
        if lacking := [label for label in self.hidden if label not in self.label_counts]:
            raise InputError(
                f"--hold-out: no training image has the label {lacking[0]!r}; check its spelling, "
                "or give --labels.source captions."
            )
        if asked:
            return asked
        forms = {label: self.worded(label) for label in sorted(self.label_counts)}
        rare = {label: forms[label] for label in self.seldom_named(forms)}
        if not rare and self.settings.rule.require_new:
            raise InputError(
                "The captions mention every label often, so none is new; give --classes or --hold-out, "
                "or --rule.require-new false."
            )
        return rare

    def seldom_named(self, labels: Iterable[str]) -> tuple[str, ...]:
        """Those of the labels that the visible captions hardly mention."""
        forms = {label: self.hidden.get(label) or self.worded(label) for label in sorted(labels)}
        return seldom_named(forms, self.visible_captions(), self.settings.labels.rare_below)

    def worded(self, label: str) -> tuple[str, ...]:
        return self._wording.get(label) or tuple(self.synonyms.of(label))

    def label_words(self) -> list[str]:
        """What the vocabulary must grow by: each label, and the plural of each new one."""
        phrases = [*sorted(self.label_counts), *(WordForms().of(label)[1] for label in self.new)]
        phrases += [form for forms in self._wording.values() for form in forms]
        return [word for text in phrases for word in tokenize(text)]

    def forms(self, vocabulary: Codec) -> dict[str, tuple[str, ...]]:
        """For each label that this vocabulary can say, the phrases that mention it."""
        stems, forms = by_stem(vocabulary.words if isinstance(vocabulary, Vocabulary) else ()), {}
        for label in sorted(self.label_counts):
            kin = stems.get(stem(label), []) if self.settings.labels.stems and label not in self.new else []
            phrases = dict.fromkeys([*self.new.get(label, ()), *self.worded(label), *kin])
            forms[label] = tuple(text for text in phrases if all(w in vocabulary for w in tokenize(text)))
        return {label: phrases for label, phrases in forms.items() if phrases}

    @cached_property
    def _wording(self) -> dict[str, tuple[str, ...]]:
        """The paper's small captioner takes a label as it is, unless a file says otherwise."""
        file = self.settings.wording
        wording = read_wording(location(file), self.label_counts) if file else {}
        labels = self.label_counts if self.settings.base else wording
        return label_forms(labels, english_words, wording=wording, synonyms=self.synonyms)

    @cached_property
    def _hidden_in(self) -> Mentions:
        return Mentions(self.hidden)

    @cached_property
    def _caption_labels(self) -> dict[str, str] | None:
        """The label words by stem, or None where labels are objects."""
        settings, images = self.settings.labels, texts_of(self.data, "train")
        wanted = settings.source == "captions" or (
            settings.source == "auto"
            and (settings.words or (self.hidden and not self.labelled and not any(t.labels for t in images)))
        )
        if not wanted:
            return None
        if settings.words:
            words = [word for _, line in read_lines(location(settings.words)) for word in tokenize(line)]
        else:
            words = commonest_words(
                (texts.captions for texts in texts_of(self.data, "train")), settings.count
            )
        # The shortest word of a stem comes last, and wins.
        ordered = sorted(words, key=len, reverse=True)
        return {stem(word): word for word in ordered if not self._hidden_in(word)}

    def _chosen(self) -> list[str]:
        """`--classes`, and in Open Images the classes below them."""
        root, chosen = location(self.settings.labelled or self.settings.data), []
        classes = Classes.read(root) if self.settings.class_names and is_open_images(root) else None
        for name in self.settings.class_names:
            names = [classes.names.get(key, key) for key in classes.chosen([name])] if classes else [name]
            labels = self.object_labels(Texts("", (), names)).labels
            if not (present := [label for label in labels if label in self.label_counts]):
                raise InputError(f"--classes: no training image has the label {name!r}; leave it out.")
            chosen += present
        return chosen
