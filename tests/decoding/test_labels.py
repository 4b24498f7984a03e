from hypothesis import given
from hypothesis import strategies as st

from raycap.decoding.labels import LabelConstraints
from raycap.decoding.settings import LabelRule

FORMS = {
    "dog": ("dog", "dogs"),
    "hot dog": ("hot dog",),
    "ball": ("ball",),
    "cup": ("cup",),
    "zebra": ("zebra", "zebras"),
    "bus": ("bus",),
}
NEW = frozenset({"zebra", "bus"})
PAPER = LabelRule(require_new=False, forbid_absent=False)
labels = st.lists(st.sampled_from([*FORMS, "unsayable"]), unique=True)
captions = st.lists(st.sampled_from(["a", "dog", "dogs", "hot", "ball", "cup", "zebras", "bus"]), max_size=7)


def named(words):
    text = f" {' '.join(words)} "
    return {label for label, forms in FORMS.items() if any(f" {form} " in text for form in forms)}


@given(labels, st.lists(captions, min_size=8, max_size=8), st.text(max_size=2))
def test_the_papers_rule_asks_for_two_of_three_labels(own, texts, seed):
    constraints = LabelConstraints(FORMS, NEW, PAPER)
    demand, usable = constraints.draw(own, seed), FORMS.keys() & own
    assert set(demand.optional) <= usable and len(demand.optional) == min(3, len(usable))
    for words in texts:
        expected = len(named(words) & set(demand.optional)) >= min(2, len(usable))
        assert constraints.automaton(demand).accepts(words) == expected


@given(labels, st.lists(captions, min_size=8, max_size=8), st.text(max_size=2))
def test_the_default_rule_asks_for_a_new_label_and_forbids_the_absent_ones(own, texts, seed):
    constraints = LabelConstraints(FORMS, NEW, LabelRule(mentioned=2))
    demand = constraints.draw(own, seed)
    assert set(demand.required) <= NEW & set(own) and bool(demand.required) == bool(NEW & set(own))
    for words in texts:
        said, others = named(words), min(2 - len(demand.required), len(demand.optional))
        expected = said >= set(demand.required) and len(said & set(demand.optional)) >= others
        assert constraints.automaton(demand).accepts(words) == (expected and said & NEW <= set(own))


def test_two_of_three_takes_five_states_and_draws_vary_with_the_seed_alone():
    constraints, own = LabelConstraints(FORMS, NEW, PAPER), ["dog", "ball", "cup", "bus"]
    assert constraints.automaton(constraints.draw(own, "1")).states == 5
    assert constraints.draw(own, "1") == constraints.draw(own[::-1], "1")
    assert len({constraints.draw(own, str(seed)) for seed in range(40)}) == 4
