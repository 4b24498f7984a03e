"""The captions that `raycap evaluate` scores: a model's, and those of its controls. This imports torch."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Self

import torch
from rich.console import Console

from raycap.data.record import Records, Skipped, skipped_lines, some_names
from raycap.errors import InputError
from raycap.evaluation.attributes import ReadAttributes
from raycap.locations import location, matching
from raycap.models.folder import StoredModel
from raycap.models.generation import Caption
from raycap.models.trained import TrainedModel, load_model
from raycap.runs.events import Progress
from raycap.runs.folder import LOOK_UP, RunFolder
from raycap.runs.terminal import Terminal
from raycap.tagging.retrieval import RetrievalBaseline
from raycap.text.facts import Values
from raycap.text.phrases import counted

FINAL = "final"
"""The name of the evaluated model among its controls."""
CaptionsByModel = dict[str, dict[str, str]]
"""By the model's name, and then by the photo's id."""
_BATCH_SIZE = 16


@dataclass(frozen=True)
class ComparedModels:
    final: TrainedModel
    controls: dict[str, TrainedModel]
    retrieval: RetrievalBaseline | None
    """The control that has no captioner."""

    @classmethod
    def load(cls, source: str, with_controls: bool, device: str, threads: int | None) -> Self:
        if threads:
            torch.set_num_threads(threads)
        run = location(source)
        control_folders = matching(run, "model-*") if with_controls and run.is_dir() else []
        if with_controls and not control_folders:
            raise InputError(
                f"{run}: holds no control; give a run that trained one, or leave out --controls."
            )

        final = load_model(source, device)
        controls = {}
        for folder in control_folders:
            name = folder.name.removeprefix("model-")
            # A control that beat the run's own model became it. Another may share just its weights.
            is_final = StoredModel.of(str(folder)).version == StoredModel.of(source).version
            controls[name] = final if is_final else load_model(str(folder), device)

        retrieval_file = RunFolder(run).look_up
        retrieval = RetrievalBaseline.load(retrieval_file) if retrieval_file.is_file() else None
        return cls(final, controls, retrieval)

    def caption(
        self, photos: Records, beam_size: int | None
    ) -> tuple[CaptionsByModel, ReadAttributes, list[str]]:
        """Also gives the attributes that the final model read, and warnings of skipped and cut captions."""
        has_references = any(photo.captions for photo in photos)
        with_retrieval = self.retrieval is not None and has_references
        generation = self.final.generation_config(beam_size=beam_size)
        generation = generation._replace(with_embeddings=with_retrieval, may_postpone=True)
        named_photos = [(photo.id, photo) for photo in photos]
        facts = {photo.id: self._without_attributes(photo.facts) for photo in photos}
        final_captions = self.final.caption_each(named_photos, generation, facts=facts)

        terminal = Terminal(Console(file=sys.stderr))
        captions: CaptionsByModel = {}
        attributes = {}
        skipped: list[Skipped] = []
        cut: list[str] = []
        done = 0
        try:
            terminal.show(Progress("captions", done, len(photos)))
            while batch := list(islice(final_captions, _BATCH_SIZE)):
                for caption in batch:
                    if caption.problem:
                        terminal.say(f"raycap: skipped {caption.name}: {caption.problem}.")
                        skipped.append(Skipped(caption.name, caption.name, caption.problem))
                    else:
                        attributes[caption.name] = caption.attributes
                    if caption.is_cut:
                        cut.append(caption.name)
                for name, texts in self._captions_of_all_models(batch, beam_size, with_retrieval).items():
                    captions.setdefault(name, {}).update(texts)
                done += len(batch)
                terminal.show(Progress("captions", done, len(photos)))
        finally:
            terminal.end_bar()

        if not captions[FINAL]:
            raise InputError("None of the photos can be read; check the files.")
        return captions, attributes, skipped_lines(skipped) + _cut_warnings(cut)

    def _without_attributes(self, facts: Values) -> Values:
        """A given value wins over the photo, so the model would only repeat the answer."""
        config = self.final.config
        values = zip(config.facts.columns, facts, strict=False)
        return tuple("" if column in config.attribute_values else value for column, value in values)

    def _captions_of_all_models(
        self, final_captions: Sequence[Caption], beam_size: int | None, with_retrieval: bool
    ) -> CaptionsByModel:
        """The controls take the features of the final model's image encoder, so a photo is encoded once."""
        encoded = {caption.name: caption.encoded for caption in final_captions if caption.encoded}
        captions: CaptionsByModel = {}
        if self.retrieval and with_retrieval:
            embeddings = {
                name: photo.embedding for name, photo in encoded.items() if photo.embedding is not None
            }
            captions[LOOK_UP] = self.retrieval.caption(embeddings)

        for name, control in self.controls.items():
            if control is self.final:
                captions[name] = _texts_by_photo(final_captions)
            else:
                generation = control.generation_config(beam_size=beam_size)
                captions[name] = _texts_by_photo(list(control.caption_each(encoded.items(), generation)))

        captions[FINAL] = _texts_by_photo(final_captions)
        return captions


def _texts_by_photo(captions: Sequence[Caption]) -> dict[str, str]:
    return {caption.name: caption.text for caption in captions if not caption.problem}


def _cut_warnings(names: Sequence[str]) -> list[str]:
    if not names:
        return []
    captions = counted(len(names), "caption")
    return [f"{captions} reached the model's length limit, and may break off: {some_names(names)}"]
