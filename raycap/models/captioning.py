"""The one way from photos to captions: for the commands, Python, serving, validation and the actor pools."""

from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import islice
from typing import TYPE_CHECKING, Any, NamedTuple

from PIL import Image, ImageOps
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from raycap.data.images import UnreadableImageError, as_rgb, open_image
from raycap.decoding.automata import Automaton
from raycap.decoding.constraints import contains, gap
from raycap.decoding.settings import SearchSettings
from raycap.errors import InputError
from raycap.locations import Location, location
from raycap.metrics.captions import agreement
from raycap.models.hub import english_words
from raycap.photos.record import Record
from raycap.text.labels import Forms, Texts, label_key
from raycap.text.vocabulary import Vocabulary, can_say
from raycap.text.wording import label_forms, read_wording

if TYPE_CHECKING:
    from raycap.models.trained import TrainedModel
Photo = str | Location | bytes | Image.Image
"""A path or URI, a file's bytes, or a picture."""
Tags = Mapping[str, tuple[tuple[str, ...], ...]]
"""By a photo's name, the phrases for each of its tags."""
MAX_TAGS = 5
"""Each doubles the beams of the search."""
_BATCH = 8
_FEATURE_BATCH = 32
Shown = Photo | Record | Tensor
"""A photo, or the (regions, channels) features that the model's encoder made of it."""


class Wishes(NamedTuple):
    """What holds for all photos of a call."""

    search: SearchSettings | None = None
    """By default the model's own."""
    automaton: Automaton | None = None
    sampled: bool = False
    confidence: bool = False


class Captioned(NamedTuple):
    name: str
    text: str
    problem: str = ""
    """Why the photo has no caption."""
    confidence: float | None = None
    alternatives: Sequence[str] = ()
    """The samples behind the confidence."""
    features: Tensor | None = None


Answers = Generator[Captioned, None, None]


def caption_photos(
    model: "TrainedModel",
    photos: Iterable[tuple[str, Shown]],
    wishes: Wishes | None = None,
    tags: Tags | None = None,
) -> Iterator[Captioned]:
    """An answer for each named photo, in their order and as soon as it is there."""
    left = iter(photos)
    for first in left:
        batch = [first, *islice(left, (_FEATURE_BATCH if isinstance(first[1], Tensor) else _BATCH) - 1)]
        opened, answers = dict[str, Any](), {}
        for name, photo in batch:
            try:
                opened[name] = photo if isinstance(photo, Tensor) else open_photo(photo)
            except UnreadableImageError as error:
                answers[name] = Captioned(name, "", str(error))
        if seen := list(opened.values()):
            are_features = isinstance(seen[0], Tensor)
            features = pad_sequence(seen, batch_first=True) if are_features else model.features(seen)
            found = _captions(model, list(opened), features.to(model.device), wishes or Wishes(), tags or {})
            answers |= {answer.name: answer for answer in found}
        yield from (answers[name] for name, _ in batch)


def open_photo(photo: Photo | Record) -> Image.Image:
    if isinstance(photo, Image.Image):
        return as_rgb(ImageOps.exif_transpose(photo))
    if isinstance(photo, Record):
        return photo.open()
    return open_image(location(photo) if isinstance(photo, str) else photo)


def _captions(
    model: "TrainedModel", names: list[str], features: Tensor, wishes: Wishes, tags: Tags
) -> Iterator[Captioned]:
    search, automaton, sampled, with_confidence = wishes
    texts: dict[int, str | None] = {}
    bound = [row for row, name in enumerate(names) if automaton or tags.get(name)]
    if free := [row for row in range(len(names)) if row not in bound]:
        texts.update(zip(free, model.caption_features(features[free], search, sampled), strict=True))
    if bound:
        automata = [_with_tags(automaton or gap(), tags.get(names[row], ())) for row in bound]
        texts.update(zip(bound, model.complete_features(features[bound], automata, search), strict=True))
    alternatives = model.alternatives(features) if with_confidence else [[]] * len(names)
    for row, (name, others) in enumerate(zip(names, alternatives, strict=True)):
        if (text := texts[row]) is not None:
            confidence = round(agreement(text, others), 3) if others else None
            yield Captioned(name, text, "", confidence, others, features[row])
        elif tags.get(name):
            yield Captioned(name, "", "no caption of the model's length holds all its tags and constraints")
        else:
            raise InputError("The search settings rule out every accepted caption; drop a constraint.")


def refusal(photo: object, problem: str) -> InputError:
    """For a caller that cannot skip a photo."""
    fix = "fewer" if "tags" in problem else "a whole JPEG, PNG or WebP file"
    return InputError(f"{photo}: {problem}; give {fix}.")


@lru_cache(maxsize=1 << 10)
def _with_tags(automaton: Automaton, tags: tuple[tuple[str, ...], ...]) -> Automaton:
    for forms in tags:
        automaton &= contains(*forms)
    return automaton


def forms_for(model: "TrainedModel", labels: Collection[str], wording: str | None = None) -> Forms:
    """By `label_key`, the phrases that name each label: as a file says, or as the model was taught."""
    taught = model.config.names
    given = read_wording(location(wording), {*map(label_key, labels), *taught}) if wording else {}
    words = model.vocabulary.words if isinstance(model.vocabulary, Vocabulary) else ()
    return dict(sorted(label_forms(labels, english_words, words, given, taught=taught).items()))


def tag_forms(model: "TrainedModel", tags: Texts, wording: str | None = None) -> Tags:
    """Refuses, before any photo is captioned, what the model cannot say."""
    forms = forms_for(model, {tag for own in tags.values() for tag in own}, wording)
    sayable = partial(can_say, model.vocabulary)
    unknown = [label for label, own in forms.items() if not any(map(sayable, own))]
    if unknown:
        raise InputError(
            f"The model's vocabulary lacks the tags {', '.join(unknown[:12])}; reword them with --wording, "
            "or use a model on a pretrained base."
        )
    keys = {name: [key for key in map(label_key, own) if key in forms] for name, own in tags.items()}
    by_photo = {name: tuple(dict.fromkeys(forms[key] for key in own)) for name, own in keys.items()}
    for name, own in by_photo.items():
        if len(own) > MAX_TAGS:
            raise InputError(f"{name}: has {len(own)} tags, and a caption can hold {MAX_TAGS}; drop some.")
    return by_photo
