"""Turbo learning: pre-train both models, then train them on in the loop, beside a control."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from raycap.data.record import Record, Records
from raycap.data.shards import Shards
from raycap.engine.features import NOTHING_READABLE, FeatureCache
from raycap.engine.job import Conclusion, Experiment, Job, ModelScores
from raycap.engine.loop import Loss
from raycap.engine.model import Batch, Context, Networks
from raycap.engine.settings import Schedule
from raycap.engine.stage import Source, Stage
from raycap.errors import InputError, Say
from raycap.lstm.backbone import check_network
from raycap.lstm.recipe import checked_drawing_models, reranker_data, xe_stage
from raycap.lstm.spec import LstmSpec
from raycap.methods.cross_entropy import CrossEntropy
from raycap.methods.diffusion import DrawingModels
from raycap.methods.pseudo_labels import PseudoLabels
from raycap.methods.reranker import RerankerData, first_with_captions
from raycap.methods.self_critical import CaptionObjective
from raycap.methods.settings import RewardSettings
from raycap.papers.attngan import Adversarial, NewGan
from raycap.papers.damsm import Matching, NewDamsm
from raycap.papers.drawings import Drawings
from raycap.papers.equations import ALPHA_COLUMNS
from raycap.papers.features import DrawingBatch
from raycap.papers.judges import JudgeData, NewJudgeWeights
from raycap.papers.models import StoredPhotos, paper_job
from raycap.papers.reading import PaperPlan
from raycap.papers.settings import LoopSettings, TurboSettings
from raycap.papers.turbo_step import ClosedLoop
from raycap.papers.validation import PaperValidation
from raycap.runs.folder import RunFolder
from raycap.tagging.siglip import ImageEmbeddings, checked_both_sides

_TEXT_COLUMNS = ("id", "captions", "labels")
_FEWEST_HELD_OUT = 16
"""Fewer photos could not show even a good judge to be better than luck."""
_MOST_HELD_OUT = 150


def job(plan: PaperPlan[TurboSettings], say: Say) -> Job:
    settings = plan.settings
    captioned, unlabelled = _split_off_unlabelled(plan)
    if settings.paints:
        for name in (settings.judging.classifier or settings.backbone.name, settings.judging.judge):
            check_network(name, settings.backbone.pretrained, classifies=True)
        text_model = settings.judges.text
        drawing = DrawingModels(checked_both_sides(text_model, "--judges.text") if text_model else None, None)
    else:
        drawing = checked_drawing_models(settings.draws, settings)

    kept = f"{len(captioned):,} images keep their captions"
    if unlabelled:
        say(f"{kept}, and {len(unlabelled):,} are unlabelled. The control lacks those")
    else:
        say(f"{kept}, so the control has no loop")

    prepare = partial(_prepare, plan, drawing, captioned, unlabelled)
    what_it_adds = f"{len(unlabelled):,} unlabelled photos" if unlabelled else "loop"
    turbo_job = paper_job("turbo", plan, prepare, result="turbo", control="baseline")
    return replace(turbo_job, conclude=partial(_conclude, what_it_adds))


def _split_off_unlabelled(plan: PaperPlan[TurboSettings]) -> tuple[list[Record], list[Record]]:
    """With --captioned the first images keep their captions. Being shuffled, they are a random sample."""
    settings = plan.settings
    captioned = plan.table.captioned("train")
    if (settings.captioned or 0) > len(captioned):
        raise InputError(f"--captioned: only {len(captioned)} images have captions; lower it.")
    captioned = captioned[: settings.captioned]

    unlabelled = []
    if settings.takes_bare:
        keys = {photo.key for photo in captioned}
        others = (photo for photo in plan.table.of_split("train") if photo.key not in keys)
        unlabelled = [replace(photo, captions=(), labels=()) for photo in others]
    if not unlabelled and (settings.captioned or settings.unlabelled or not settings.paints):
        raise InputError("No image is left unlabelled; lower --captioned, or give --unlabelled other photos.")
    return captioned, unlabelled


def _prepare(
    plan: PaperPlan[TurboSettings],
    drawing: DrawingModels,
    captioned: Records,
    unlabelled: Records,
    cache: FeatureCache,
) -> Experiment:
    settings = plan.settings
    photos = StoredPhotos.of(plan, [*captioned, *unlabelled], cache)
    with_captions = photos.captioned(captioned)
    validation = photos.validation(plan.table.captioned("val"))
    without_captions = photos.store.shards(unlabelled)
    if unlabelled and not without_captions:
        raise InputError(NOTHING_READABLE)

    model = photos.model(with_captions)
    assert isinstance(model, LstmSpec)
    if settings.paints:
        held_out = _held_out_count(settings, captioned)
        judges = _judges(settings, drawing, photos, captioned, unlabelled, held_out, cache)
        for_pre_training = photos.captioned(captioned[held_out:])
        stages = with_attngan(
            settings, model, validation, judges, for_pre_training, with_captions, without_captions
        )
    else:
        reranker = reranker_data(
            model, drawing, photos.extractor, captioned, unlabelled, settings.picks.jury, cache
        )
        stages = with_frozen_drawing(settings, model, reranker, with_captions, without_captions)
    return photos.experiment(stages, validation, captioned)


def _held_out_count(settings: TurboSettings, captioned: Records) -> int:
    """How many of the first captioned photos join in only in the loop, having measured its judges."""
    count = min(int(settings.judges.held_out * len(captioned)), _MOST_HELD_OUT)
    return count if count >= _FEWEST_HELD_OUT else 0


def _judges(
    settings: TurboSettings,
    drawing: DrawingModels,
    photos: StoredPhotos,
    captioned: Records,
    unlabelled: Records,
    held_out: int,
    cache: FeatureCache,
) -> JudgeData:
    def readable(records: Records) -> list[Record]:
        return [photo for photo in records if photos.store.key(photo) in photos.store.places]

    measuring = readable(captioned[:held_out])
    most_captions = max(settings.picks.jury, sum(len(photo.captions) for photo in measuring))
    voters = photos.store.shards(first_with_captions(readable(captioned), most_captions))
    siglip = None
    if drawing.siglip:
        embedder = ImageEmbeddings(drawing.siglip, settings.precision, settings.judges.size)
        both_kinds = [readable(captioned), readable(unlabelled)]
        siglip = RerankerData.prepare(cache, embedder, both_kinds[0], most_captions, both_kinds)
    return JudgeData(voters, len(measuring), settings.judges.drawings, siglip)


def with_frozen_drawing(
    settings: TurboSettings, model: LstmSpec, reranker: RerankerData, captioned: Shards, unlabelled: Shards
) -> list[Stage]:
    xe = xe_stage(settings, model, captioned)
    source = Source("captioned", captioned, settings.turbo.batch_size, model.columns)
    loop = PseudoLabels(source, _unlabelled_source(settings, source, unlabelled), settings.picks, reranker)
    turbo = Stage("turbo", model, settings.turbo, [loop], after=(xe,), compared=True)
    return [xe, turbo.without("unlabelled", name="baseline"), turbo]


def with_attngan(
    settings: TurboSettings,
    model: LstmSpec,
    validation: PaperValidation,
    judges: JudgeData,
    for_pre_training: Shards,
    captioned: Shards,
    unlabelled: Shards = (),
) -> list[Stage]:
    def captions(schedule: Schedule, *columns: str, shards: Shards = for_pre_training) -> Source:
        return Source("captioned", shards, schedule.batch_size, (*_TEXT_COLUMNS, *dict.fromkeys(columns)))

    # Pre-train the captioner.
    at_both_sizes = captions(settings.xe, "features", "small_features")
    xe = Stage(
        "xe", model, settings.xe, [TwoSizes(at_both_sizes, settings.label_smoothing, settings.shrunk_share)]
    )

    # Pre-train DAMSM. How the generator weighs its loss must not decide this stage's identity.
    matching_alone = settings.matching.model_copy(update={"every": 1, "weight": 1.0})
    matching = Matching(captions(settings.damsm, "small_regions"), matching_alone)
    damsm = Stage(
        "damsm", model, settings.damsm, [matching], {"damsm": NewDamsm(settings.text_encoder, model.channels)}
    )

    # Pre-train the GAN.
    pictures = captions(settings.gan, "small_pixels")
    adversarial = Adversarial(pictures, settings.gan.learning_rate, settings.adversarial, settings.matching)
    review = Drawings(validation, settings.judging.judge)
    new_gan = {"gan": NewGan(settings.drawing, settings.text_encoder.width)}
    gan = Stage(
        "gan", model, settings.gan, [adversarial], new_gan, after=(damsm,), judged_with=(xe,), review=review
    )

    # Close the loop. It has a drawing's regions at every update, so its control must use them as often.
    columns = ("features", "small_features", "small_pixels", "small_regions", ALPHA_COLUMNS[settings.alpha])
    source = captions(settings.turbo, *columns, shards=captioned)
    closed = ClosedLoop(
        source,
        _unlabelled_source(settings, source, unlabelled),
        settings.picks,
        judges,
        CaptionObjective(settings.part(RewardSettings), settings.label_smoothing, captioned),
        settings.part(LoopSettings),
        settings.turbo,
        replace(
            adversarial,
            learning_rate=settings.turbo.drawing_learning_rate,
            matching=settings.matching.model_copy(update={"every": 1}),
        ),
    )
    both_models: dict[str, Any] = {**xe.trains, **damsm.trains, **new_gan, "judges": NewJudgeWeights()}
    turbo = Stage(
        "turbo", model, settings.turbo, [closed], both_models, (xe, damsm, gan), compared=True, review=review
    )
    if unlabelled:
        control = closed.without("unlabelled")
    else:
        control = replace(closed, judges=None, opened=settings.control or "reward")
    return [xe, damsm, gan, replace(turbo, name="baseline", terms=[control]), turbo]


def _unlabelled_source(settings: TurboSettings, captioned: Source, unlabelled: Shards) -> Source | None:
    batch_size = settings.turbo.unlabelled_ratio * captioned.batch_size
    return Source("unlabelled", unlabelled, batch_size, captioned.columns) if unlabelled else None


def _conclude(what_it_adds: str, run: RunFolder, experiment: Experiment, scores: ModelScores) -> Conclusion:
    comparison = experiment.validation.evaluator().compare(
        run.read_captions("baseline"), run.read_captions("turbo")
    )
    return Conclusion(scores, [f"With the {what_it_adds}, {comparison}."])


@dataclass(frozen=True)
class TwoSizes(CrossEntropy):
    """Some photos are seen at a drawing's size, to get the captioner ready for the loop's left step."""

    kind = "cross-entropy at two sizes"
    shrunk_share: float

    def bind(self, context: Context, networks: Networks) -> Callable[[Batch], Loss]:
        cross_entropy = super().bind(context, networks)

        def loss(batch: Batch) -> Loss:
            assert isinstance(batch, DrawingBatch)
            is_shrunk = torch.rand_like(batch.features[:, :1, :1]) < self.shrunk_share
            features = torch.where(is_shrunk, batch.small_features, batch.features)
            return cross_entropy(replace(batch, features=features))

        return loss if self.shrunk_share else cross_entropy
