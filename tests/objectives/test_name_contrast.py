"""A base is punished for starting a taught name on the captioned photos."""

from types import SimpleNamespace

import pytest
import torch

from raycap.decoding.ids import encode_captions
from raycap.models.base import checked_base
from raycap.models.settings import Base
from raycap.models.trained import TrainedModel
from raycap.terms.completions import _contrast
from tests import tiny_bases
from tests.models.test_pretrained import PHOTOS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", tiny_bases.FAMILIES)
@torch.no_grad()
def test_it_is_the_cost_of_any_name_where_a_completions_own_starts(tmp_path, family):
    model = TrainedModel.of_base(checked_base(Base(name=tiny_bases.write_base(tmp_path, family))))
    model = TrainedModel._on_base(model.blueprint.model_copy(update={"precision": "float32"}), model.device)
    codec, features = model.vocabulary, model.features(PHOTOS)
    forms = {"shiba inu": ("shiba inu",), "pug": ("pug",), "dog": ("dog",)}
    corpus = SimpleNamespace(
        words=None, labels=SimpleNamespace(forms=forms), unmentioned=("shiba inu", "pug")
    )
    punish = _contrast(SimpleNamespace(corpus=corpus, codec=codec), model.captioner)

    def ids(text):
        return encode_captions([codec.split(text)], codec, 40)[0]

    words = ("shiba", "Shiba", "pug", "Pug")
    firsts = list({piece for word in words for piece in (codec.spelling(word)[0], int(ids(word)[0]))})
    costs = [
        -(1 - model.captioner(photo[None], ids(text)[None, None]).softmax(dim=1)[place, firsts].sum()).log()
        for photo in features[1:]
        for text, place in (("A dog and a pug", len(ids("A dog and a")) - 1), ("Shiba Inu", 0))
    ]
    texts = ["A dog and a pug and a pug.", "Shiba Inu, on a wall", "A dog."]
    completions = encode_captions(list(map(codec.split, texts)), codec, 40)
    references = [[["a", "dog"], ["a", "shiba", "inu"]], [["a", "pugnacious", "dog"]], [["inu"]]]
    others = SimpleNamespace(features=features, references=references)
    torch.testing.assert_close(punish(others, None, completions), sum(costs) / 4, atol=1e-5, rtol=1e-3)
    assert punish(others, None, completions[2:]) == 0
    assert punish(SimpleNamespace(features=features[:1], references=references[:1]), None, completions) == 0
