"""The model that the benchmarks use: Up-Down at the papers' sizes, trained by a real job."""

from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch

from raycap.engine.context import Context
from raycap.engine.driver import SweepPart, run_job
from raycap.engine.job import Job
from raycap.engine.loader import Loader
from raycap.engine.stage import Corpus, Stage
from raycap.evaluation.validation import Validation
from raycap.models.trained import TrainedModel
from raycap.models.word_table import WordTable
from raycap.recipes.corpus import captioned_corpus
from raycap.recipes.launch import checked, with_networks
from raycap.recipes.pretrain import pretrain
from raycap.recipes.request import Request
from raycap.recipes.settings import PretrainSettings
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


class Unscored(Validation):
    def quick(self, model: Any, collate: Any) -> dict[str, float]:
        return {}


def paper_sized(corpus: Corpus) -> Corpus:
    """Fills the vocabulary up with words that no caption holds."""
    known = corpus.words.vocabulary.words
    words = Vocabulary([*known, *(f"word{number}" for number in range(WORDS - len(known)))])
    validation = Unscored(
        (replace(corpus.validation.captioned[0], rows=IMAGES),), photos=corpus.validation.photos
    )
    return replace(corpus, validation=validation, words=WordTable(words, {}))


@dataclass
class Subject:
    data: str
    images: int
    steps: int
    device: torch.device
    folder: Path
    repeats: int

    @cached_property
    def _job(self) -> tuple[Context, list[dict[str, float]]]:
        own = {"data": self.data, "max_images": self.images, "xe.steps": self.steps, "workers": 1}
        settings, source = checked(Request(SIZES | own | {"device": self.device.type}), PretrainSettings)
        corpora, log = [], []

        def stages(loader: Loader) -> list[Stage]:
            corpora.append(paper_sized(captioned_corpus(settings, loader.prepared(source), loader)))
            return pretrain(settings, corpora[0])

        def listen(event: Event) -> None:
            if isinstance(event, Progress | Measured) and "images_per_second" in event.terms:
                log.append(event.terms)

        job = Job("pretrain", with_networks(settings, Request(SIZES)), stages, result="xe", control="xe")
        run_job(job, RunFolder(self.folder / "subject"), SweepPart(only="xe", listen=listen))
        return Context(settings, corpora[0], self.device), log

    @property
    def steady(self) -> list[dict[str, float]]:
        """What the job logged in its last two fifths."""
        return self._job[1][3 * len(self._job[1]) // 5 :]

    @cached_property
    def context(self) -> Context:
        return self._job[0]

    @cached_property
    def model(self) -> TrainedModel:
        assert self._job
        return TrainedModel.load(self.folder / "subject/model", self.device)

    def rows(self, split: str) -> pa.Table:
        corpus = self.context.corpus
        return (corpus.captioned if split == "train" else corpus.validation.captioned)[0].read(
            ["id", "captions", "features"]
        )
