"""A model as its user has it: what `raycap.load` gives.

Every caption goes through `TrainedModel.caption_each`: for the commands, Python, serving, validation
and the actor pools.
"""

import math
import re
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial
from itertools import chain, islice
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from PIL import Image
from torch import nn

from raycap.data.images import UnreadableImageError
from raycap.data.readers.cells import fact_in, labels_in
from raycap.data.record import Record
from raycap.decoding.automata import Automaton
from raycap.decoding.caption_constraints import UNCONSTRAINED, Constraints
from raycap.decoding.protocol import Decoder
from raycap.decoding.sampling import fixed_samples
from raycap.decoding.settings import MAX_BEAM_SIZE, SearchSettings
from raycap.errors import InputError
from raycap.files import writing
from raycap.locations import Location, location
from raycap.models.captioner import Captioner, Features
from raycap.models.collector import collector_paused
from raycap.models.confidence import ScoredWord, content_words, doubtful, mean_probability, without
from raycap.models.folder import WEIGHTS, ModelConfig, holds_a_model, model_folder, read_config, write_config
from raycap.models.generation import (
    CUT_WARNING,
    MAX_TAGS,
    UNREADABLE_FIX,
    Caption,
    CaptionStream,
    EncodedPhoto,
    Generated,
    GenerationConfig,
    Photo,
    Tags,
    open_photo,
    refusal,
)
from raycap.models.labels import worded_labels, worded_tags
from raycap.models.weights import save_weights
from raycap.text.facts import Values
from raycap.text.labels import Forms, Texts
from raycap.text.template import FREE, parse_template
from raycap.text.vocabulary import can_say

PhotoFacts = Mapping[str, object]
"""One photo's facts, by column."""
NamedPhoto = tuple[str, Photo | Record | EncodedPhoto]
ONE_THREAD = threading.RLock()
"""A base's layers, and the tokenizer that all models on it share, have a state during a call."""
PICTURES_AT_ONCE = 16
"""Are decoded and encoded together."""
ENCODED_AT_ONCE = 32
"""Are searched together."""

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_PRETRAINED_MODEL = "raycap.vlm.model:VlmModel"


