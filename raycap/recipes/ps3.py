"""PS3: pre-train on the captions, then train on with completed labels and, as a control, without them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch

from raycap.data.prepared import PreparedData
from raycap.data.results import read_results
from raycap.data.shards import column
from raycap.errors import InputError
from raycap.evaluation.captions import score_validation
from raycap.evaluation.constrained import complete_shards
from raycap.evaluation.novel import mean_f1
from raycap.evaluation.validation import caption_shards
from raycap.files import file_fingerprint, write_json
from raycap.locations import location
from raycap.metrics.captions import Scores
from raycap.models.trained import WEIGHTS, read_description
from raycap.recipes.curriculum import Curriculum
from raycap.recipes.lexicon import Lexicon, caption_vocabulary
from raycap.recipes.ps3_corpus import describe_labels, label_constraints, labelled_corpus
from raycap.recipes.ps3_workshop import PS3Workshop, completions
from raycap.recipes.settings import PS3Settings
from raycap.recipes.source import Source, source_texts
from raycap.recipes.stage import Recipe, SecondStream, Stage
from raycap.recipes.supplies import Supplies
from raycap.recipes.workshop import Corpus, Networks
from raycap.runs.folder import RunFolder
from raycap.text.labels import Mentions
from raycap.text.vocabulary import Vocabulary
from raycap.training.completion import COLUMNS, Completed
from raycap.training.learner import Learner
from raycap.training.partial import PartialStep, PredictorStep
from raycap.training.peers import worker_count
from raycap.training.steps import CrossEntropyStep, Step

_LABELLED = "-labelled"
# The rows of the paper's Table 1, in its order.
_ROWS = ("baseline", "baseline_cbs", "ps3", "ps3_cbs", "baseline_cbs_true", "ps3_cbs_true", "all_captions")


class _Scored(Recipe[PS3Settings]):
    """What the job shares with its upper bound."""

    def workshop(self, corpus: Corpus, device: torch.device) -> PS3Workshop:
        return PS3Workshop(self.settings, corpus, device)

    def control_stage(self, name: str, after: tuple[Stage, ...]) -> Stage:
        """PS3's updates and captioned batches, without the partial ones."""
        own = self.settings.ps3
        schedule = own.model_copy(
            update={"batch_size": own.captioned_size, "contrast": 0.0, "balance": False}
        )
        decided_by = ("captioner", "label_smoothing")
        return Stage(
            name, schedule, ("features",), ("captioner",), decided_by, _control, after, compared=True
        )

    def validate(self, workshop: PS3Workshop, networks: Networks) -> dict[str, float]:
        shards, novel = workshop.corpus.val[: worker_count()], workshop.corpus.novel
        captions = caption_shards(workshop.model(networks), shards, workshop.collate)
        references = _by_id(shards, "captions")
        f1 = mean_f1(novel.by_references(captions, references).values())
        return f1.values | novel.scores(captions, references, java=False).values

    def scores(self, name: str, corpus: Any, run: RunFolder) -> Scores:
        captions, novel = read_results(run.captions(name)), corpus.novel
        scores = score_validation(captions, corpus.val, corpus.is_scenes, self.settings.java_metrics, novel)
        counts = novel.by_references(captions, _by_id(corpus.val, "captions"))
        details = {label: {"captioned": own._asdict()} for label, own in counts.items()}
        if (file := run.captions(name + _LABELLED)).exists():
            for label, own in novel.by_labels(
                read_results(file), _by_id(corpus.labelled_val, "labels")
            ).items():
                counts[label], details[label]["labelled"] = counts[label].plus(own), own._asdict()
        write_json(
            run.mentions(name), {label: {"F1": own.f1, **details[label]} for label, own in counts.items()}
        )
        f1 = mean_f1(counts.values())
        return Scores(f1.values | scores.values, f1.notes + scores.notes)


