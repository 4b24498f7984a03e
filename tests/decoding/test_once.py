from itertools import product
from unittest.mock import Mock

import torch
from transformers import NoRepeatNGramLogitsProcessor

from raycap.decoding.once import RUN, Unrepeating, naming_once
from raycap.decoding.search import beam_search
from raycap.decoding.settings import SearchSettings
from raycap.methods.selfcritical import log_probabilities
from raycap.text.style import Style
from raycap.text.vocabulary import END, Vocabulary
from tests import tiny


def test_the_search_finds_the_best_caption_that_names_a_label_at_most_once():
    vocabulary, search = (
        Vocabulary(["apple", "apples", "of"]),
        SearchSettings(beam_size=99, min_words=3, max_words=3),
    )
    model, features = tiny.captioner(5), torch.randn(1, 1, 6)
    model.output.bias.data[1:4] += torch.tensor([-99, 4, 4])

    def names(ids):
        return sum(word in (2, 3) for word in ids)

    assert names(beam_search(model, features, search).ids[0].tolist()) > 1
    allowed = torch.tensor([[*ids, 0] for ids in product((2, 3, 4), repeat=3) if names(ids) <= 1])
    best = allowed[log_probabilities(model, features, allowed[None]).argmax()]
    found = beam_search(naming_once(model, vocabulary, [("apple", "apples")], tiny.CPU), features, search)
    assert found.ids[0].tolist() == best.tolist()


def test_a_paragraph_repeats_no_run_of_pieces_as_in_transformers():
    torch.manual_seed(0)
    logits, images = torch.randn(4, 4, 6), torch.arange(4)
    logits[..., END] = -9
    model = Mock(
        step=lambda memory, state, words: (logits[state, words % 4], state), start=lambda _, own: own
    )
    decoder, oracle = Unrepeating(model), NoRepeatNGramLogitsProcessor(RUN)
    state, words, written = decoder.start(None, images), torch.full((4,), END), torch.zeros(4, 0).long()
    barred = 0
    for _ in range(30):
        scores, state = decoder.step(None, state, words)
        torch.testing.assert_close(scores, oracle(written, logits[images, words % 4]))
        words, barred = scores.argmax(dim=1), barred + scores.isinf().sum()
        written = torch.cat([written, words[:, None]], dim=1)
    assert barred > 20
    assert (
        Style.of(["A barn. It is red. It is old."]).has_paragraphs
        and not Style.of(["A barn. It is red."]).has_paragraphs
    )
