"""How a model words the labels and tags that it is given."""

from collections.abc import Collection, Iterable

from raycap.locations import location
from raycap.models.folder import ModelConfig
from raycap.models.hub import english_words
from raycap.text.labels import Forms, Phrases, label_key
from raycap.text.wording import read_wording, word_labels


def worded_labels(config: ModelConfig, labels: Collection[str], wording_file: str | None = None) -> Forms:
    """By `label_key`, the phrases that name each label: as the file says, or as the model was taught."""
    taught = config.names
    known_labels = {*map(label_key, labels), *taught}
    forms = word_labels(
        labels,
        english_words,
        lower_case=bool(config.words),
        captions=config.words,
        wording=read_wording(location(wording_file), known_labels) if wording_file else None,
        taught=taught,
    )
    return dict(sorted(forms.items()))


def worded_tags(tags: Iterable[str], forms: Forms) -> tuple[Phrases, ...]:
    """One photo's."""
    return tuple(dict.fromkeys(forms[key] for key in map(label_key, tags) if key in forms))
