"""A base is punished for starting a taught name on the captioned photos."""

from types import SimpleNamespace

import pytest
import torch

from raycap.decoding.labels import LabelConstraints
from raycap.decoding.protocol import encode_captions
from raycap.decoding.settings import LabelRule
from raycap.methods.names import Completions, Lesson
from raycap.models.trained import TrainedModel, load_model
from tests import tiny_bases
from tests.models.test_pretrained import PHOTOS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", tiny_bases.FAMILIES)
@torch.no_grad()
def test_it_is_the_cost_of_any_name_where_a_completions_own_starts(tmp_path, family):
    model = load_model(tiny_bases.write_base(tmp_path, family), "cpu")
    model = TrainedModel._on_base(model.config.model_copy(update={"precision": "float32"}), model.device)
    codec, features = model.vocabulary, model.features(PHOTOS)
    forms = {"shiba inu": ("shiba inu",), "pug": ("pug",), "dog": ("dog",)}
    lesson = Lesson((), LabelConstraints(forms, frozenset(forms), LabelRule()), ("shiba inu", "pug"))
    context = SimpleNamespace(setup=SimpleNamespace(words=None), codec=codec, device=model.device)
    punish = Completions(None, None, lesson, 1.0, 1.0, 0.0)._contrast(context, model.captioner)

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
    others = SimpleNamespace(features=features, references=references, labels=[[], ["dog"], []])
    torch.testing.assert_close(punish(others, None, completions), sum(costs) / 4, atol=1e-5, rtol=1e-3)
    assert punish(others, None, completions[2:]) == 0
    showing_one = SimpleNamespace(
        features=features, references=references, labels=[[], ["pug"], ["shiba inu"]]
    )
    assert punish(showing_one, features, completions) == 0, "a photo with the label is not punished for it"
