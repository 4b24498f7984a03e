"""The model that the benchmarks use: Up-Down at the papers' sizes, trained by a real job."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from raycap.data.prepared import PreparedData
from raycap.models.trained import TrainedModel
from raycap.recipes.job import Membership, run_job
from raycap.recipes.launch import checked
from raycap.recipes.lexicon import Lexicon
from raycap.recipes.pretrain import Pretrain
from raycap.recipes.request import Request
from raycap.recipes.settings import PretrainSettings
from raycap.recipes.stage import Recipe
from raycap.recipes.supplies import Supplies
from raycap.recipes.workshop import Corpus, Workshop
from raycap.runs.events import Event, Measured, Progress
from raycap.runs.folder import RunFolder
from raycap.text.vocabulary import Vocabulary

WORDS = 10_000
IMAGES = 50
SIZES = {
    "preset": "laptop",
    "java_metrics": False,
    "backbone.name": "resnet50.a1_in1k",
    "backbone.size": 192,  # 36 regions of 2,048 channels
    "backbone.grid": 6,
    "captioner.kind": "updown",
    "captioner.embedding": 300,
    "captioner.hidden": 1000,
    "captioner.attention": 512,
    "captions_per_image": 5,
    "search.length_penalty": 0.0,
    "xe.batch_size": IMAGES,
    "xe.learning_rate": 1e-3,
}


class PaperSized(Pretrain):
    """Fills the vocabulary up with words that no caption holds."""

    only = "xe"

    def parts(self, data: PreparedData, supplies: Supplies) -> list[tuple[Recipe[Any], Corpus]]:
        ((_, corpus),) = super().parts(data, supplies)
        known = corpus.lexicon.vocabulary.words
        words = Vocabulary([*known, *(f"word{number}" for number in range(WORDS - len(known)))])
        val = (replace(corpus.val[0], rows=IMAGES),)
        self._corpus = replace(corpus, val=val, lexicon=Lexicon(words, {}))
        return [(self, self._corpus)]

    def validate(self, workshop: Any, networks: Any) -> dict[str, float]:
        return {}


@dataclass
class Subject:
    data: str
    images: int
    steps: int
    device: torch.device
    folder: Path
    repeats: int

    @cached_property
    def _job(self) -> tuple[PaperSized, list[dict[str, float]]]:
        own = {"data": self.data, "max_images": self.images, "xe.steps": self.steps, "workers": 1}
        settings, source = checked(Request(SIZES | own | {"device": self.device.type}), PretrainSettings)
        recipe, log = PaperSized(settings), []

        def listen(event: Event) -> None:
            if isinstance(event, Progress | Measured) and "images_per_second" in event.terms:
                log.append(event.terms)

        run_job(recipe, source, RunFolder(self.folder / "subject"), Membership(listen=listen))
        return recipe, log

    @property
    def steady(self) -> list[dict[str, float]]:
        """What the job logged in its last two fifths."""
        return self._job[1][3 * len(self._job[1]) // 5 :]

    @cached_property
    def workshop(self) -> Workshop[PretrainSettings]:
        return self._job[0].workshop(self._job[0]._corpus, self.device)

    @cached_property
    def model(self) -> TrainedModel:
        assert self._job
        return TrainedModel.load(self.folder / "subject/model", self.device)

    def rows(self, split: str) -> pa.Table:
        return getattr(self.workshop.corpus, split)[0].read(["id", "captions", "features"])
