import math
from collections import Counter

import pytest
import torch

from raycap.decoding.sampling import greedy, sample
from raycap.decoding.search import beam_search
from raycap.decoding.settings import SearchSettings
from raycap.text.vocabulary import END
from tests import tiny
from tests.oracles import all_captions, all_samples, log_probability, trimmed

VOCAB = 5


def case(seed, images=3):
    torch.manual_seed(seed)
    model = tiny.captioner(VOCAB, sharpness=8).requires_grad_(False)
    model.output.bias[END] -= 2  # or the empty caption always wins
    return model, torch.randn(images, 1, 6)


def literal_beam_search(model, features, beams, max_words, margin=math.inf):
    live, finished = [()], []
    for step in range(max_words + 1):
        words = [END] if step == max_words else [END, *range(2, VOCAB)]
        grown = sorted(
            ((*ids, w) for ids in live for w in words), key=lambda ids: -log_probability(model, features, ids)
        )
        least = log_probability(model, features, grown[0]) - margin if grown else 0
        grown = [ids for ids in grown if log_probability(model, features, ids) >= least]
        finished += [ids for ids in grown[:beams] if ids[-1] == END]
        live = [ids for ids in grown[:beams] if ids[-1] != END]
    return max(finished, key=lambda ids: log_probability(model, features, ids))


@pytest.mark.usefixtures("either_layout")
@pytest.mark.parametrize("penalty", [0, 1])
@pytest.mark.parametrize("seed", range(4))
def test_a_beam_wider_than_the_vocabulary_finds_the_best_caption(seed, penalty):
    model, features = case(seed)
    found = beam_search(
        model.prefill(features), SearchSettings(beam_size=64, max_words=3, length_penalty=penalty)
    )
    for image, ids, score in zip(features, found.ids.tolist(), found.score, strict=True):
        scores = {c: log_probability(model, image, c) / len(c) ** penalty for c in all_captions(VOCAB, 3)}
        assert trimmed(ids) == max(scores, key=scores.get)
        assert score.item() == pytest.approx(max(scores.values()).item(), abs=1e-4)


@pytest.mark.usefixtures("either_layout")
@pytest.mark.parametrize("beams", [1, 2, 3])
@pytest.mark.parametrize("seed", range(4))
def test_a_caption_ends_only_when_the_end_wins_a_place_in_the_beam(seed, beams):
    model, features = case(seed)
    found = beam_search(model.prefill(features), SearchSettings(beam_size=beams, max_words=5))
    assert list(map(trimmed, found.ids.tolist())) == [
        literal_beam_search(model, image, beams, 5) for image in features
    ]


@pytest.mark.usefixtures("either_layout")
def test_a_hypothesis_far_below_the_best_of_its_beam_is_dropped():
    settings, changed = SearchSettings(beam_size=3, max_words=5), 0
    for model, features in map(case, range(8)):
        found = beam_search(model.prefill(features), settings, margin=0.3).ids
        assert list(map(trimmed, found.tolist())) == [
            literal_beam_search(model, image, 3, 5, margin=0.3) for image in features
        ]
        changed += not torch.equal(found, beam_search(model.prefill(features), settings).ids)
    assert changed


def test_greedy_decoding_is_a_beam_of_one():
    model, features = case(0, images=20)
    searched = beam_search(model.prefill(features), SearchSettings(beam_size=1, max_words=6)).ids
    ids = greedy(model.prefill(features), 6).ids[:, 0]
    assert torch.equal(ids, searched[:, : ids.shape[1]])


def test_samples_follow_the_models_distribution_and_know_their_probability():
    model, features = tiny.captioner(VOCAB).requires_grad_(False), torch.randn(1, 1, 6)
    drawn = sample(model.prefill(features), 20_000, 2)
    captions = list(map(trimmed, drawn.ids[0].tolist()))
    exact = {ids: float(log_probability(model, features[0], ids)) for ids in all_samples(VOCAB, 2)}
    shares = {ids: count / len(captions) for ids, count in Counter(captions).items()}
    assert shares == pytest.approx(
        {ids: torch.tensor(value).exp().item() for ids, value in exact.items()}, abs=0.01
    )
    assert drawn.log_probability[0].tolist() == pytest.approx([exact[ids] for ids in captions], abs=1e-5)
