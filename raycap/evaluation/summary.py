"""The scores in plain words, beside anchors that a reader can judge."""

import re
from collections import Counter
from collections.abc import Mapping
from itertools import islice
from statistics import fmean

from raycap.evaluation.truth import Truth
from raycap.text.labels import Texts

_CANDIDATES, _TRIED_ON = 20, 200
_MEANINGS = {
    "CIDEr": "Words and phrases shared with the references, the rare ones counting most. From 0 to 10.",
    r"Bleu_\d": "The share of the caption's runs of up to that many words that a reference has. From 0 to 1.",
    "ROUGE_L": "The longest sequence of words shared with a reference, over their lengths. From 0 to 1.",
    "METEOR": "Words shared with a reference, counting stems and synonyms. From 0 to 1.",
    "SPICE": "Objects, qualities and relations shared with the references. From 0 to 1.",
    "F1": "For each label, how well captions name it where it is and only there; the mean. From 0 to 1.",
    "named": "The share of the photos' labels that their captions name.",
    "named_twice": "The share of the photos' labels that their captions name more than once. Best at 0.",
    "right_names": "The share of labelled photos whose caption has their names and no other.",
    "wrong_names": "The share of labelled photos whose caption has a name that is not theirs. Best at 0.",
    "stray_names": "The share of other photos that get a name which their references lack. Best at 0.",
    "distinct_captions": "The share of the captions that differ. Near 0, the model says the same of all.",
    "dangling_endings": "The share of the captions that end in a word such as “a” or “of”. Best at 0.",
    ".*_out": "The same score, on the photos that show a new object.",
    ".*_in": "The same score, on the photos that show no new object.",
    "colour_and_shape": "The share of the captions that name the right colour and shape, and no others.",
    "alpha": "How far a drawing is from its photo. Lower is better.",
    "IS_.*": "How clearly and how variously that network classifies the drawings. Higher is better.",
    "FID_.*": "How far the drawings are from the photos, as that network sees them. Lower is better.",
    "R_precision": "The share of drawings that are nearer to their caption than to 99 others.",
    "R_precision_photos": "The same for the photos: what perfect drawings would get.",
    "drawn_colour": "The share of drawings that have the colour that was asked for.",
}


def meaning_of(score: str) -> str:
    return next((text for pattern, text in _MEANINGS.items() if re.fullmatch(pattern, score)), "")


def summary(model: str, truth: Truth, captions: Mapping[str, str]) -> list[str]:
    """Which model, how many photos, and how good."""
    lines = [f"{model} captioned {_photos(len(captions))}."]
    if truth.references:
        lines.append(_beside_anchors(fmean(truth.ciders(captions).values()), truth.references))
    shown = [tuple(own) for labels in truth.labels.values() if (own := sorted(truth.forms.keys() & labels))]
    if shown:
        values, commonest = truth.scores(captions).values, max(Counter(shown).values()) / len(shown)
        lines.append(
            f"Of {_photos(len(shown))} with a label, {values['right_names']:.0%} get their names and no "
            f"other, and {values['wrong_names']:.0%} a wrong one. The commonest name for all would be "
            f"right for {commonest:.0%}."
        )
    return lines


def against_look_up(truth: Truth, looked_up: Mapping[str, str], captions: Mapping[str, str]) -> str:
    change = Truth(truth.references, {}, {}).change(looked_up, captions)
    verdict = "beats" if " rose " in change else "is not shown to be better than"
    return f"The model {verdict} the look-up, which repeats what you wrote for similar photos: {change}."


def holds_captions(count: int) -> list[str]:
    return [f"The model holds {count:,} of your captions, which anybody who gets it can read."] * bool(count)


def _beside_anchors(cider: float, references: Texts) -> str:
    line = f"On {_photos(len(references))} with a reference caption, its CIDEr is {cider:.2f}."
    if len(references) < 2:
        return f"{line} One photo cannot show how good that is."
    text, constant = _constant(references)
    verdict = "beats" if round(cider, 2) > round(constant, 2) else "is no better than"
    line += f" That {verdict} one caption for all photos: “{text}” scores {constant:.2f}."
    several = {name: own for name, own in references.items() if len(own) > 1}
    if 2 * len(several) > len(references):
        first, others = (
            {name: own[0] for name, own in several.items()},
            {name: own[1:] for name, own in several.items()},
        )
        return f"{line} One reference scores {fmean(_ciders(others, first).values()):.2f} against the others."
    copied = _ciders(references, {name: own[0] for name, own in references.items()})
    return f"{line} A copy of the reference would score {fmean(copied.values()):.2f}."


def _constant(references: Texts) -> tuple[str, float]:
    """The one of a few references that fits the other photos best, and its score on those."""

    def score(source: str, photos: Texts) -> float:
        each = _ciders(photos, dict.fromkeys(photos, references[source][0]))
        return fmean(value for name, value in each.items() if name != source)

    some = dict(islice(references.items(), _TRIED_ON))
    best = max(islice(references, _CANDIDATES), key=lambda source: score(source, some))
    return references[best][0], score(best, references)


def _ciders(references: Texts, captions: Mapping[str, str]) -> dict[str, float]:
    return Truth(references, {}, {}).ciders(captions)


def _photos(count: int) -> str:
    return f"{count:,} photo{'s' * (count != 1)}"
