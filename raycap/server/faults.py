"""Why a caption breaks its constraints, in words for the model and for the user.

The automaton that guides a base's search decides. It is asked about one constraint at a time for the reasons.
"""

from collections.abc import Iterable
from dataclasses import replace
from itertools import chain

from raycap.decoding.caption_constraints import Constraints
from raycap.decoding.form import breaks_off
from raycap.decoding.text_automaton import text_automaton
from raycap.text.phrases import WORD, finder, folded, holds


def faults_of(text: str, constraints: Constraints) -> list[str]:
    """Each goes on from "it". There are none if the caption is accepted."""
    if not WORD.search(text):
        return ["is empty"]
    automaton = text_automaton(constraints)
    if automaton.read(text).is_finished:
        return []

    faults = []
    if missing := automaton.missing(text):
        faults.append(f"lacks {quoted(phrases[0] for phrases in missing)}")
    if unwanted := _unwanted_phrases(text, constraints):
        faults.append(f"must not have {quoted(unwanted)}")
    for name in constraints.names:
        if holds(text, name) and not _accepts(Constraints(names=(name,)), text):
            faults.append(f"has {quoted(name[:1])} more than once")
    if not _accepts(Constraints(pattern=constraints.pattern), text):
        faults.append("does not match the pattern")
    if constraints.max_characters is not None and len(text) > constraints.max_characters:
        faults.append(f"has {len(text)} characters, over {constraints.max_characters}")
    if constraints.form and not automaton.has_its_form(text):
        with_any_number = replace(constraints, form=constraints.form.model_copy(update={"numbers": None}))
        is_for_a_number = text_automaton(with_any_number).has_its_form(text)
        faults.append(
            "has a number that was not given" if is_for_a_number else "has Markdown or a repetition"
        )
    if constraints.form and breaks_off(text):
        faults.append("breaks off")
    return faults or ["does not keep to the instruction"]


def quoted(phrases: Iterable[str]) -> str:
    return ", ".join(f'"{phrase}"' for phrase in phrases)


def _accepts(constraints: Constraints, text: str) -> bool:
    return text_automaton(constraints).read(text).is_accepted


def _unwanted_phrases(text: str, constraints: Constraints) -> list[str]:
    """A barred phrase may stand inside a required one."""
    required = frozenset(map(folded, chain(*constraints.must, *constraints.names)))
    barred = set(finder(constraints.barred | required).findall(folded(text))) - required
    return sorted(barred.union(finder(frozenset(constraints.never)).findall(folded(text))))
