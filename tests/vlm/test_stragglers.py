"""A long caption does not hold up its batch. The base is real, but each photo's length is dictated."""

import pytest
import torch

import raycap
from raycap.decoding.protocol import DecoderWrapper
from raycap.models.generation import EncodedPhoto
from raycap.models.trained import ENCODED_AT_ONCE
from raycap.text.vocabulary import END
from tests import tiny_bases

pytestmark = pytest.mark.slow
SHORT = "A dog."
LONG = " ".join(f"w{number}" for number in range(30)) + "."


class Dictated(DecoderWrapper):
    def __init__(self, inner, captions, steps):
        super().__init__(inner)
        self.captions, self.steps = captions, steps

    def start(self, photo_of_row):
        return self.inner.start(photo_of_row), [self.captions[photo] for photo in photo_of_row]

    def step(self, state, tokens):
        self.steps.append(len(tokens))
        scores, inner_state = self.inner.step(state[0], tokens)
        scores = torch.full_like(scores, -20)
        scores[range(len(scores)), [ids[0] if ids else END for ids in state[1]]] = 0
        return scores, (inner_state, [ids[1:] for ids in state[1]])

    def reorder(self, state, rows):
        return self.inner.reorder(state[0], rows), [state[1][row] for row in rows]


@pytest.fixture
def dictated(tmp_path, monkeypatch):
    """A model, whose photos are named by their captions, and the rows of each of its steps."""
    model, steps = raycap.load(tiny_bases.write_base(tmp_path / "base"), "cpu"), []
    tokenizer, prefill = model.captioner.tokenizer, model.captioner.prefill
    image_tokens = model.captioner.frozen.blank_input
    image_tokens = image_tokens.embeddings[0, image_tokens.is_image_token]

    def dictate(features):
        captions = [tokenizer.encode((LONG if image.any() else SHORT).split()) for image in features.images]
        return Dictated(prefill(features), captions, steps)

    def photos(count, long_ones):
        return [(str(number), EncodedPhoto(image_tokens * (number in long_ones))) for number in range(count)]

    monkeypatch.setattr(model.captioner, "prefill", dictate)
    return model, photos, steps


def test_long_captions_come_after_the_others_and_share_their_steps(dictated):
    model, photos, steps = dictated
    long_ones = [1, ENCODED_AT_ONCE + 1, 2 * ENCODED_AT_ONCE + 1]
    named = photos(3 * ENCODED_AT_ONCE, long_ones)
    generation = model.generation_config()

    in_order = [(caption.name, caption.text) for caption in model.caption_each(named, generation)]
    assert in_order == [(name, LONG if int(name) in long_ones else SHORT) for name, _ in named]
    steps_in_order = len(steps)

    steps.clear()
    captions = model.caption_each(named, generation._replace(may_postpone=True))
    found = [(caption.name, caption.text) for caption in captions]
    assert found == sorted(in_order, key=lambda pair: pair[1] == LONG)
    assert len(steps) < 0.75 * steps_in_order


def test_nothing_is_postponed_in_a_single_batch_or_where_many_captions_are_long(dictated):
    model, photos, _ = dictated
    generation = model.generation_config()._replace(may_postpone=True)
    for named in (photos(ENCODED_AT_ONCE, [0]), photos(2 * ENCODED_AT_ONCE, range(0, 64, 2))):
        assert [caption.name for caption in model.caption_each(named, generation)] == list(dict(named))


def test_python_gets_its_captions_in_the_order_of_its_photos(dictated):
    model, photos, _ = dictated
    named = dict(photos(2 * ENCODED_AT_ONCE, [3]))
    assert model.caption(list(named.values())) == [LONG if name == "3" else SHORT for name in named]
