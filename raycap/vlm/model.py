"""A trained model on a pretrained base.

A photo's caption is made in three steps:

1. The vision tower gives its image tokens, and SigLIP its embedding.
2. From the embedding, the tagger predicts its names. Those and the photo's facts go into its prompt.
3. Beam search writes the caption. The user's captions of similar photos hold it to their wording, and
   constraints guarantee the names and the facts.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, zip_longest
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn

from raycap.decoding.caption_constraints import Constraints
from raycap.decoding.prior import WithPrior
from raycap.decoding.protocol import Decoder
from raycap.decoding.search import Noise
from raycap.decoding.settings import SearchSettings
from raycap.decoding.stragglers import WithoutStragglers
from raycap.locations import Location
from raycap.models.generation import EncodedPhoto, Generated, GenerationConfig
from raycap.models.precision import autocast
from raycap.models.trained import TrainedModel
from raycap.models.weights import load_weights
from raycap.tagging import attributes, retrieval, tagger
from raycap.tagging.attributes import AttributeTagger
from raycap.tagging.names import NO_NAME, Prediction
from raycap.tagging.retrieval import Retriever
from raycap.tagging.siglip import ImageEncoder, TextEncoder
from raycap.tagging.tagger import Tagger
from raycap.text.phrases import named_in
from raycap.text.template import NAME, Outline, parse_template
from raycap.vlm.captioner import LoraCaptioner, PromptedImages
from raycap.vlm.config import VlmConfig
from raycap.vlm.generation import search_within_limits, with_room_for
from raycap.vlm.listed_names import with_listed_names
from raycap.vlm.loading import load_captioner
from raycap.vlm.network import checked_base
from raycap.vlm.prior import PriorMaker
from raycap.vlm.settings import DEFAULT_PROMPT, DEFAULT_SEARCH, Base
from raycap.vlm.templates import Blank, fill_templates

_MAX_TOKENS_UNTRAINED = 256
"""For a pretrained model as it is, whose prompt may ask for a paragraph."""
_SIGLIP_TEMPERATURE = 4.0
"""Divides SigLIP's logit in the confidence, where it would otherwise outweigh the other signs."""


class _Task(NamedTuple):
    """What the base is to write for one photo."""

    prompt: str
    prediction: Prediction
    constraints: list[Constraints]
    """From the strictest to the loosest."""


