"""The controls of `raycap train`: what each kind of photo added, and which model the user gets."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from raycap.data.record import Records
from raycap.data.store import Store
from raycap.engine.features import FeatureCache
from raycap.engine.job import Conclusion, Experiment, Job, ModelScores
from raycap.engine.model import ModelSpec
from raycap.engine.stage import Stage
from raycap.engine.validation import Validation
from raycap.evaluation.evaluator import Captions, Evaluator
from raycap.files import copy_file, copy_folder
from raycap.methods.plan import TrainPlan
from raycap.methods.settings import TrainSettings
from raycap.methods.sizes import Sizes
from raycap.models.features import embeddings_by_id, read_embeddings
from raycap.runs.folder import LABELLED, TUNING, ZERO_SHOT, RunFolder
from raycap.tagging.retrieval import MOST_CAPTIONED, RetrievalBaseline

FINAL = "final"
BASELINE = "baseline"
"""The same start and updates, with the captions alone."""
NO_UNLABELLED = "no_unlabelled"
"""The same, with captions and labels."""
COPYING = "copying"
"""The full model, with a retrieval prior that all but repeats the look-up."""
_ALL_PHOTOS = "all_photos"
"""The full model, where a control took its place."""
_NO_SCORE = (
    "There is no score, since every photo taught. To get one, caption or label about 50 other photos, "
    "and run `raycap evaluate RUN PHOTOS`."
)


def train_job(plan: TrainPlan, prepare: Callable[[FeatureCache], Experiment]) -> Job:
    """The job of either recipe, whose last stage is `FINAL`."""
    settings, sizes = plan.settings, plan.sizes
    has_baseline = sizes.captioned and (sizes.labelled or sizes.unlabelled) and not settings.no_control
    return Job(
        "train",
        settings,
        plan.table,
        prepare,
        result=FINAL,
        control=BASELINE if has_baseline else FINAL,
        trained_on=plan.training,
        sized=plan.sized,
        order=(ZERO_SHOT, BASELINE, NO_UNLABELLED, COPYING, FINAL),
        counts={
            "captioned_images": sizes.captioned,
            "labelled_images": sizes.labelled,
            "unlabelled_images": sizes.unlabelled,
        },
        conclude=partial(conclude, settings, sizes),
    )


def in_sequence(stages: Sequence[Stage], validation: Validation) -> list[Stage]:
    """The user's model: each stage starts from the one before it, and the last is `FINAL`."""
    reliable = validation.quick_part().evaluator().reliable_scores
    sequence: list[Stage] = []
    for stage in stages:
        # Teaching names lowers CIDEr a little. By CIDEr alone, the weights that learnt no names would win.
        comes_before_labels = not sequence and _source_names([stage]) == {"captioned"}
        keeps_best = bool(reliable) if comes_before_labels or not validation.forms else "F1" in reliable
        is_last = stage is stages[-1]
        sequence.append(
            replace(
                stage,
                name=FINAL if is_last else stage.name,
                after=tuple(sequence[-1:]),
                compared=is_last,
                keeps_best=keeps_best,
            )
        )
    return sequence


def control_stages(settings: TrainSettings, sequence: Sequence[Stage], untaught: ModelSpec) -> list[Stage]:
    """The user's stages again without each kind of photo. The baseline trains the model `untaught`."""
    sources = _source_names(sequence)
    controls = []
    if {"labelled", "unlabelled"} <= sources:
        controls += _ablation(sequence, NO_UNLABELLED, without=["unlabelled"], model=sequence[-1].model)
    if "captioned" in sources and len(sources) > 1:
        controls += _ablation(sequence, BASELINE, without=["labelled", "unlabelled"], model=untaught)
    if settings.start and "captioned" not in sources:
        controls.append(Stage(BASELINE, untaught, settings.xe, terms=[], compared=True))
    return controls


def _ablation(sequence: Sequence[Stage], name: str, without: Sequence[str], model: ModelSpec) -> list[Stage]:
    """The stages less some sources. The first ones that have none of these are not trained again."""
    shared = 0
    while _source_names([sequence[shared]]).isdisjoint(without):
        shared += 1

    previous = tuple(sequence[:shared][-1:])
    ablated = []
    for stage in sequence[shared:]:
        is_last = stage is sequence[-1]
        stage_name = name if is_last else f"{name}_{stage.name}"
        stage = stage.without(*without, name=stage_name, model=model, after=previous)
        if stage.terms or is_last:
            ablated.append(stage)
            previous = (stage,)
    return ablated


def _source_names(stages: Sequence[Stage]) -> set[str]:
    return {source.name for stage in stages for source in stage.sources}


