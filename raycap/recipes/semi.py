"""Semi-supervised turbo learning: a frozen drawing model closes the loop for photos without captions."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any

from raycap.data.prepared import PreparedData
from raycap.data.selection import Texts, select
from raycap.data.shards import Shard, column
from raycap.errors import InputError
from raycap.objectives.batch import Batch
from raycap.recipes.lexicon import Lexicon, caption_vocabulary
from raycap.recipes.settings import TurboSettings
from raycap.recipes.source import Source, source_texts
from raycap.recipes.stage import Feed, Feeding, Recipe, SecondStream, Stage
from raycap.recipes.supplies import Supplies
from raycap.recipes.turbo import ALPHA_COLUMNS, Turbo, TurboWorkshop
from raycap.recipes.workshop import Corpus, Networks
from raycap.runs.home import cache
from raycap.training.learner import Learner
from raycap.training.settings import DecayedSchedule
from raycap.training.steps import SelfCriticalStep, SemiSupervisedStep, Step


@dataclass(frozen=True)
class SemiCorpus(Corpus):
    unlabelled: tuple[Shard, ...]


class SemiSupervised(Turbo):
    def __init__(self, settings: TurboSettings, data: Source, unlabelled: Source | None = None) -> None:
        super().__init__(settings)
        self._unlabelled = unlabelled
        captioned = [bool(texts.captions) for texts in source_texts(data, "train")]
        if (settings.captioned or 0) > sum(captioned):
            raise InputError(
                f"--captioned is {settings.captioned}, but {sum(captioned)} images have captions; lower it."
            )
        if not unlabelled and settings.captioned == len(captioned):
            raise InputError(
                "--captioned leaves no image unlabelled; lower it, or give --unlabelled a folder."
            )

    def stages(self) -> list[Stage]:
        *before, baseline, turbo = super().stages()
        columns = ("captions", "features", ALPHA_COLUMNS[self.settings.alpha])
        return [*before, *self.halved(baseline, replace(turbo, make_step=_semi), columns)]

    def halved(self, baseline: Stage, turbo: Stage, columns: tuple[str, ...]) -> tuple[Stage, Stage]:
        """Both train the captioner alone on half a batch; `turbo` gets these columns of the other half."""
        settings = self.settings
        half = settings.turbo.model_copy(update={"batch_size": max(settings.turbo.batch_size // 2, 1)})
        own = half.model_copy(update={"learning_rate": settings.control_learning_rate or half.learning_rate})
        alike: dict[str, Any] = {"columns": ("features",), "trains": ("captioner",)}
        decided_by, second = (
            ("gamma", "reward", "samples"),
            SecondStream("unlabelled", columns, half.batch_size, _batches),
        )
        return (
            replace(baseline, **alike, schedule=own, settings=decided_by, make_step=partial(_control, own)),
            replace(turbo, **alike, schedule=half, second=second),
        )

    def parts(self, data: PreparedData, supplies: Supplies) -> list[tuple[Recipe[Any], Corpus]]:
        """The first images keep their captions: prepared data is shuffled, so they are a random sample."""
        kept = set(islice(column(data.captioned("train"), "id"), self.settings.captioned))
        other = (
            supplies.prepared(self._unlabelled, captioned=False).split("train") if self._unlabelled else ()
        )
        own, val, other = supplies.features(data.split("train"), data.captioned("val"), other)
        train = tuple(shard for shard in own if shard.captioned)
        folder = cache("selections", "")
        if len(kept) < sum(shard.rows for shard in train):  # otherwise it shares the supervised pre-training
            train = select(own, lambda texts: texts._replace(labels=()) if texts.id in kept else None, folder)
        unlabelled = select(own, lambda texts: None if texts.id in kept else Texts(texts.id, (), ()), folder)
        unlabelled += select(other, lambda texts: Texts(texts.id, (), ()), folder)
        if not unlabelled:
            raise InputError("No unlabelled image can be read; see skipped.json in the prepared data.")
        sizes = [sum(shard.rows for shard in shards) for shards in (train, unlabelled)]
        supplies.terminal.say(f"{sizes[0]:,} images keep their captions, and {sizes[1]:,} are unlabelled")
        vocabulary = caption_vocabulary(column(train, "captions"), self.settings.captioner.min_count)
        lexicon = Lexicon.embedding(vocabulary, self.settings.captioner)
        return [(self, SemiCorpus(train, val, lexicon, data.source_format, unlabelled))]


@dataclass
class _Batches:
    workshop: TurboWorkshop
    feeding: Feeding

    def __next__(self) -> Batch:
        return self.workshop.collate(next(self.feeding.batches))

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


@contextmanager
def _batches(workshop: TurboWorkshop, networks: Networks, feeding: Feeding) -> Iterator[Feed]:
    yield _Batches(workshop, feeding)


def _control(schedule: DecayedSchedule, workshop: TurboWorkshop, networks: Networks) -> Step:
    learner = Learner.cosine(networks.captioner, schedule)
    return SelfCriticalStep(workshop.objective(networks.captioner), learner, workshop.autocast)


def _semi(workshop: TurboWorkshop, networks: Networks) -> Step:
    loop = workshop.loop(networks, networks.gan.average)
    learner = Learner.cosine(networks.captioner, workshop.settings.turbo)
    return SemiSupervisedStep(loop, learner, workshop.autocast, workshop.settings.beta1)
