"""The tagger on made-up embeddings, and the automata of its verdicts."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from raycap.decoding.guide import Guide
from raycap.decoding.rules import CaptionRules
from raycap.models.naming import Name, Naming, Verdict
from raycap.models.settings import BackboneSettings
from raycap.models.tagger import SHARPNESS, Example, Tagger, _threshold
from raycap.text.forms import WordForms
from raycap.text.style import Style

PEAR = ("pear", "pears")
NAMING = Naming(
    encoder=BackboneSettings(),
    names={
        "anjou": Name(label="Anjou", phrases=("Anjou",), kind=PEAR, is_opaque=True),
        "conference": Name(
            label="Conference", phrases=("Conference",), kind=PEAR, is_opaque=True, instead=("lime", "limes")
        ),
        "beagle": Name(label="beagle", phrases=("beagle", "beagles"), kind=("dog", "dogs")),
        "box": Name(label="box", phrases=("box",), is_ordinary=True),
    },
)
CENTRES = dict(zip([*NAMING.names, "other", "unseen"], torch.eye(32), strict=False))
CENTRES["conference"] = F.normalize(CENTRES["conference"] + 1.2 * CENTRES["anjou"], dim=0)
NO_TEXTS = F.pad(torch.zeros(4, 32), (0, 1), value=-20)


def photos(*keys, count=1):
    return F.normalize(sum(CENTRES[key] for key in keys) + 0.04 * torch.randn(count, 32)).half()


def examples(**counts):
    every = ((key, one) for key, count in counts.items() for one in photos(key, count=count))
    return [Example(one, (key,) * (key in NAMING.names)) for key, one in every]


def test_scores_and_threshold_are_those_of_a_regression_that_is_solved_again_without_each_photo():
    texts, given = torch.randn(4, 33), examples(anjou=5, conference=4, beagle=2, other=6)
    tagger = Tagger.fit(NAMING, texts, given)[0]
    seen = F.normalize(torch.stack([one.embedding for one in given]).double()).numpy()
    shows = np.array([[key in one.names for key in NAMING.names] for one in given])

    def predicted(photo, rows):
        def prior(own):
            odds = np.exp(own @ texts[:, :-1].numpy().T + texts[:, -1].numpy())
            return tagger.trust.numpy() * odds / (1 + odds.sum(axis=-1, keepdims=True))

        kernel = np.exp(SHARPNESS * (seen[rows] @ seen[rows].T - 1)) + 0.01 * np.eye(len(rows))
        weights = np.linalg.solve(kernel, shows[rows] - prior(seen[rows]))
        return prior(photo) + np.exp(SHARPNESS * (photo @ seen[rows].T - 1)) @ weights

    new, every = F.normalize(photos("anjou", "beagle", count=3).double()), np.arange(len(given))
    np.testing.assert_allclose(tagger(new), predicted(new.numpy(), every), atol=1e-5)
    left_out = np.stack([predicted(seen[row], every[every != row]) for row in every])
    assert tagger.threshold == pytest.approx(_threshold(torch.tensor(left_out), torch.tensor(shows)))


def test_the_threshold_follows_the_named_photos_and_stays_above_the_others():
    shows = torch.tensor([[True]] * 20 + [[False]] * 20)
    scores = {(0.5, 0.0): 0.45, (0.4, 0.0): 0.36, (0.4, 0.5): 0.5, (0.1, 0.0): 0.3, (1.0, 0.0): 0.55}
    for (named, other), expected in scores.items():
        assert _threshold(torch.where(shows, named, other), shows) == pytest.approx(expected)


def test_a_photo_gets_its_name_its_kind_or_nothing_and_one_photo_keeps_a_name():
    tagger, naming = Tagger.fit(NAMING, NO_TEXTS, examples(anjou=9, conference=9, beagle=1, other=9))
    seen = [photos("anjou"), photos("beagle"), photos("other"), photos("unseen")]
    assert tagger.verdicts(torch.cat(seen), naming) == [
        Verdict(("anjou",)),
        Verdict(("beagle",)),
        Verdict(),
        Verdict(),
    ]
    between = torch.stack([one.embedding for one in tagger.examples(naming.names)[:18]]).mean(dim=0)[None]
    assert tagger.verdicts(between, naming) == [Verdict(kind=PEAR)]
    assert [key for key, name in naming.names.items() if name.needs_photos] == ["beagle"]


def test_a_photo_gets_several_names_where_the_examples_have_several():
    both = [Example(one, ("anjou", "beagle")) for one in photos("anjou", "beagle", count=5)]
    tagger, naming = Tagger.fit(NAMING, NO_TEXTS, examples(anjou=5, beagle=5) + both)
    found = tagger.verdicts(torch.cat([photos("anjou", "beagle"), photos("beagle")]), naming)
    assert [sorted(one.names) for one in found] == [["anjou", "beagle"], ["beagle"]]


def test_a_name_with_no_photo_is_found_by_its_text():
    texts = F.pad(20 * torch.eye(32)[:4], (0, 1), value=-10)
    for given in ([], examples(anjou=5, other=5)):
        tagger, naming = Tagger.fit(NAMING, texts, given)
        found = tagger.verdicts(torch.cat([photos("beagle"), photos("unseen")]), naming)
        assert found == [Verdict(("beagle",)), Verdict()]


@pytest.mark.parametrize(
    ("verdict", "text", "is_right"),
    [
        (Verdict(("conference",)), "Conference pears in a box. They are green.", True),
        (Verdict(("conference",)), "A Conference pear in a hand. It is green.", True),
        (Verdict(("conference",)), "Conference in a box. It is green.", False),
        (Verdict(("conference",)), "A shelf of Conference pears. They are green.", False),
        (Verdict(("conference",)), "Conference pears, next to pears. They are green.", False),
        (Verdict(("conference",)), "Conference pears in a box. The limes are green.", False),
        (Verdict(("conference",)), "Conference pears near Anjou. They are green.", False),
        (Verdict(("conference",)), "Conference pears in a box.", False),
        (Verdict(("anjou",)), "An Anjou pear. It is green.", True),
        (Verdict(("anjou",)), "A Anjou pear. It is green.", False),
        (Verdict(("beagle",)), "A beagle runs. It is brown.", True),
        (Verdict(("beagle",)), "A beagle and a dog. It is brown.", False),
        (Verdict(("beagle", "anjou")), "Look. Anjou pears and a beagle.", True),
        (Verdict(kind=PEAR), "Pears in a box. They are green.", True),
        (Verdict(kind=PEAR), "Pears in a box. They are Anjou pears.", False),
        (Verdict(), "A dog in a box. It is brown.", True),
        (Verdict(), "A beagle in a box. It is brown.", False),
    ],
)
def test_the_strictest_automaton_of_a_verdict(verdict, text, is_right):
    reading = NAMING.guides(verdict, Style(openings=("", "A"), sentences=2), Guide())[0].read(text)
    assert (reading.accepted and reading.whole) == is_right


def test_the_users_constraints_and_tags_beat_the_tagger():
    def settled(tags=(), must=(), never=(), pattern=None):
        wanted = CaptionRules.of(must, never, pattern, WordForms()).guide
        verdict, guide = NAMING.settled(Verdict(("beagle",)), tags, wanted)
        return verdict.names, [own[0] for own in guide.must]

    assert settled(tags=[("Anjou",), ("Stockholm",)]) == (("anjou",), ["Stockholm"])
    assert settled(must=["anjou"]) == settled(must=["Anjou pear"]) == (("anjou",), [])
    assert settled(must=["beagle collar"]) == (("beagle",), ["beagle collar"])
    assert settled(never=["beagle"]) == settled(pattern="two .*") == ((), [])
