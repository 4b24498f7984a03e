"""The controls of `raycap train`: what each kind of photo added, and which model the user gets."""

from collections.abc import Sequence
from dataclasses import replace

from raycap.engine.job import ModelScores
from raycap.engine.publishing import stored_captions
from raycap.engine.stage import Corpus, Stage
from raycap.engine.validation import LABELLED
from raycap.evaluation.summary import holds_captions
from raycap.files import copy_file, copy_folder
from raycap.methods.finetune import FirstCrossEntropy
from raycap.methods.schedules import Sizes
from raycap.methods.settings import TrainSettings
from raycap.runs.folder import RunFolder

FINAL = "final"
_ALL_PHOTOS = "all_photos"


def with_controls(
    settings: TrainSettings, stages: Sequence[Stage], linked: Corpus | None = None
) -> list[Stage]:
    """The user's model first, and then the same stages without each kind of photo.

    `linked` has a look-up through the bare photos. Its control is the model with the plain look-up.
    """
    plain, model, controls = stages[0].corpus.without_tagger(), _chain(stages, FINAL), []
    kinds = {source.name for stage in stages for source in stage.sources}
    if linked:
        model[-1] = replace(model[-1], corpus=linked)
        name = "no_unlabelled" if "labelled" in kinds else "baseline"
        controls.append(Stage(name, stages[-1].corpus, settings.xe, [], after=(model[-1],), compared=True))
    if {"labelled", "unlabelled"} <= kinds:
        controls += _chain(stages, "no_unlabelled", without=["unlabelled"], like=model)
    if "captioned" in kinds and len(kinds) > 1:
        controls += _chain(stages, "baseline", without=["labelled", "unlabelled"], like=model)
    if settings.start and "captioned" not in kinds:
        controls.append(Stage("baseline", plain, settings.xe, [], compared=True))
    if settings.base:
        controls.append(
            Stage("zero_shot", replace(plain.without_lookup(), start=None), settings.xe, [], compared=True)
        )
    return model if settings.no_control else [*model, *controls]


def _chain(
    stages: Sequence[Stage], name: str, without: Sequence[str] = (), like: Sequence[Stage] = ()
) -> list[Stage]:
    """The stages one after another, less some sources. Those that stay as in `like` are not trained again."""
    chain, after = list[Stage](), tuple[Stage, ...]()
    validation = stages[0].corpus.validation
    sound = validation.quick_part().truth().sound
    for place, stage in enumerate(stages):
        if like and not chain and not any(source.name in without for source in stage.sources):
            after = (like[place],)
            continue
        is_first, is_last = FirstCrossEntropy in map(type, stage.terms), stage is stages[-1]
        # Without a sound F1, validation would see only what the names cost.
        can_choose = bool(sound) if is_first or not validation.forms else "F1" in sound
        own_name = name if is_last else f"{name}_{stage.name}" if like else stage.name
        stage = stage.without(*without, name=own_name, after=after, compared=is_last, keeps_best=can_choose)
        stage = replace(stage, corpus=stage.corpus.without_tagger()) if "labelled" in without else stage
        if stage.terms or is_last:
            chain.append(stage)
            after = (stage,)
    return chain


def conclude(
    settings: TrainSettings, sizes: Sizes, run: RunFolder, corpus: Corpus, scores: ModelScores
) -> tuple[ModelScores, list[str]]:
    truth = corpus.validation.truth()
    # With captions alone the model is its own baseline, and with no caption the base is.
    same = FINAL if sizes.captioned else "zero_shot"
    if "baseline" not in scores and same in scores and not settings.no_control:
        _copy_captions(run, same, "baseline")
        names = [name for name in ("zero_shot", "baseline", FINAL) if name in (*scores, "baseline")]
        scores = {name: scores.get(name, scores[same]) for name in names}
    captions = {name: stored_captions(run, name) for name in scores}

    findings = []
    with_labels = "no_unlabelled" if "no_unlabelled" in scores else FINAL
    for count, kind, before, after in (
        (sizes.captioned, "captioned", "zero_shot", "baseline"),
        (sizes.labelled, "labelled", "baseline", with_labels),
        (sizes.unlabelled, "unlabelled", "no_unlabelled" if sizes.labelled else "baseline", FINAL),
    ):
        if count and before in captions and after in captions:
            change = truth.change(captions[before], captions[after])
            is_clear = " rose " in change or " fell " in change
            verdict = "" if is_clear else " added nothing that validation can show"
            findings.append(f"The {count:,} {kind} photos{verdict}: {change}.")
        elif count and kind == "captioned" and "CIDEr" in scores.get("baseline", ()):
            cider = scores["baseline"]["CIDEr"]
            findings.append(f"The {count:,} captioned photos alone give CIDEr {cider:.2f}.")
        elif count:
            findings.append(f"No control shows what the {count:,} {kind} photos added.")

    best = FINAL
    # The baseline knows none of the names, so only a sound F1 can speak for it.
    for name in ("no_unlabelled", *["baseline"] * ("F1" in truth.sound or not sizes.labelled)):
        is_there = name in scores and run.model(name).exists()
        if is_there and truth.clearly_worse(captions[best], captions[name]):
            best = name
    if best != FINAL:
        findings.append(f"{best} is better beyond noise, so it is the model. The other is {_ALL_PHOTOS}.")
        for source, target in ((FINAL, _ALL_PHOTOS), (best, FINAL)):
            _copy_captions(run, source, target)
            copy_folder(*(run.model(None if name == FINAL else name) for name in (source, target)))
        scores = scores | {FINAL: scores[best], _ALL_PHOTOS: scores[FINAL]}
    return scores, findings + holds_captions(len(corpus.config.offers)) + truth.cautions(captions[best])


def _copy_captions(run: RunFolder, source: str, target: str) -> None:
    for file, suffix in ((run.captions, ""), (run.captions, LABELLED), (run.mentions, "")):
        if file(source + suffix).exists():
            copy_file(file(source + suffix), file(target + suffix))