def with_retrieval_baseline(
    experiment: Experiment, captioned: Records, validation: Records, store: Store, channels: int | None = None
) -> Experiment:
    """`store` has the photos' embeddings, or with `channels` their features."""
    photos = [photo for photo in captioned[:MOST_CAPTIONED] if store.key(photo) in store.places]
    if not photos:
        return experiment
    embeddings = read_embeddings(store.shards(photos), channels)
    return experiment._replace(
        retrieval=RetrievalBaseline.fit([photo.captions for photo in photos], embeddings),
        retrieval_queries=embeddings_by_id(store.shards(validation), channels),
    )


def conclude(
    settings: TrainSettings, sizes: Sizes, run: RunFolder, experiment: Experiment, scores: ModelScores
) -> Conclusion:
    """Says what each kind of photo added. A control that is better beyond noise becomes the user's model."""
    if BASELINE not in scores and not settings.no_control:
        # With captions alone the model is its own baseline, and with no caption the base is.
        scores = _with_baseline_copied(run, scores, FINAL if sizes.captioned else ZERO_SHOT)

    evaluator = experiment.validation.evaluator()
    captions = {name: run.read_captions(name) for name in scores}
    findings = _what_each_kind_added(sizes, evaluator, captions, scores) if captions[FINAL] else [_NO_SCORE]

    best = _best_model(sizes, experiment.validation, scores, run)
    if best != FINAL:
        findings.append(f"{best} is better beyond noise, so it is the model. The other is {_ALL_PHOTOS}.")
        _copy_captions(run, FINAL, _ALL_PHOTOS)
        copy_folder(run.model(), run.model(_ALL_PHOTOS))
        _copy_captions(run, best, FINAL)
        copy_folder(run.model(best), run.model())
        scores = scores | {FINAL: scores[best], _ALL_PHOTOS: scores[FINAL]}

    findings += experiment.stage(FINAL).model.config.privacy_notes()
    return Conclusion(scores, findings + evaluator.cautions(captions[best]))


def _with_baseline_copied(run: RunFolder, scores: ModelScores, source: str) -> ModelScores:
    if source not in scores:
        return scores
    _copy_captions(run, source, BASELINE)
    scores = scores | {BASELINE: scores[source]}
    return {name: scores[name] for name in (ZERO_SHOT, BASELINE, COPYING, FINAL) if name in scores}


def _what_each_kind_added(
    sizes: Sizes, evaluator: Evaluator, captions: Mapping[str, Captions], scores: ModelScores
) -> list[str]:
    with_labels = NO_UNLABELLED if NO_UNLABELLED in scores else FINAL
    without_unlabelled = NO_UNLABELLED if sizes.labelled else BASELINE
    comparisons = (
        ("captioned", sizes.captioned, ZERO_SHOT, BASELINE),
        ("labelled", sizes.labelled, BASELINE, with_labels),
        ("unlabelled", sizes.unlabelled, without_unlabelled, FINAL),
    )
    findings = []
    for kind, count, before, after in comparisons:
        if not count:
            continue
        photos = f"{count:,} {kind} photos"
        if before in captions and after in captions:
            comparison = evaluator.compare(captions[before], captions[after])
            caveat = "" if comparison.is_beyond_noise else " added nothing that validation can show"
            findings.append(f"The {photos}{caveat}: {comparison}.")
        elif kind == "captioned" and "CIDEr" in scores.get(BASELINE, ()):
            findings.append(f"The {photos} alone give CIDEr {scores[BASELINE]['CIDEr']:.2f}.")
        else:
            findings.append(f"No control shows what the {photos} added.")
    return findings


def _best_model(sizes: Sizes, validation: Validation, scores: ModelScores, run: RunFolder) -> str:
    """On the tuning photos."""
    evaluator = validation.tuning_part().evaluator()
    captions = {name: validation.tuning_captions(run, name) for name in scores}
    rivals = [NO_UNLABELLED, COPYING]
    # The baseline knows none of the names, so only a reliable F1 can speak for it.
    if "F1" in evaluator.reliable_scores or not sizes.labelled:
        rivals.append(BASELINE)

    best = FINAL
    for name in rivals:
        is_there = name in captions and run.model(name).exists()
        if is_there and evaluator.is_clearly_worse(captions[best], than=captions[name]):
            best = name
    return best


def _copy_captions(run: RunFolder, source: str, target: str) -> None:
    endings = ("", LABELLED, TUNING, TUNING + LABELLED)
    pairs = [(run.captions(source + ending), run.captions(target + ending)) for ending in endings]
    pairs.append((run.mentions(source), run.mentions(target)))
    for source_file, target_file in pairs:
        if source_file.exists():
            copy_file(source_file, target_file)