class TrainedModel(ABC):
    """A subclass says how photos are encoded, and how a batch of them is captioned."""

    config: ModelConfig
    captioner: Captioner

    # What users call

    @classmethod
    def load(cls, folder: Location, device: torch.device | str = "cpu") -> "TrainedModel":
        """From a model's folder, or the run that holds it. It needs no Ray, and downloads only its base."""
        config = read_config(folder)
        model_class = resolve_name(config.model_class)
        return model_class.from_weights(config, model_folder(folder) / WEIGHTS, torch.device(device))

    def save(self, folder: Location) -> None:
        with writing(folder) as scratch:
            save_weights(scratch / WEIGHTS, self.stored_networks())
            write_config(scratch, self.config)

    def caption(
        self,
        photos: Photo | Sequence[Photo],
        *,
        must: str | Sequence[str] = (),
        never: str | Sequence[str] = (),
        pattern: str | None = None,
        beam_size: int | None = None,
        tags: str | Sequence[str | Sequence[str]] | None = None,
        facts: PhotoFacts | Sequence[PhotoFacts] | None = None,
        template: str | None = None,
        max_characters: int | None = None,
    ) -> list[str]:
        """A caption for each photo. A phrase in `must` or `never` stands for its plural too.

        `tags` has an entry for each photo: a list, or text with commas. One photo alone takes its own list.
        `facts` has a mapping for each photo, from the columns that the prompt or the template names.
        `template` and `max_characters` replace the model's own.
        """
        if isinstance(photos, Photo):
            photos = [photos]
            tags = None if tags is None else [labels_in(tags)]
        photos = list(photos)
        if tags is not None and (isinstance(tags, str) or len(tags) != len(photos)):
            raise InputError(f"Got {len(photos)} photos, but not as many lists of tags; give one for each.")

        names = [f"Photo {number}" for number in range(len(photos))]
        constraints = Constraints.parse(_as_list(must), _as_list(never), pattern)
        tags_by_name = self.word_tags(dict(zip(names, map(labels_in, tags), strict=True))) if tags else {}
        generation = self.generation_config(constraints, beam_size, template, max_characters)
        facts_by_name = dict(zip(names, self._fact_values(facts, len(photos), template), strict=True))

        photo_by_name = dict(zip(names, photos, strict=True))
        generation = generation._replace(may_postpone=True)
        texts = {}
        for caption in self.caption_each(photo_by_name.items(), generation, tags_by_name, facts_by_name):
            photo = photo_by_name[caption.name]
            shown_as = photo if isinstance(photo, str | Location) else caption.name
            if caption.problem:
                raise refusal(shown_as, caption.problem, caption.fix)
            if caption.is_cut:
                warnings.warn(f"{shown_as}: {CUT_WARNING}.", stacklevel=2)
            texts[caption.name] = caption.text
        return [texts[name] for name in names]

    @torch.no_grad()
    def confidence(
        self,
        photos: Photo | Sequence[Photo],
        captions: str | Sequence[str],
        facts: PhotoFacts | Sequence[PhotoFacts] | None = None,
    ) -> list[float]:
        """From 0 to 1 for each photo's caption, which may be anybody's."""
        photos = [photos] if isinstance(photos, Photo) else photos
        texts = _as_list(captions)
        if len(photos) != len(texts):
            raise InputError(f"Got {len(photos)} photos and {len(texts)} captions; give one for each photo.")
        fact_values = self._fact_values(facts, len(photos))

        def opened(number: int) -> Image.Image:
            try:
                return open_photo(photos[number])
            except UnreadableImageError as error:
                shown_as = f"Photo {number}" if isinstance(photos[number], bytes) else photos[number]
                raise refusal(shown_as, str(error), UNREADABLE_FIX) from None

        confidences = []
        batch_size = min(
            PICTURES_AT_ONCE, self.captioner.generation_batch_limit(self.config.search.max_words)
        )
        for start in range(0, len(photos), batch_size):
            part = slice(start, start + batch_size)
            pictures = list(map(opened, range(len(photos))[part]))
            with ONE_THREAD:
                pairs = zip(self.encode(pictures, with_embeddings=True), fact_values[part], strict=True)
                batch = self.with_attributes([photo._replace(facts=values) for photo, values in pairs])
                words = self._chosen_words(
                    self.decoder(batch, UNCONSTRAINED), batch, texts[part], UNCONSTRAINED
                )
                confidences += self._confidences(batch, texts[part], words)
        return confidences

    @torch.no_grad()
    def complete(
        self,
        photos: Sequence[Image.Image],
        automata: Sequence[Automaton],
        search: SearchSettings | None = None,
        facts: PhotoFacts | Sequence[PhotoFacts] | None = None,
    ) -> list[str | None]:
        """For each photo the best caption that its automaton accepts, or None where it accepts none.

        The automaton is the only constraint. `facts` fill the prompt, as in `caption`.
        """
        if len(photos) != len(automata):
            raise ValueError(f"Got {len(photos)} photos and {len(automata)} automata; give one each.")
        fact_values = self._fact_values(facts, len(photos))
        constraints = [Constraints(pattern=automaton) for automaton in automata]
        with ONE_THREAD:
            # Without its embedding a photo gets no name in its prompt, which its automaton might not allow.
            encoded = [
                EncodedPhoto(features, facts=values)
                for features, values in zip(self.encode_images(photos), fact_values, strict=True)
            ]
            decoder = self.captioner.prefill(self.collate(encoded, UNCONSTRAINED))
            found = self.captioner.constrained_search(decoder, constraints, search or self.config.search)
            return [None if ids is None else self.captioner.tokenizer.text(ids) for ids in found.rows()]

    def with_names(self, names: Sequence[str]) -> "TrainedModel":
        """A model that gives each photo one of these names, or none. It needs no photo of them."""
        raise InputError("The small captioner has no words for a list of names; use a model on a base.")

    def draw(self, text: str, seed: int = 0) -> Image.Image:
        """A picture of the sentence, by a model from the turbo job."""
        return self.drawings(text, seed, count=1)[0]

    # What the commands and the engine call

    def generation_config(
        self,
        constraints: Constraints = UNCONSTRAINED,
        beam_size: int | None = None,
        template: str | None = None,
        max_characters: int | None = None,
    ) -> GenerationConfig:
        """Refuses, before any photo is captioned, what this model cannot do."""
        search = self.config.search
        if beam_size is not None:
            if not 1 <= beam_size <= MAX_BEAM_SIZE:
                raise InputError(f"beam_size is {beam_size}; give one from 1 to {MAX_BEAM_SIZE}.")
            search = search.model_copy(update={"beam_size": beam_size})
        if constraints != UNCONSTRAINED:
            with ONE_THREAD:
                self._check_satisfiable(constraints, search.max_words)
        if (template or max_characters) and not self.config.base_name:
            raise InputError("The small captioner takes no template and no limit; use a model on a base.")
        if max_characters is not None and max_characters < 1:
            raise InputError(f"max_characters is {max_characters}; give a number above 0.")
        if template is not None:
            parse_template(template)

        template = template or self.config.template
        max_characters = max_characters or self.config.max_characters
        if template == FREE:
            template = None
        if template and (constraints.must or constraints.pattern):
            raise InputError(
                f"A template leaves no place for phrases or a pattern; give the template {FREE}."
            )
        return GenerationConfig(search, constraints, template=template, max_characters=max_characters)

    def caption_each(
        self,
        photos: Iterable[NamedPhoto],
        generation: GenerationConfig | None = None,
        tags: Tags | None = None,
        facts: Mapping[str, Values] | None = None,
    ) -> CaptionStream:
        """An answer for each named photo as soon as its batch is done: in their order, unless postponed."""
        generation = generation or self.generation_config()
        without_postponing = generation._replace(may_postpone=False)
        batch_size = min(ENCODED_AT_ONCE, self.captioner.generation_batch_limit(generation.search.max_words))
        postponed: dict[str, EncodedPhoto] = {}

        for batch, is_last in _in_batches(photos, batch_size):
            # In the last batch, nothing is left that a long caption could make way for.
            how = without_postponing if is_last and not postponed else generation
            captions, put_off = self._caption_batch(dict(batch), how, tags or {}, facts or {})
            yield from (captions[name] for name, _ in batch if name not in put_off)

            postponed |= put_off
            if postponed and (is_last or len(postponed) >= batch_size):
                yield from self.caption_each(postponed.items(), without_postponing)
                postponed = {}

    def word_labels(self, labels: Collection[str], wording_file: str | None = None) -> Forms:
        """By `label_key`, the phrases that name each label: as the file says, or as the model was taught."""
        return worded_labels(self.config, labels, wording_file)

    def word_tags(self, tags: Texts, wording_file: str | None = None) -> Tags:
        """Each photo's tags as phrases. Refuses, before any photo is captioned, what the model cannot say."""
        forms = self.word_labels({tag for photo_tags in tags.values() for tag in photo_tags}, wording_file)
        unknown = [label for label, phrases in forms.items() if not self._can_say_any(phrases)]
        if unknown:
            raise InputError(
                f"The model's vocabulary lacks the tags {', '.join(unknown[:12])}; reword them with "
                "--wording, or use a model on a pretrained base."
            )
        worded = {}
        for name, photo_tags in tags.items():
            worded[name] = worded_tags(photo_tags, forms)
            if len(worded[name]) > MAX_TAGS:
                count = len(worded[name])
                raise InputError(f"{name}: has {count} tags, and a caption can hold {MAX_TAGS}; drop some.")
        return worded

    def drawings(self, text: str, seed: int, count: int) -> list[Image.Image]:
        raise InputError("This model is a captioner alone; `raycap turbo` trains one that draws.")

    def illustrations(self, photo: Image.Image, caption: str, seed: str) -> dict[str, Image.Image]:
        """Pictures that the report shows beside a caption: a `drawing`, or its `attention`."""
        return {}

    # What a subclass provides

    @classmethod
    @abstractmethod
    def from_weights(cls, config: Any, weights: Location, device: torch.device) -> "TrainedModel": ...

    @abstractmethod
    def stored_networks(self) -> dict[str, nn.Module]:
        """Those that its weights file holds, by name. A network from the hub is named, and not stored."""

    @abstractmethod
    def encode_images(self, pictures: Sequence[Image.Image]) -> Sequence[Any]:
        """Each picture's features, rounded as the feature store rounds them."""

    @abstractmethod
    def encode(self, pictures: Sequence[Image.Image], with_embeddings: bool = False) -> list[EncodedPhoto]:
        """The features, and the embeddings where the captions need them or they are asked for."""

    @abstractmethod
    def collate(self, photos: Sequence[EncodedPhoto], constraints: Constraints) -> Features:
        """The captioner's input for a batch."""

    @abstractmethod
    def generate(
        self, photos: Sequence[EncodedPhoto], generation: GenerationConfig, prefill: Callable[[], Decoder]
    ) -> list[Generated | None]:
        """None for a photo whose tags and constraints no caption meets.

        `prefill` gives `self.decoder` for these photos. Their samples and confidences use the same one.
        """

    def decoder(self, photos: Sequence[EncodedPhoto], constraints: Constraints) -> Decoder:
        """Ready to write these photos' captions."""
        return self.captioner.prefill(self.collate(photos, constraints))

    def confidence_signals(
        self, photos: Sequence[EncodedPhoto], captions: Sequence[str]
    ) -> list[list[float]]:
        """For each caption, signs from 0 to 1 that it is right, beside the probability of its words."""
        return [[] for _ in photos]

    def with_attributes(self, photos: Sequence[EncodedPhoto]) -> list[EncodedPhoto]:
        """Their facts also get the attributes that it can read from them, where the user gave none."""
        return list(photos)

    def tagged_phrases(self, caption: str) -> list[str]:
        """Those of a caption that a tagger decides on, and not the captioner."""
        return []

    # Private

    @torch.no_grad()
    def _caption_batch(
        self,
        photos: Mapping[str, Photo | Record | EncodedPhoto],
        generation: GenerationConfig,
        tags: Tags,
        facts: Mapping[str, Values],
    ) -> tuple[dict[str, Caption], dict[str, EncodedPhoto]]:
        """The answers, and the photos that are postponed."""
        captions: dict[str, Caption] = {}
        encoded = {name: photo for name, photo in photos.items() if isinstance(photo, EncodedPhoto)}
        unopened = [(name, photo) for name, photo in photos.items() if not isinstance(photo, EncodedPhoto)]
        with_embeddings = generation.with_confidence or generation.with_embeddings

        for start in range(0, len(unopened), PICTURES_AT_ONCE):
            pictures: dict[str, Image.Image] = {}
            for name, file in unopened[start : start + PICTURES_AT_ONCE]:
                try:
                    pictures[name] = open_photo(file)
                except UnreadableImageError as error:
                    captions[name] = Caption(name, problem=str(error), fix=UNREADABLE_FIX)
            if pictures:
                with ONE_THREAD:
                    encoded |= zip(
                        pictures, self.encode(list(pictures.values()), with_embeddings), strict=True
                    )

        with ONE_THREAD:
            for name, photo in encoded.items():
                encoded[name] = photo._replace(
                    tags=tags.get(name, photo.tags), facts=facts.get(name, photo.facts)
                )
            if encoded:
                captions |= {caption.name: caption for caption in self._captions(encoded, generation)}
        return captions, {name: photo for name, photo in encoded.items() if name not in captions}

    def _captions(self, photos: Mapping[str, EncodedPhoto], generation: GenerationConfig) -> list[Caption]:
        batch = self.with_attributes(list(photos.values()))
        prefill = cache(partial(self.decoder, batch, generation.constraints))
        generated = self.generate(batch, generation, prefill)

        all_samples: Sequence[Sequence[str]] = [()] * len(batch)
        if generation.samples:
            all_samples = self._samples(prefill(), generation.samples)
        all_words: Sequence[Sequence[ScoredWord]] = [()] * len(batch)
        confidences = [0.0] * len(batch)
        if generation.with_confidence:
            texts = [result.text if result else "" for result in generated]
            all_words = self._chosen_words(prefill(), batch, texts, generation.constraints)
            confidences = self._confidences(batch, texts, all_words)

        captions = []
        for name, photo, result, samples, words, confidence in zip(
            photos, batch, generated, all_samples, all_words, confidences, strict=True
        ):
            if result and result.is_postponed:
                continue
            if result is None:
                if generation.template or generation.max_characters:
                    problem = "its values, names and tags leave no caption within the template and the limit"
                    captions.append(
                        Caption(name, problem=problem, fix="a shorter template or a higher limit")
                    )
                    continue
                if not photo.tags:
                    raise InputError(
                        "The search settings rule out every accepted caption; drop a constraint."
                    )
                problem = "no caption of the model's length holds all its tags and constraints"
                captions.append(Caption(name, problem=problem, fix="fewer"))
                continue
            caption = Caption(
                name,
                result.text,
                names=self.config.names_in(result.text),
                is_cut=result.is_cut,
                attributes=self._attributes_of(photo),
                samples=samples,
                encoded=photo,
            )
            if generation.with_confidence:
                caption = caption._replace(confidence=round(confidence, 3), doubtful=doubtful(words))
            captions.append(caption)
        return captions

    def _attributes_of(self, photo: EncodedPhoto) -> dict[str, str]:
        facts = self.config.facts
        values = dict(zip(facts.columns, photo.facts, strict=False))
        return {column: values.get(column, "") for column in facts.attributes}

    def _samples(self, decoder: Decoder, count: int) -> list[list[str]]:
        """For each photo, what else the model might say. They are the same at every call."""
        ids = fixed_samples(decoder, count, self.config.search.max_words)
        return [list(map(self.captioner.tokenizer.text, photo_ids)) for photo_ids in ids.tolist()]

    def _chosen_words(
        self,
        decoder: Decoder,
        photos: Sequence[EncodedPhoto],
        captions: Sequence[str],
        constraints: Constraints,
    ) -> list[list[ScoredWord]]:
        """Each caption's content words, but for those that the user or the tagger decided."""
        all_words = content_words(decoder, self.captioner.tokenizer, captions)
        chosen = []
        for photo, caption, words in zip(photos, captions, all_words, strict=True):
            decided = [*chain(*constraints.must, *photo.tags), *photo.facts, *self.tagged_phrases(caption)]
            chosen.append(without(words, decided))
        return chosen

    def _confidences(
        self, photos: Sequence[EncodedPhoto], captions: Sequence[str], words: Sequence[Sequence[ScoredWord]]
    ) -> list[float]:
        """For each caption, the geometric mean of the signs that the model has."""
        confidences = []
        for its_words, others in zip(words, self.confidence_signals(photos, captions), strict=True):
            signals = [mean_probability(its_words), *others]
            confidences.append(math.prod(signals) ** (1 / len(signals)))
        return confidences

    def _check_satisfiable(self, constraints: Constraints, max_tokens: int) -> None:
        unknown = [repr(phrases[0]) for phrases in constraints.must if not self._can_say_any(phrases)]
        if unknown:
            lacking = ", ".join(unknown)
            raise InputError(f"The model's vocabulary lacks {lacking}; give other words, or --synonyms.")
        shortest = self.captioner.fewest_tokens(constraints)
        if shortest is None:
            raise InputError(
                "The constraints cannot be satisfied: they contradict each other, or need a word that the "
                "model lacks; drop one."
            )
        if shortest > max_tokens:
            raise InputError(
                f"The constraints cannot be satisfied: they need {shortest} words, and the model writes at "
                f"most {max_tokens}; drop one."
            )

    def _can_say_any(self, phrases: Iterable[str]) -> bool:
        return any(can_say(self.captioner.tokenizer, phrase) for phrase in phrases)

    def _fact_values(
        self, facts: PhotoFacts | Sequence[PhotoFacts] | None, photos: int, template: str | None = None
    ) -> list[Values]:
        if facts is None:
            return [()] * photos
        mappings = [facts] if isinstance(facts, Mapping) else list(facts)
        if len(mappings) != photos or not all(isinstance(mapping, Mapping) for mapping in mappings):
            raise InputError(f"Got {photos} photos, but not as many mappings of facts; give one for each.")
        values = []
        for number, mapping in enumerate(mappings):
            texts = {column: fact_in(cell) for column, cell in mapping.items()}
            values.append(self.config.facts_for(template).values(texts, f"Photo {number}"))
        return values


