"""Finding what the user wrote for similar photos, and how much that may count."""

import re

import pytest
import torch
import torch.nn.functional as F
from pycocoevalcap.cider.cider import Cider

from raycap.tagging.prior import OF_A_NEAR_COPY, OF_A_TEMPLATE, OF_STOCK_CAPTIONS, Prior, least_share
from raycap.tagging.retrieval import RetrievalBaseline, Retriever, caption_scores

GROUPS = [
    ["a piece of farmland", "a piece of green farmland", "some fields"],
    ["boats in a harbour", "many boats in a harbour"],
    ["a straight runway", "a runway with marks"],
]


def on_arc(*degrees):
    angles = torch.tensor(degrees).deg2rad()
    return F.normalize(torch.stack([angles.cos(), angles.sin()], dim=1))


def test_a_photo_gets_the_caption_that_pycocoevalcap_ranks_first_for_its_neighbour():
    captions, scores = caption_scores(GROUPS)
    for column, text in enumerate(captions):
        expected = Cider().compute_score(dict(enumerate(GROUPS)), {photo: [text] for photo in range(3)})[1]
        assert scores[:, column].tolist() == pytest.approx(expected.tolist(), abs=1e-5)

    look_up = RetrievalBaseline.fit(GROUPS, on_arc(0.0, 120, 240))
    found = look_up.caption(dict(zip("abc", on_arc(10.0, 125, 230), strict=True)))
    assert list(found.values()) == [captions[best] for best in scores.argmax(dim=1)]


def test_bare_photos_and_what_the_captions_say_each_lead_a_photo_to_its_own_kind():
    """The photo at 70 degrees is nearer to the harbour, but bare photos join it to the farmland."""
    captions, scores = caption_scores(GROUPS)
    bare = on_arc(*map(float, [*range(2, 80, 2), *range(121, 160), *range(220, 259)]))

    def best_caption(**more):
        retriever = Retriever.fit(scores, on_arc(0.0, 120, 240), **more)
        return captions[retriever.votes_for(on_arc(70.0), len(captions)).argmax()]

    assert best_caption() in GROUPS[1]
    assert best_caption(unlabelled=bare) in GROUPS[0]
    assert best_caption(caption_embeddings=on_arc(60.0, 180, 300)) in GROUPS[0]


def test_the_share_follows_how_real_captions_repeat(real_data):
    def captions(file, pattern):
        return re.findall(pattern, (real_data / file).read_text(), re.MULTILINE)

    assert least_share(captions("aerial/captions.csv", r",train,\w+,(.*)")[::21]) == OF_STOCK_CAPTIONS
    assert 0.2 < least_share(captions("groceries/typical/captions.csv", '"(.*)"')) <= OF_A_TEMPLATE
    everyday = captions("flickr8k/Flickr8k.token.txt", r"\t(.*)")
    assert least_share(everyday) == 0
    assert least_share(everyday, is_familiar_language=False) > 0.5


@pytest.mark.parametrize("pattern", ["Specimen card: {}. Mainly {}.", "Shown: {}. Colour: {}."])
def test_a_pattern_with_few_fixed_words_leaves_the_details_to_the_model(pattern):
    things = ["a euro coin with its number side up", "a reef fish seen from the side", "a hen that stands"]
    things += ["a flower that is fully open", "a citrus fruit cut in half", "a tool for turning bolts"]
    colours = ["red", "green", "gold", "blue", "grey", "brown"]
    captions = [pattern.format(*pair) for pair in zip(things * 2, colours + colours[::-1], strict=True)]
    assert least_share(captions) == OF_A_TEMPLATE


def test_a_near_copy_of_a_captioned_photo_gets_a_share_where_others_get_none():
    prior = Prior(captions=("a dog",), share=0)
    assert prior.share_for(0.7) == 0 < prior.share_for(0.88) < prior.share_for(0.99) == OF_A_NEAR_COPY
