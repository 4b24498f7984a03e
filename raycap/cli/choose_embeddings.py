"""The embeddings that `raycap choose` compares: an archive's, and those that a model holds."""

from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from raycap.cli.inference_settings import ChooseSettings
from raycap.cli.workers import ANY_MAY_BE_SKIPPED, cache_in_this_process, on_ray
from raycap.data.record import Record, Records
from raycap.data.store import Store
from raycap.engine.features import FeatureCache
from raycap.errors import InputError
from raycap.home import home
from raycap.locations import location
from raycap.models.features import read_embeddings
from raycap.models.folder import WEIGHTS, config_if_stored, model_folder
from raycap.models.hub import whole_folder
from raycap.runs.terminal import Terminal
from raycap.tagging.retrieval import Retriever
from raycap.tagging.siglip import ImageEmbeddings, checked_tagger
from raycap.tagging.tagger import Tagger
from raycap.vlm.config import VlmConfig


class Known(NamedTuple):
    embedder: ImageEmbeddings
    captioned: Tensor | None = None
    """The embeddings of the photos whose captions the model holds."""
    named: Tensor | None = None
    """Those of the photos that its tagger has learnt from."""


def what_it_knows(settings: ChooseSettings, examples: Records, terminal: Terminal) -> Known:
    """A served model knows the captions of its examples."""
    known = _what_the_run_knows(settings)
    if not examples:
        return known
    store = cache_in_this_process(settings, terminal).extract(known.embedder, examples)
    shards = store.shards(examples)
    return known._replace(captioned=read_embeddings(shards)) if shards else known


def _what_the_run_knows(settings: ChooseSettings) -> Known:
    """From the model's files, without loading its base."""
    config = config_if_stored(settings.run)
    if not (isinstance(config, VlmConfig) and config.needed_siglip):
        return Known(ImageEmbeddings(checked_tagger(settings.tagger), "auto"))

    siglip = config.needed_siglip
    whole_folder(siglip.name, siglip.revision)
    weights = model_folder(location(settings.run)) / WEIGHTS
    return Known(
        ImageEmbeddings(siglip, config.precision),
        captioned=Retriever.load(weights).photos if config.prior else None,
        named=Tagger.load(weights).photos if config.naming else None,
    )


def embed(
    settings: ChooseSettings, known: Known, photos: Records, terminal: Terminal
) -> tuple[list[Record], Tensor]:
    """The photos that can be read, and their embeddings. Training finds them in the feature store."""
    if settings.workers:
        store = _extract_on_ray(settings, known.embedder, photos)
    else:
        store = cache_in_this_process(settings, terminal).extract(known.embedder, photos)

    readable = [photo for photo in photos if store.key(photo) in store.places]
    if not readable:
        raise InputError("None of the photos can be read; check the files and their drive.")
    return readable, read_embeddings(store.shards(readable))


def _extract_on_ray(settings: ChooseSettings, embedder: ImageEmbeddings, photos: Records) -> Store:
    first_and_last = [photo.path for photo in (photos[0], photos[-1]) if photo.path]
    with on_ray("choose", settings, written=[home()], read=first_and_last, may_print=True) as (
        plan,
        terminal,
    ):
        features = FeatureCache(replace(plan, extractors=plan.trainers), terminal, ANY_MAY_BE_SKIPPED)
        return features.extract(embedder, photos)