class PS3(_Scored):
    name = "ps3"
    order = _ROWS

    def __init__(self, settings: PS3Settings, data: Source, labelled: Source | None = None) -> None:
        """Checks all that can be checked without Ray."""
        known = None
        if settings.start:
            settings, known = _starting_from(settings)
        super().__init__(settings)
        self._curriculum = curriculum = Curriculum(settings, data, labelled)
        if known and (leaked := Mentions(curriculum.hidden)(*known.words)):
            raise InputError(
                f"{settings.start}: its vocabulary has the held-out {min(leaked)!r}, so it has seen such "
                "captions; start from another model, or leave out --start."
            )
        if not any(curriculum.visible_captions()):
            raise InputError("--hold-out hides every caption; hold out rarer words.")
        known = known or caption_vocabulary(curriculum.visible_captions(), settings.captioner.min_count)
        self._lexicon = Lexicon.embedding(known, settings.captioner, curriculum.label_words())
        width = len(next(iter(self._lexicon.vectors.values())))
        if settings.start and width != settings.captioner.embedding:
            raise InputError(
                f"{settings.start}: its embeddings are {settings.captioner.embedding} wide, and the vectors "
                f"{width}; give --captioner.vectors those that it was trained with."
            )
        self.constraints = label_constraints(curriculum, self._lexicon.vocabulary)
        self.unmentioned = curriculum.seldom_named(self.constraints.new)
        if labelled and self.bottom_up:
            self.bottom_up.check(
                texts.id for split in ("train", "val") for texts in source_texts(labelled, split)
            )

    @cached_property
    def start_version(self) -> str | None:
        return file_fingerprint(location(self.settings.start) / WEIGHTS) if self.settings.start else None

    def stages(self) -> list[Stage]:
        settings = self.settings
        xe = self.cross_entropy_stage()
        before = [] if settings.start else [replace(xe, make_step=partial(_xe, xe.make_step))]
        baseline = replace(self.control_stage("baseline", tuple(before)), inputs=self.start_version)
        if settings.table:
            columns = ("features", "labels")
            before.append(
                Stage(
                    "labels",
                    settings.predictor,
                    columns,
                    ("predictor",),
                    (),
                    _predictor,
                    reads="labelled",
                    inputs=list(self.constraints.forms),
                )
            )
            baseline = replace(baseline, pictured_with=(before[-1],))
        ps3 = replace(
            baseline,
            name="ps3",
            settings=(*baseline.settings, "ps3", "rule", "completion"),
            make_step=_ps3,
            second=SecondStream("partial", COLUMNS, settings.ps3.partial_size, completions),
            inputs=[
                self.start_version,
                self.constraints.forms,
                sorted(self.constraints.new),
                self.unmentioned,
            ],
        )
        return [*before, baseline, ps3]

    def facts(self) -> tuple[dict[str, int], list[str]]:
        counts, lines = describe_labels(self._curriculum, self.constraints)
        counts["captioned_images"] = sum(1 for _ in self._curriculum.visible_captions())
        if self._curriculum.hidden:
            lines.append(f"{counts['captioned_images']:,} images keep their captions")
        if self.settings.start:
            lines.append(f"Starting from {self.settings.start}, with its backbone and captioner settings")
        return counts, lines

    def parts(self, data: PreparedData, supplies: Supplies) -> list[tuple[Recipe[Any], Corpus]]:
        corpus = labelled_corpus(self._curriculum, self._lexicon, self.constraints, data, supplies)
        corpus = replace(corpus, unmentioned=self.unmentioned)
        if not self.settings.table:
            return [(self, corpus)]
        (train,) = supplies.features(data.captioned("train"))
        whole = replace(
            corpus, train=train, lexicon=Lexicon.of(data, self.settings.captioner), labelled_val=()
        )
        return [(_AllCaptions(self.settings.model_copy(update={"start": None})), whole), (self, corpus)]

    def more_captions(self, workshop: PS3Workshop, networks: Networks) -> dict[str, dict[str, str]]:
        corpus, model, captions = workshop.corpus, workshop.model(networks), {}
        if corpus.labelled_val:
            captions[_LABELLED] = caption_shards(model, corpus.labelled_val, workshop.collate)
        if self.settings.table:
            completer = replace(workshop.completer(self.settings.search), precision="float32")
            captions["_cbs"] = complete_shards(model, completer, corpus.val, networks.predictor)
            captions["_cbs_true"] = complete_shards(model, completer, corpus.val)
        return captions

    def samples(self, workshop: PS3Workshop, item: Completed) -> list[dict[str, str]]:
        demands = workshop.completer(self.settings.search).demands(item.rows, item.draw)
        return [
            {
                "image": name,
                "mention": str(demand),
                "completion": " ".join(words or ["(cannot be satisfied)"]),
            }
            for name, demand, words in zip(item.rows["id"].to_pylist(), demands, item.captions, strict=True)
        ]


class _AllCaptions(_Scored):
    """The table's upper bound: the baseline, had no caption been hidden."""

    gives_model = False

    def stages(self) -> list[Stage]:
        xe = replace(self.cross_entropy_stage(), name="xe_all")
        return [xe, self.control_stage("all_captions", (xe,))]


def _starting_from(settings: PS3Settings) -> tuple[PS3Settings, Vocabulary]:
    blueprint, vocabulary = read_description(location(str(settings.start)))
    if not blueprint.captioner.tied:
        raise InputError(
            f"{settings.start}: its embeddings are not tied, so its vocabulary cannot grow; "
            "train it with --captioner.tied true."
        )
    # Files may have moved since.
    captioner = blueprint.captioner.model_copy(
        update={"vectors": settings.captioner.vectors or blueprint.captioner.vectors}
    )
    features = blueprint.backbone.features and (settings.backbone.features or blueprint.backbone.features)
    backbone = blueprint.backbone.model_copy(update={"features": features})
    return settings.model_copy(update={"backbone": backbone, "captioner": captioner}), vocabulary


def _by_id(shards: Sequence[Any], name: str) -> dict[str, Any]:
    return dict(zip(column(shards, "id"), column(shards, name), strict=True))


def _control(workshop: PS3Workshop, networks: Networks) -> Step:
    learner = Learner.with_embeddings(networks.captioner, workshop.settings.ps3)
    return CrossEntropyStep(networks.captioner, learner, workshop.autocast, workshop.settings.label_smoothing)


def _xe(make_step: Callable[[Any, Networks], Step], workshop: PS3Workshop, networks: Networks) -> Step:
    """The labels' words stay out of it, or it would learn that they are never right."""
    networks.captioner.spoken = len(workshop.vocabulary) - workshop.corpus.lexicon.added
    return make_step(workshop, networks)


def _ps3(workshop: PS3Workshop, networks: Networks) -> Step:
    settings = workshop.settings
    return PartialStep(
        networks.captioner,
        Learner.with_embeddings(networks.captioner, settings.ps3),
        workshop.autocast,
        workshop.collate,
        settings.label_smoothing,
        settings.ps3.contrast,
        workshop.new_words,
    )


def _predictor(workshop: PS3Workshop, networks: Networks) -> Step:
    learner = Learner.cosine(networks.predictor, workshop.settings.predictor)
    return PredictorStep(networks.predictor, learner, workshop.labels)
