"""What PS3 may learn from: which captions are hidden, what each image's labels are, and which are new."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from raycap.data.holdout import held_out
from raycap.data.openimages import Classes, is_open_images
from raycap.data.selection import Texts
from raycap.errors import InputError
from raycap.files import read_lines
from raycap.locations import location
from raycap.recipes.settings import PS3Settings
from raycap.recipes.source import Source, source_texts
from raycap.text.forms import WordForms
from raycap.text.labels import Mentions, by_stem, commonest_words, label_phrase, stem
from raycap.text.tokenizer import tokenize
from raycap.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class Curriculum:
    """It reads text alone, so a job that cannot work is refused before Ray starts."""

    settings: PS3Settings
    data: Source
    labelled: Source | None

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
        return (texts.captions for texts in source_texts(self.data, "train") if self.visible(texts))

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
        yield from (self.own_labels(texts).labels for texts in source_texts(self.data, "train"))
        if self.labelled:
            yield from (self.object_labels(texts).labels for texts in source_texts(self.labelled, "train"))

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
            label: tuple(self.synonyms.of(label)) for label in self._chosen() if label not in self.hidden
        }
        if lacking := [label for label in self.hidden if label not in self.label_counts]:
            raise InputError(
                f"--hold-out: no training image has the label {lacking[0]!r}; check its spelling, "
                "or give --labels.source captions."
            )
        if asked:
            return asked
        forms = {label: tuple(self.synonyms.of(label)) for label in sorted(self.label_counts)}
        rare = {label: forms[label] for label in self.seldom_named(forms)}
        if not rare and self.settings.rule.require_new:
            raise InputError(
                "The captions mention every label often, so none is new; give --classes or --hold-out, "
                "or --rule.require-new false."
            )
        return rare

    def seldom_named(self, labels: Iterable[str]) -> tuple[str, ...]:
        """Those of the labels that the visible captions hardly mention."""
        forms = {label: self.hidden.get(label) or self.synonyms.of(label) for label in sorted(labels)}
        mentions = Mentions(forms)
        seen = Counter(label for captions in self.visible_captions() for label in mentions(*captions))
        return tuple(label for label in forms if seen[label] < self.settings.labels.rare_below)

    def label_words(self) -> list[str]:
        """What the vocabulary must grow by: each label, and the plural of each new one."""
        phrases = [*sorted(self.label_counts), *(WordForms().of(label)[1] for label in self.new)]
        return [word for text in phrases for word in tokenize(text)]

    def forms(self, vocabulary: Vocabulary) -> dict[str, tuple[str, ...]]:
        """For each label that this vocabulary can say, the phrases that mention it."""
        stems, forms = by_stem(vocabulary.words), {}
        for label in sorted(self.label_counts):
            kin = stems.get(stem(label), []) if self.settings.labels.stems and label not in self.new else []
            phrases = dict.fromkeys([*self.new.get(label, ()), *self.synonyms.of(label), *kin])
            forms[label] = tuple(text for text in phrases if all(w in vocabulary for w in tokenize(text)))
        return {label: phrases for label, phrases in forms.items() if phrases}

    @cached_property
    def _hidden_in(self) -> Mentions:
        return Mentions(self.hidden)

    @cached_property
    def _caption_labels(self) -> dict[str, str] | None:
        """The label words by stem, or None where labels are objects."""
        settings, images = self.settings.labels, source_texts(self.data, "train")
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
                (texts.captions for texts in source_texts(self.data, "train")), settings.count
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