def _in_batches(photos: Iterable[NamedPhoto], size: int) -> Iterator[tuple[list[NamedPhoto], bool]]:
    """Each batch comes with whether it is the last."""
    remaining = iter(photos)
    first = next(remaining, None)
    while first:
        batch = [first, *islice(remaining, size - 1)]
        first = next(remaining, None)
        yield batch, first is None


def _as_list(texts: str | Sequence[str]) -> Sequence[str]:
    return [texts] if isinstance(texts, str) else texts


@collector_paused()
def load_model(source: str | Location, device: str = "auto", prompt: str | None = None) -> TrainedModel:
    """From a run or its model's folder; or a pretrained model as it is, from the hub or a folder."""
    folder = location(source)
    torch_device = chosen_device(device)
    if holds_a_model(folder):
        if prompt:
            raise InputError(f"{source}: has learnt with its own prompt; leave out --prompt.")
        return TrainedModel.load(folder, torch_device)

    is_on_hub = isinstance(source, str) and _HUB_NAME.fullmatch(source) and not Path(source).parent.exists()
    is_pretrained_folder = isinstance(folder, Path) and (folder / "config.json").is_file()
    if is_on_hub or is_pretrained_folder:
        name = str(source if is_on_hub else folder)
        return resolve_name(_PRETRAINED_MODEL).from_pretrained(name, torch_device, prompt)
    return TrainedModel.load(folder, torch_device)  # which says what the folder lacks


def chosen_device(name: str) -> torch.device:
    if name == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if name.startswith("cuda") and not torch.cuda.is_available():
        raise InputError("--device is cuda, but this machine has no GPU; give --device cpu.")
    return torch.device(name)
