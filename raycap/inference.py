"""Photos in, captions out: what the Python API, `raycap caption` and a served model share."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import torch
from PIL import Image, ImageOps
from torch import Tensor

from raycap.data.images import UnreadableImageError, as_rgb, open_image
from raycap.decoding.automata import Automaton
from raycap.decoding.constraints import contains, gap
from raycap.decoding.rules import CaptionRules
from raycap.decoding.settings import MAX_BEAM_SIZE, SearchSettings
from raycap.errors import InputError
from raycap.locations import Location, location
from raycap.models.base import checked_base
from raycap.models.dictionary import english_words
from raycap.models.settings import DEFAULT_PROMPT, Base
from raycap.models.trained import DESCRIPTION, TrainedModel, model_folder
from raycap.text.forms import WordForms
from raycap.text.labels import label_phrase
from raycap.text.tokenizer import tokenize
from raycap.text.vocabulary import Vocabulary
from raycap.text.wording import label_forms, read_wording

Photo = str | Location | bytes | Image.Image
"""A path or URI, a file's bytes, or a picture."""
Tags = Mapping[str, tuple[tuple[str, ...], ...]]
"""By a photo's name, the phrases for each of its tags."""
MAX_TAGS = 5
"""Each doubles the beams of the search."""
_BATCH = 8
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")


class Captioned(NamedTuple):
    name: str
    text: str
    problem: str = ""
    """Why the photo has no caption."""
    confidence: float | None = None


@dataclass(frozen=True)
class Model:
    """What `raycap.load` gives."""

    trained: TrainedModel
    """The networks, and the vocabulary."""

    def caption(
        self,
        photos: Photo | Sequence[Photo],
        *,
        must: str | Sequence[str] = (),
        never: str | Sequence[str] = (),
        pattern: str | None = None,
        beam_size: int | None = None,
    ) -> list[str]:
        """A caption for each photo. A phrase in `must` or `never` stands for its plural too."""
        model, search, automaton = self.trained, self.trained.blueprint.search, None
        if beam_size is not None:
            if not 1 <= beam_size <= MAX_BEAM_SIZE:
                raise InputError(f"beam_size is {beam_size}; give one from 1 to {MAX_BEAM_SIZE}.")
            search = SearchSettings.model_validate(search.model_dump() | {"beam_size": beam_size})
        if must or never or pattern:
            wanted, unwanted = ([own] if isinstance(own, str) else own for own in (must, never))
            automaton = CaptionRules.of(wanted, unwanted, pattern, WordForms()).within(
                model.vocabulary, search.max_words
            )
        pictures, captions = map(_opened, [photos] if isinstance(photos, Photo) else photos, count()), []
        while batch := list(islice(pictures, _BATCH)):
            captions += [
                one.text
                for one in answers(model, [""] * len(batch), model.features(batch), search, automaton)
            ]
        return captions

    def confidence(self, photos: Photo | Sequence[Photo], captions: str | Sequence[str]) -> list[float]:
        """From 0 to 1 for each photo's caption, which may be anybody's."""
        photos = [photos] if isinstance(photos, Photo) else photos
        texts = [captions] if isinstance(captions, str) else captions
        if len(photos) != len(texts):
            raise InputError(f"Got {len(photos)} photos and {len(texts)} captions; give one for each photo.")
        pictures, values = map(_opened, photos, count()), list[float]()
        while batch := list(islice(pictures, _BATCH)):
            own = texts[len(values) : len(values) + len(batch)]
            values += self.trained.confidence(self.trained.features(batch), own)
        return values

    def draw(self, text: str, seed: int = 0) -> Image.Image:
        """A picture of the sentence, by a model from the turbo job."""
        if not any(word in self.trained.vocabulary for word in tokenize(text)):
            raise InputError(f"The model knows no word of {text!r}; use words from its training captions.")
        return Image.fromarray(self.trained.draw([text], [f"{seed}-0"])[0].cpu().numpy())


def load_model(source: str | Location, device: str, prompt: str | None = None) -> TrainedModel:
    """From a run or its model folder; or a pretrained model as it is, from the hub or a folder."""
    folder = location(source)
    is_ours = (model_folder(folder) / DESCRIPTION).is_file()
    is_on_hub = isinstance(source, str) and _HUB_NAME.fullmatch(source) and not Path(source).parent.exists()
    if not is_ours and (is_on_hub or (isinstance(folder, Path) and (folder / "config.json").is_file())):
        base = Base(name=str(source if is_on_hub else folder), prompt=prompt or DEFAULT_PROMPT)
        return TrainedModel.of_base(checked_base(base), device)
    if is_ours and prompt:
        raise InputError(f"{source}: has learnt with its own prompt; leave out --prompt.")
    return TrainedModel.load(folder, device)


