from itertools import product

import torch

from raycap.decoding.once import naming_once
from raycap.decoding.search import beam_search
from raycap.decoding.settings import SearchSettings
from raycap.methods.rewards import log_probabilities
from raycap.text.vocabulary import Vocabulary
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
