"""Runs a model for `raycap caption`: in this process, on a pool of Ray actors, or on a server."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, NamedTuple

from raycap.cli.inference_settings import CaptionInputs, CaptionSettings, InferenceSettings
from raycap.cli.served import ServedCaptioner
from raycap.cli.workers import on_ray
from raycap.cluster.slots import Slots, take_slot
from raycap.data.bottom_up import BottomUp
from raycap.data.images import open_image
from raycap.errors import InputError
from raycap.files import local_path, writing
from raycap.locations import Files, Location, location
from raycap.models.collector import collector_paused
from raycap.text.labels import Texts

if TYPE_CHECKING:
    from raycap.models.generation import Caption, CaptionStream, EncodedPhoto, GenerationConfig, Tags
    from raycap.models.trained import TrainedModel

CaptionFiles = Callable[[Files], "CaptionStream"]
"""Takes files by name, and gives a caption for each as soon as it is there."""
_PHOTOS_IN_A_TASK = 32  # what a stop can lose for each worker
_MOST_TASKS = 10_000  # since Ray Data makes a block for each before it starts


class _Photos(NamedTuple):
    """Files with their worded tags and their facts, each by the photo's name."""

    files: Files
    tags: "Tags"
    facts: Texts

    def split(self, size: int) -> list["_Photos"]:
        names = list(self.files)
        return [self._subset(names[start : start + size]) for start in range(0, len(names), size)]

    def _subset(self, names: Sequence[str]) -> "_Photos":
        return _Photos(
            files={name: self.files[name] for name in names},
            tags={name: self.tags[name] for name in names if name in self.tags},
            facts={name: self.facts[name] for name in names if name in self.facts},
        )


@collector_paused()
def load_for_inference(settings: InferenceSettings, device: str, prompt: str | None = None) -> "TrainedModel":
    """Also sets this process's threads and its seed."""
    import torch

    from raycap.models.trained import load_model

    threads = settings.threads or torch.get_num_threads()
    take_slot(Slots(count=1, cpus=0, gpus=0, threads=threads))
    model = load_model(settings.model, device, prompt)
    torch.manual_seed(settings.seed % 2**63)
    return model


def captioner_for(
    settings: CaptionSettings, inputs: CaptionInputs, sample: Collection[str] = ()
) -> CaptionFiles:
    """It loads the model at its first photo, and keeps it for later calls.

    The photos named in `sample` are captioned only once, and in this process: they are not worth Ray's start.
    """
    if settings.server:
        return ServedCaptioner(settings, inputs)
    return _LoadedCaptioner(settings, inputs, frozenset(sample))


@dataclass(frozen=True)
class _LoadedCaptioner:
    settings: CaptionSettings
    inputs: CaptionInputs
    sample: frozenset[str]
    _captions_of_the_sample: dict[str, "Caption"] = field(default_factory=dict)

    @cached_property
    def _model(self) -> "TrainedModel":
        # With workers, this process may need the model only to check the constraints and to word the tags.
        device = "cpu" if self.settings.workers and not self.sample else self.settings.device
        model = load_for_inference(self.settings, device, self.settings.prompt)
        return model.with_names(self.inputs.names) if self.inputs.names else model

    def __call__(self, files: Files) -> "CaptionStream":
        known = self._captions_of_the_sample
        lacking = self.sample - known.keys()
        of_the_sample = {name: file for name, file in files.items() if name in lacking}
        for caption in self._caption(of_the_sample, on_workers=False):
            known[caption.name] = caption._replace(encoded=None)
        yield from (known[name] for name in files if name in known)

        others = {name: file for name, file in files.items() if name not in known}
        yield from self._caption(others, on_workers=bool(self.settings.workers))

    def _caption(self, files: Files, on_workers: bool) -> "CaptionStream":
        if not files:
            return
        settings, inputs, model = self.settings, self.inputs, self._model
        generation = model.generation_config(
            inputs.constraints, settings.beam_size, settings.template, settings.max_characters
        )
        generation = generation._replace(
            do_sample=settings.sample, with_confidence=settings.confidence, may_postpone=True
        )
        tags = model.word_tags(inputs.tags, settings.wording) if inputs.tags else {}
        photos = _Photos(files, tags, inputs.facts)

        if on_workers:
            model.config.download()  # a local cluster's workers download nothing
            yield from _caption_on_ray(settings, inputs.names, photos, generation)
        elif settings.features or settings.attention:
            yield from _caption_with_regions(settings, model, photos, generation)
        else:
            yield from model.caption_each(files.items(), generation, photos.tags, photos.facts)