def forms_for(
    model: TrainedModel, labels: Collection[str], wording: str | None = None
) -> dict[str, tuple[str, ...]]:
    """By `label_phrase`, the phrases that name each label: as a file says, or as the model was taught."""
    taught, keys = model.blueprint.names, {label_phrase(label) for label in labels}
    given = read_wording(location(wording), keys | taught.keys()) if wording else {}
    words = model.vocabulary.words if isinstance(model.vocabulary, Vocabulary) else ()
    others = [label for label in labels if label_phrase(label) in given or label_phrase(label) not in taught]
    forms = {key: taught[key] for key in keys & taught.keys()} | label_forms(
        others, english_words, words, given
    )
    return dict(sorted(forms.items()))


def chosen_device(name: str) -> str:
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise InputError("--device is cuda, but this machine has no GPU; give --device cpu.")
    return name if name != "auto" else "cuda" if torch.cuda.is_available() else "cpu"


def tag_forms(model: TrainedModel, tags: Mapping[str, Sequence[str]], wording: str | None = None) -> Tags:
    """Refuses, before any photo is captioned, what the model cannot say."""
    forms = forms_for(model, {tag for own in tags.values() for tag in own}, wording)
    unknown = [
        label
        for label, own in forms.items()
        if not any(all(w in model.vocabulary for w in tokenize(form)) for form in own)
    ]
    if unknown:
        raise InputError(
            f"The model's vocabulary lacks the tags {', '.join(unknown[:12])}; reword them with --wording, "
            "or use a model on a pretrained base."
        )
    by_photo = {
        name: tuple(dict.fromkeys(forms[key] for key in map(label_phrase, own) if key))
        for name, own in tags.items()
    }
    for name, own in by_photo.items():
        if len(own) > MAX_TAGS:
            raise InputError(
                f"{name}: has {len(own)} tags, and a caption can hold {MAX_TAGS}; keep its main ones."
            )
    return by_photo


def answers(
    model: TrainedModel,
    names: Sequence[str],
    features: Tensor,
    search: SearchSettings,
    automaton: Automaton | None = None,
    tags: Tags | None = None,
    sampled: bool = False,
) -> list[Captioned]:
    """A caption for each named photo that keeps to `automaton`, and mentions all of its own tags."""
    tags, texts = tags or {}, dict[int, str | None]()
    bound = [row for row, name in enumerate(names) if automaton or tags.get(name)]
    if free := [row for row in range(len(names)) if row not in bound]:
        texts.update(zip(free, model.caption_features(features[free], search, sampled), strict=True))
    if bound:
        automata = [_with_tags(automaton or gap(), tags.get(names[row], ())) for row in bound]
        texts.update(zip(bound, model.complete_features(features[bound], automata, search), strict=True))
    if any(texts[row] is None and not tags.get(names[row]) for row in bound):
        raise InputError("The model's search settings rule out every accepted caption; drop a constraint.")
    no_caption = "no caption of the model's length holds all its tags and keeps to the constraints"
    return [
        Captioned(name, texts[row] or "", no_caption if texts[row] is None else "")
        for row, name in enumerate(names)
    ]


def with_confidence(model: TrainedModel, features: Tensor, found: Sequence[Captioned]) -> list[Captioned]:
    values = model.confidence(features, [answer.text for answer in found])
    return [answer._replace(confidence=round(value, 3)) for answer, value in zip(found, values, strict=True)]


@lru_cache(maxsize=1 << 10)
def _with_tags(automaton: Automaton, tags: tuple[tuple[str, ...], ...]) -> Automaton:
    for forms in tags:
        automaton &= contains(*forms)
    return automaton


def in_batches(files: Mapping[str, Location]) -> Iterator[tuple[dict[str, Image.Image], list[Captioned]]]:
    """A few photos at a time, each time with the files among them that cannot be read."""
    left = iter(files.items())
    while batch := list(islice(left, _BATCH)):
        photos, unreadable = {}, []
        for name, file in batch:
            try:
                photos[name] = open_image(file)
            except UnreadableImageError as error:
                unreadable.append(Captioned(name, "", str(error)))
        yield photos, unreadable


def _opened(photo: Photo, number: int) -> Image.Image:
    if isinstance(photo, Image.Image):
        return as_rgb(ImageOps.exif_transpose(photo))
    try:
        return open_image(photo if isinstance(photo, bytes) else location(photo))
    except UnreadableImageError as error:
        name = f"Photo {number}" if isinstance(photo, bytes) else photo
        raise InputError(f"{name}: {error}; give a whole JPEG, PNG or WebP file.") from None
