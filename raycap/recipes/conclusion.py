"""The end of `raycap train`: what each kind of photo added, and which model the user gets."""

from raycap.engine.job import ModelScores
from raycap.engine.publishing import stored_captions
from raycap.engine.stage import Corpus
from raycap.evaluation.validation import LABELLED, LabelledValidation
from raycap.files import copy_file, writing
from raycap.locations import Location
from raycap.recipes.archive.plan import TrainPlan
from raycap.runs.folder import RunFolder

FINAL = "final"
_ALL_PHOTOS = "all_photos"


def conclude(
    plan: TrainPlan, run: RunFolder, corpus: Corpus, scores: ModelScores
) -> tuple[ModelScores, list[str]]:
    assert isinstance(corpus.validation, LabelledValidation)
    truth, sizes = corpus.validation.truth(), plan.sizes
    # With captions alone the model is its own baseline, and with no caption the base is.
    same = FINAL if sizes.captioned else "zero_shot"
    if "baseline" not in scores and same in scores and not plan.settings.no_control:
        _copy_captions(run, same, "baseline")
        scores = {
            name: scores.get(name, scores[same])
            for name in ("zero_shot", "baseline", FINAL)
            if name in (*scores, "baseline")
        }
    captions = {
        name: {**first, **second} for name in scores for first, second in [stored_captions(run, name)]
    }

    findings = []
    with_labels = "no_unlabelled" if "no_unlabelled" in scores else FINAL
    for count, kind, before, after in (
        (sizes.captioned, "captioned", "zero_shot", "baseline"),
        (sizes.labelled, "labelled", "baseline", with_labels),
        (sizes.unlabelled, "unlabelled", "no_unlabelled" if sizes.labelled else "baseline", FINAL),
    ):
        if count and before in captions and after in captions:
            change = truth.change(captions[before], captions[after])
            verdict = (
                "" if " rose " in change or " fell " in change else " added nothing that validation can show"
            )
            findings.append(f"The {count:,} {kind} photos{verdict}: {change}.")
        elif count and kind == "captioned" and "CIDEr" in scores.get("baseline", ()):
            findings.append(
                f"The {count:,} captioned photos alone give CIDEr {scores['baseline']['CIDEr']:.2f}."
            )
        elif count:
            findings.append(f"No control shows what the {count:,} {kind} photos added.")

    def merit(name: str) -> float:
        return scores[name].get("CIDEr", 0.0) + scores[name].get("F1", 0.0)

    rivals = [name for name in ("no_unlabelled", "baseline") if name in scores and run.model(name).exists()]
    best = max([FINAL, *rivals], key=merit)
    if best != FINAL and ("F1" in scores[FINAL] or not sizes.labelled):
        findings.append(
            f"The control {best} scored higher, so it is the final model. The other is kept as {_ALL_PHOTOS}."
        )
        for source, target in ((FINAL, _ALL_PHOTOS), (best, FINAL)):
            _copy_captions(run, source, target)
            _copy_model(*(run.model(None if name == FINAL else name) for name in (source, target)))
        scores = scores | {FINAL: scores[best], _ALL_PHOTOS: scores[FINAL]}
    return scores, findings + truth.cautions(captions[best])


def _copy_captions(run: RunFolder, source: str, target: str) -> None:
    for file, suffix in ((run.captions, ""), (run.captions, LABELLED), (run.mentions, "")):
        if file(source + suffix).exists():
            copy_file(file(source + suffix), file(target + suffix))


def _copy_model(source: Location, target: Location) -> None:
    with writing(target) as scratch:
        for file in source.iterdir():
            copy_file(file, scratch / file.name)