@dataclass(frozen=True, eq=False)
class VlmModel(TrainedModel):
    config: VlmConfig
    captioner: LoraCaptioner
    tagger: Tagger | None = None
    """If the model knows names."""
    retriever: Retriever | None = None
    """If the model has a retrieval prior."""
    attribute_tagger: AttributeTagger | None = None

    @classmethod
    def from_pretrained(cls, name: str, device: torch.device, prompt: str | None = None) -> "VlmModel":
        """A base as it is, from the hub or a folder."""
        base = checked_base(Base(name=name, prompt=prompt or DEFAULT_PROMPT), chooses_picture_size=True)
        search = DEFAULT_SEARCH.model_copy(update={"max_words": _MAX_TOKENS_UNTRAINED})
        config = VlmConfig(base=base, search=search, precision="auto")
        return cls(config, load_captioner(base, device, config.precision).eval())

    @classmethod
    def from_weights(cls, config: VlmConfig, weights: Location, device: torch.device) -> "VlmModel":
        captioner = load_captioner(config.base, device, config.precision).eval()
        load_weights(weights, {"captioner": captioner})
        return cls(
            config,
            captioner,
            tagger=Tagger.load(weights) if config.naming else None,
            retriever=Retriever.load(weights) if config.prior else None,
            attribute_tagger=AttributeTagger.load(weights) if config.facts.attributes else None,
        )

    def stored_networks(self) -> dict[str, nn.Module]:
        networks = {
            "captioner": self.captioner,
            tagger.STORED_AS: self.tagger,
            retrieval.STORED_AS: self.retriever,
            attributes.STORED_AS: self.attribute_tagger,
        }
        return {name: network for name, network in networks.items() if network is not None}

    # Step 1: encode

    def encode_images(self, pictures: Sequence[Image.Image]) -> Sequence[Any]:
        return self.captioner.encode_images(pictures)

    def encode(self, pictures: Sequence[Image.Image], with_embeddings: bool = False) -> list[EncodedPhoto]:
        images = self.encode_images(pictures)
        if not (self.config.needed_siglip or (with_embeddings and self.config.siglip)):
            return [EncodedPhoto(image) for image in images]
        with autocast(self.captioner.device, self.config.precision):
            embeddings = self._image_encoder.embed(pictures).half()  # as the feature store has them
        return [EncodedPhoto(image, embedding) for image, embedding in zip(images, embeddings, strict=True)]

    # Step 2: make each photo's prompt and constraints

    def collate(self, photos: Sequence[EncodedPhoto], constraints: Constraints) -> PromptedImages[Any]:
        return _prompted(photos, self._tasks(photos, constraints))

    def _tasks(self, photos: Sequence[EncodedPhoto], asked: Constraints) -> list[_Task]:
        config = self.config
        tasks = []
        for photo, prediction in zip(photos, self.predict(photos), strict=True):
            if config.naming:
                prediction, with_tags = config.naming.overruled(prediction, photo.tags, asked)
                constraints = config.naming.constraints(prediction, config.openings, with_tags)
            else:
                constraints = [asked.requiring(photo.tags)]

            if config.facts.columns:
                facts = config.facts.required(photo.facts)
                each_exactly_once = replace(constraints[0], names=constraints[0].names + facts)
                constraints = [each_exactly_once, *(level.requiring(facts) for level in constraints)]
                barred = config.facts.barred(photo.facts)
                constraints = [replace(level, barred=level.barred | barred) for level in constraints]

            # Only what the user asks for can rule the form out, as a pattern that repeats itself does.
            form = config.form.allowing(photo.facts)
            constraints = [*(replace(level, form=form) for level in constraints), constraints[-1]]
            tasks.append(_Task(config.prompt(photo.facts, prediction), prediction, constraints))
        return tasks

    def predict(self, photos: Sequence[EncodedPhoto]) -> list[Prediction]:
        """The tagger's names for each photo."""
        embeddings = _stacked_embeddings(photos)
        if embeddings is None or not (self.tagger and self.config.naming):
            return [NO_NAME] * len(photos)
        return self.tagger.predict(embeddings, self.config.naming)

    def with_attributes(self, photos: Sequence[EncodedPhoto]) -> list[EncodedPhoto]:
        facts, embeddings = self.config.facts, _stacked_embeddings(photos)
        if embeddings is None or not self.attribute_tagger:
            return list(photos)
        completed = []
        for photo, seen in zip(photos, self.attribute_tagger.read(embeddings, facts.attributes), strict=True):
            cells = zip_longest(facts.columns, photo.facts, fillvalue="")
            completed.append(
                photo._replace(facts=tuple(cell or seen.get(column, "") for column, cell in cells))
            )
        return completed

    # Step 3: search

    def decoder(self, photos: Sequence[EncodedPhoto], constraints: Constraints) -> Decoder:
        tasks = self._tasks(photos, constraints)
        decoder = self.captioner.prefill(_prompted(photos, tasks))
        embeddings = _stacked_embeddings(photos)
        if embeddings is None or not self._prior_maker:
            return decoder
        priors = self._prior_maker(embeddings, [task.prediction for task in tasks])
        return WithPrior(decoder, priors) if any(prior.share for prior in priors) else decoder

    @torch.no_grad()
    def generate(
        self, photos: Sequence[EncodedPhoto], generation: GenerationConfig, prefill: Callable[[], Decoder]
    ) -> list[Generated | None]:
        tasks = self._tasks(photos, generation.constraints)
        decoder = prefill()
        search = self._with_room_for_names_and_facts(generation.search, photos)

        noise = None
        if generation.do_sample:
            # One beam with Gumbel noise samples too, and keeps to the constraints.
            seed = int(torch.randint(1 << 62, ()))
            noise = Noise(1.0, torch.Generator(decoder.device).manual_seed(seed))
            search = search.model_copy(update={"beam_size": 1})

        tokenizer, limit = self.captioner.tokenizer, generation.max_characters
        if generation.template:
            blanks = [
                Blank(self._outline(generation.template, photo, task.prediction), task.constraints, limit)
                for photo, task in zip(photos, tasks, strict=True)
            ]
            return fill_templates(decoder, tokenizer, search, blanks, noise)

        constraints, limits = [task.constraints for task in tasks], [limit] * len(photos)
        # A GPU's search keeps the rows of finished captions, so it cannot tell a straggler.
        if noise or not generation.may_postpone or decoder.device.type != "cpu":
            return search_within_limits(decoder, tokenizer, search, constraints, limits, noise)
        impatient = WithoutStragglers(decoder)
        found = search_within_limits(impatient, tokenizer, search, constraints, limits)
        postponed = Generated("", is_cut=False, is_postponed=True)
        return [postponed if photo in impatient.given_up else caption for photo, caption in enumerate(found)]

    def _outline(self, template: str, photo: EncodedPhoto, prediction: Prediction) -> Outline:
        wordings = [self.config.names[key][0] for key in prediction.names] or prediction.kind[:1]
        values = {NAME: ", ".join(wordings)} | self.config.facts_for(template).worded(photo.facts)
        return parse_template(template).outline(values)

    def _with_room_for_names_and_facts(
        self, search: SearchSettings, photos: Sequence[EncodedPhoto]
    ) -> SearchSettings:
        config, tokenizer = self.config, self.captioner.tokenizer
        if config.naming:
            search = with_room_for(config.naming.wordings, search, tokenizer)
        facts_of_each = [" ".join(chain(*config.facts.required(photo.facts))) for photo in photos]
        return with_room_for(facts_of_each, search, tokenizer)

    # Confidence, and other names

    def confidence_signals(
        self, photos: Sequence[EncodedPhoto], captions: Sequence[str]
    ) -> list[list[float]]:
        """How well SigLIP finds that a caption fits its photo, and how sure the tagger is of its names."""
        embeddings = _stacked_embeddings(photos)
        if embeddings is None:
            return super().confidence_signals(photos, captions)
        logits = self._text_encoder.match_logits(captions, embeddings)
        signals = [[fit] for fit in (logits / _SIGLIP_TEMPERATURE).sigmoid().tolist()]

        if self.tagger and self.config.naming:
            all_scores = self.tagger(embeddings).clamp(0, 1).tolist()
            for its_signals, caption, scores in zip(signals, captions, all_scores, strict=True):
                named = named_in(caption, self.config.names)
                doubts = [
                    1 - score if key in named else score
                    for (key, name), score in zip(self.config.naming.names.items(), scores, strict=True)
                    if not name.is_ordinary
                ]
                its_signals.append(1 - max(doubts, default=0))
        return signals

    def tagged_phrases(self, caption: str) -> list[str]:
        named = named_in(caption, self.config.names) if self.tagger else []
        return [phrase for key in named for phrase in self.config.names[key]]

    def with_names(self, names: Sequence[str]) -> "VlmModel":
        config, new_tagger = with_listed_names(self.config, self.tagger, names, self.captioner.device)
        return replace(self, config=config, tagger=new_tagger)

    def without_prior(self) -> "VlmModel":
        """As an export has it, unless that is to hold the user's captions."""
        return replace(self, config=self.config.model_copy(update={"prior": None}), retriever=None)

    @cached_property
    def _prior_maker(self) -> PriorMaker | None:
        if not (self.config.prior and self.retriever):
            return None
        return PriorMaker(self.config.prior, self.retriever, self.config.names, self.captioner.tokenizer)

    @cached_property
    def _image_encoder(self) -> ImageEncoder:
        assert self.config.siglip
        return ImageEncoder(self.config.siglip, self.captioner.device)

    @cached_property
    def _text_encoder(self) -> TextEncoder:
        assert self.config.siglip
        return TextEncoder(self.config.siglip, self.captioner.device, self.config.precision)


def _prompted(photos: Sequence[EncodedPhoto], tasks: Sequence[_Task]) -> PromptedImages[Any]:
    return PromptedImages([photo.features for photo in photos], [task.prompt for task in tasks])


def _stacked_embeddings(photos: Sequence[EncodedPhoto]) -> Tensor | None:
    """None unless every photo has one."""
    embeddings = [photo.embedding for photo in photos if photo.embedding is not None]
    return torch.stack(embeddings) if len(embeddings) == len(photos) else None
