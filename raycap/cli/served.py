"""`raycap caption --server`: from the user's options to a served model."""

import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING

from rich.console import Console

from raycap.cli.inference_settings import CaptionInputs, CaptionSettings
from raycap.cli.workers import cache_in_this_process
from raycap.errors import InputError
from raycap.locations import Files, location
from raycap.models.folder import WEIGHTS, config_if_stored, model_folder
from raycap.models.hub import SIGLIP2, HubModel
from raycap.models.labels import worded_labels, worded_tags
from raycap.runs.terminal import Terminal
from raycap.text.facts import Facts
from raycap.text.labels import Forms
from raycap.text.phrases import holds
from raycap.text.template import FREE

if TYPE_CHECKING:
    from PIL import Image
    from torch import Tensor

    from raycap.models.generation import CaptionStream
    from raycap.vlm.config import VlmConfig
    from raycap.vlm.served import ServedModel, ServedPhoto


class ServedCaptioner:
    """Takes files by name, and gives a caption for each."""

    def __init__(self, settings: CaptionSettings, inputs: CaptionInputs, siglip: str | None = None) -> None:
        """`siglip` finds the similar photos, unless a run among the examples has its own."""
        from raycap.server.client import ChatClient

        self._siglip = siglip or SIGLIP2
        self._settings = settings
        self._inputs = inputs
        self._terminal = Terminal(Console(file=sys.stderr))
        self._client = ChatClient(settings, settings.model, self._terminal.say)
        self._is_announced = False
        self._check_constraints()

    def announce(self, photos: int) -> None:
        """Says what goes where, and checks that the server is there. It does so once."""
        if not self._is_announced:
            self._is_announced = True
            self._terminal.say(
                f"Sending up to {self._settings.what_is_sent(photos, len(self._inputs.examples))}."
            )
            self._client.check_it_is_there()

    def __call__(self, files: Files) -> "CaptionStream":
        if not files:
            return
        self.announce(len(files))

        from raycap.vlm.served import ServedPhoto

        model, tags, facts = self._model, self._inputs.tags, self._inputs.facts
        yield from model.caption_each(
            ServedPhoto(name, file, worded_tags(tags.get(name, ()), self._tag_forms), facts.get(name, ()))
            for name, file in files.items()
        )

    def _check_constraints(self) -> None:
        """Each photo would otherwise be paid for twice, and left out."""
        constraints, run = self._inputs.constraints, config_if_stored(self._settings.run)
        for phrases in constraints.must:
            if all(holds(phrase, constraints.never) for phrase in phrases):
                raise InputError(f"--must {phrases[0]!r} contradicts --never; drop one.")
        template = self._settings.template or (run and run.template) or FREE
        if template != FREE and (constraints.must or constraints.pattern):
            raise InputError(
                f"A template leaves no place for phrases or a pattern; give the template {FREE}."
            )

    @cached_property
    def _tag_forms(self) -> Forms:
        tags = {tag for photo_tags in self._inputs.tags.values() for tag in photo_tags}
        return worded_labels(self._config, tags, self._settings.wording) if tags else {}

    @cached_property
    def _model(self) -> "ServedModel":
        from raycap.models.trained import chosen_device
        from raycap.tagging.attributes import AttributeTagger
        from raycap.tagging.tagger import Tagger
        from raycap.vlm.listed_names import with_listed_names
        from raycap.vlm.served import ServedModel

        settings, config = self._settings, self._config
        weights = model_folder(location(settings.run)) / WEIGHTS
        tagger = Tagger.load(weights) if config.naming else None
        if self._inputs.names:
            device = chosen_device(settings.device)
            config, tagger = with_listed_names(config, tagger, self._inputs.names, device)

        model = ServedModel(
            config,
            self._client,
            tagger=tagger,
            attribute_tagger=AttributeTagger.load(weights) if config.facts.attributes else None,
            asked=self._inputs.constraints,
            pattern=settings.pattern,
        )
        return self._with_embeddings(model) if self._inputs.examples or config.needed_siglip else model

    @cached_property
    def _config(self) -> "VlmConfig":
        """The run's, with what the options change."""
        from raycap.vlm.config import VlmConfig
        from raycap.vlm.settings import DEFAULT_SEARCH, Base

        settings = self._settings
        config = config_if_stored(settings.run)
        if isinstance(config, VlmConfig):
            facts = config.facts.with_columns(settings.fact_columns)
        else:
            config = VlmConfig(base=Base(name=settings.model), search=DEFAULT_SEARCH, precision="auto")
            facts = Facts.of(
                settings.fact_columns, [(photo.facts, photo.captions) for photo in self._inputs.examples]
            )
        changes = {
            "base": Base(name=settings.model, prompt=settings.prompt or config.base.prompt),
            "facts": facts,
            "prior": None,
            "template": settings.template or config.template,
            "max_characters": settings.max_characters or config.max_characters,
        }
        return config.model_copy(update=changes)

    def _with_embeddings(self, model: "ServedModel") -> "ServedModel":
        from raycap.decoding.form import CaptionForm
        from raycap.tagging.siglip import ImageEmbeddings, checked_tagger
        from raycap.vlm.captions import UsersCaptions
        from raycap.vlm.served_examples import ExampleCaptions

        config = model.config
        siglip = config.siglip or checked_tagger(self._siglip)
        cache = cache_in_this_process(self._settings, self._terminal)
        embeddings = cache.extract(ImageEmbeddings(siglip, config.precision), self._inputs.examples)
        if self._inputs.examples:
            names = {**self._tag_forms, **config.names}
            captions = UsersCaptions.of(self._inputs.examples, names, config.facts, siglip, cache)
            model = replace(model, examples=ExampleCaptions.of(captions, embeddings))
        if model.examples.photos and not self._settings.run:
            form = CaptionForm.of([photo.captions[0] for photo in model.examples.photos], numbers=None)
            model = replace(model, config=config.model_copy(update={"form": form}))
        return replace(model, embed=self._embedder(siglip, config))

    def _embedder(
        self, siglip: HubModel, config: "VlmConfig"
    ) -> Callable[["ServedPhoto", "Image.Image"], "Tensor"]:
        """One photo at a time, so that its examples, and with them its request, depend on no other photo."""
        from raycap.models.trained import chosen_device
        from raycap.tagging.siglip import ImageEmbeddings

        encode = ImageEmbeddings(siglip, config.precision).encoder(chosen_device(self._settings.device))
        return lambda photo, picture: encode([picture])[0, 0].half()
