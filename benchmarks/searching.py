"""Constrained and plain beam search, in float32."""

from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import textbook
import torch
from subject import IMAGES, Subject
from timing import Line, PeakMemory, agree, duration, faster, in_turns, matrix_peak, seconds
from torch.utils.flop_counter import FlopCounterMode

from raycap.decoding import labels as label_automata
from raycap.decoding.automata import Automaton
from raycap.decoding.labels import Demand, LabelConstraints
from raycap.decoding.search import Found, beam_search
from raycap.decoding.settings import LabelRule, SearchSettings
from raycap.decoding.tables import Tables
from raycap.papers.labels import by_stem, commonest_words
from raycap.text.labels import stem

SEARCH = SearchSettings(beam_size=5, max_words=16)


def paper_constraints(subject: Subject) -> tuple[LabelConstraints, list[list[str]]]:
    """Each image's labels are words of its captions, and any word with a label's stem mentions it."""
    vocabulary, stems = subject.model.vocabulary, by_stem(subject.model.vocabulary.words)
    groups = subject.rows("val")["captions"].to_pylist()
    labels = [
        [word for word in commonest_words([[text] for text in own], 8) if word in vocabulary]
        for own in groups
    ]
    forms = {label: tuple(stems[stem(label)]) for own in labels for label in own}
    return LabelConstraints(forms, frozenset(), LabelRule(require_new=False)), labels


def constrained(subject: Subject) -> Iterator[Line]:
    model, vocabulary, device = subject.model.captioner, subject.model.vocabulary, subject.device
    constraints, labels = paper_constraints(subject)
    demands = [constraints.draw(own, str(image)) for image, own in enumerate(labels)]
    ids = [
        [[vocabulary.ids[word] for word in constraints.forms[label]] for label in own.optional]
        for own in demands
    ]
    dense = textbook.subsets(ids, 2, len(vocabulary), device)
    features = subject.context.collate.regions(subject.rows("val"), "features")

    def build() -> Tables:
        label_automata._automaton.cache_clear()
        label_automata._mention.cache_clear()
        return Tables.of([constraints.automaton(demand) for demand in demands], vocabulary, device)

    tables = build()

    def ours() -> Found:
        return beam_search(model, features, SEARCH, tables)

    def theirs() -> Found:
        return textbook.search(model, features, SEARCH.beam_size, SEARCH.max_words, dense)

    (found, our_bytes, our_work), (expected, their_bytes, their_work) = _watched(ours), _watched(theirs)
    unmerged = Tables.of([_subsets(constraints, demand) for demand in demands], vocabulary, device)
    exact = partial(beam_search, model, features, SEARCH, unmerged)
    agree(torch.allclose(exact().score, expected.score, atol=1e-3), "their constrained captions' scores")
    *times, exact_times = in_turns([ours, theirs, exact], subject.repeats)
    yield faster("Constrained search, the baseline's 8 states", exact_times, times[1], "equal scores")
    same = int((found.ids == expected.ids).all(dim=1).sum())
    gap = float((found.score - expected.score).mean())
    note = f"{same} of {IMAGES} captions are equal; mean log-probability {gap:+.3f}"
    yield faster("Constrained search, the fewest states", *times, note)
    yield Line(
        "... its memory",
        f"{our_bytes / 1e6:.0f} MB",
        f"{their_bytes / 1e6:.0f} MB",
        f"{our_bytes / their_bytes:.2f} of it",
    )
    share = our_work / matrix_peak(device, torch.float32) / median(times[0])
    work = (f"{count / 1e9:.0f} GFLOP" for count in (our_work, their_work))
    yield Line(
        "... its matrix products", *work, f"{our_work / their_work:.2f} of them", f"{share:.0%} of the peak"
    )
    building = [seconds(build) for _ in range(subject.repeats)]
    yield Line(
        "... building its automata",
        duration(building),
        "",
        f"{median(building) / median(times[0]):.1%} of the search",
    )


def _subsets(constraints: LabelConstraints, demand: Demand) -> Automaton:
    """As in the baseline. raycap would merge the four accepting states, and so their beams."""
    groups = [set(constraints.forms[label]) for label in demand.optional]
    words, states = sorted(set().union(*groups)), range(2 ** len(groups))
    found = [0, *(sum(1 << bit for bit, own in enumerate(groups) if word in own) for word in words)]
    return Automaton(
        tuple((word,) for word in words),
        tuple(tuple(state | bits for bits in found) for state in states),
        tuple(state.bit_count() >= demand.needed for state in states),
    )


def plain(subject: Subject) -> Iterator[Line]:
    model, features = (
        subject.model.captioner,
        subject.context.collate.regions(subject.rows("val"), "features"),
    )
    works = [
        lambda: beam_search(model, features, SEARCH),
        lambda: textbook.search(model, features, SEARCH.beam_size, SEARCH.max_words),
    ]
    (found, _, our_work), (expected, _, their_work) = map(_watched, works)
    agree(torch.allclose(found.score, expected.score, atol=1e-3), "their captions' scores")
    same = int((found.ids == expected.ids).all(dim=1).sum())
    note = f"{same} of {IMAGES} captions are equal; {our_work / their_work:.2f} of the matrix products"
    yield faster("Beam search", *in_turns(works, subject.repeats), note)


def _watched(search: Callable[[], Found]) -> tuple[Found, int, int]:
    """The answer, its peak bytes and its operations. This is the warm-up too."""
    with FlopCounterMode(display=False) as work, PeakMemory() as memory:
        found = search()
    return found, memory.peak, work.get_total_flops()