def _caption_with_regions(
    settings: CaptionSettings, model: "TrainedModel", photos: _Photos, generation: "GenerationConfig"
) -> "CaptionStream":
    """--features and --attention, which only the small captioner has."""
    from raycap.lstm.attention_maps import attention_picture
    from raycap.lstm.model import LstmModel

    if settings.features and model.config.takes_photos:
        raise InputError("This model makes its own features; leave out --features.")
    if settings.attention and not (isinstance(model, LstmModel) and model.attends_to_a_grid):
        raise InputError("This model attends to no grid; it needs --captioner.kind updown --backbone.grid 4.")
    assert isinstance(model, LstmModel)

    named_photos: Iterable[tuple[str, Location | EncodedPhoto]] = photos.files.items()
    if settings.features:
        named_photos = _read_bottom_up_features(settings.features, photos.files, model.config.channels)

    for caption in model.caption_each(named_photos, generation, photos.tags):
        if settings.attention and caption.encoded:
            maps = model.attention_maps(caption.encoded.features, caption.text)
            picture = attention_picture(open_image(photos.files[caption.name]), caption.text, maps)
            with writing(local_path(settings.attention) / f"{caption.name}.png") as scratch:
                picture.save(scratch, "PNG")
        yield caption


def _read_bottom_up_features(
    path: str, names: Iterable[str], channels: int | None
) -> Iterable[tuple[str, "EncodedPhoto"]]:
    import torch

    from raycap.models.generation import EncodedPhoto

    source = BottomUp.open(local_path(path))
    for name in names:
        regions = torch.tensor(source.place(name).read(channels))  # (regions, channels)
        yield name, EncodedPhoto(regions.half().float())  # rounded as the feature store rounds them


def _caption_on_ray(
    settings: CaptionSettings, names: Sequence[str], photos: _Photos, generation: "GenerationConfig"
) -> "CaptionStream":
    from raycap.models.generation import Caption

    files = list(photos.files.values())
    read_by_workers = [files[0], files[-1]]
    model_source: str | Location = settings.model
    if location(settings.model).exists():  # otherwise it is a name on the hub
        model_source = location(settings.model)
        read_by_workers.insert(0, model_source)

    start_actor = partial(_start_actor, model_source, settings.prompt, names, generation)
    with on_ray("caption", settings, written=[], read=read_by_workers, may_print=False) as (plan, _):
        from raycap.cluster.streams import on_actors  # only now, since it imports Ray

        slots = plan.trainers
        tasks = photos.split(_photos_per_task(len(files), slots.count))
        for captions_as_json in on_actors(start_actor, tasks, slots):
            for fields in captions_as_json:
                yield Caption(*fields)


def _photos_per_task(photos: int, workers: int) -> int:
    to_keep_all_workers_busy = min(_PHOTOS_IN_A_TASK, math.ceil(photos / workers))
    to_limit_the_tasks = math.ceil(photos / _MOST_TASKS)
    return max(to_keep_all_workers_busy, to_limit_the_tasks)


def _start_actor(
    model_source: str | Location,
    prompt: str | None,
    names: Sequence[str],
    generation: "GenerationConfig",
    device: str,
) -> Callable[[_Photos], list["Caption"]]:
    """Loads the model once, and gives the function that does each of the actor's tasks."""
    from raycap.models.trained import load_model

    model = load_model(model_source, device, prompt)
    if names:
        model = model.with_names(names)

    def caption_task(photos: _Photos) -> list["Caption"]:
        captions = model.caption_each(photos.files.items(), generation, photos.tags, photos.facts)
        return [caption._replace(samples=(), encoded=None) for caption in captions]  # they travel as JSON

    return caption_task
