import random
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pycocoevalcap.cider.cider import Cider

from raycap.decoding.sampling import sample
from raycap.engine.features import Batch
from raycap.engine.settings import CaptionLossSettings
from raycap.engine.stage import Source
from raycap.methods.loop import FeatureLoop, RewardPredictor, RidgeDrawer
from raycap.methods.settings import TeacherSettings
from raycap.metrics.cider import DocumentFrequencies
from raycap.metrics.ngrams import NGrams
from raycap.metrics.reward import CiderMatrix, Reward
from raycap.models.embeddings import WordTable
from raycap.text.vocabulary import END, Vocabulary
from tests import tiny

VOCABULARY = Vocabulary(["dog", "cat", "bus", "a"])
REFERENCES = [[["a", word], [word]] for word in ("dog", "cat", "bus")]
PHOTOS = torch.eye(3, 6)[:, None]
REWARD = Reward("cider", VOCABULARY, REFERENCES)


def batch(features, references):
    nothing = torch.empty(0)
    return Batch(references, torch.full((len(features), 1, 3), END), features, *[nothing] * 4)


@pytest.mark.parametrize("seed", range(3))
def test_the_panel_gives_pycocoevalcap_s_cider_for_every_pair(seed):
    chance = random.Random(seed)

    def caption(words):
        return chance.choices(words, k=chance.randint(1, 9))

    references = [[caption("abcdefgh"[n:]) for _ in range(chance.randint(1, 4))] for n in range(6)]
    captions, ngrams = [caption("afghz") for _ in range(8)], NGrams.of(references)
    theirs = {n: list(map(" ".join, group)) for n, group in enumerate(references)}
    expected = [Cider().compute_score(theirs, {n: [" ".join(c)] for n in theirs})[1] for c in captions]
    scores = CiderMatrix(ngrams, DocumentFrequencies.of([ngrams]))(NGrams.of([captions]))
    np.testing.assert_allclose(scores, expected, atol=1e-9)
    assert scores.any()


def test_the_sketcher_is_ridge_regression_with_a_free_bias():
    features, scores = torch.randn(12, 2, 6), torch.rand(9)
    pooled = F.layer_norm(features.mean(dim=1), [6])
    inputs = np.hstack([F.normalize(pooled - pooled[:9].mean(dim=0)), np.ones((12, 1))])
    penalised = np.vstack([inputs[:9], 2**0.5 * np.eye(6, 7)])
    expected = inputs[9:] @ np.linalg.lstsq(penalised, np.append(scores, np.zeros(6)))[0]
    predicted = RidgeDrawer.fit(features[:9], ridge=2.0).predict(scores.expand(3, 1, 9), features[9:])
    np.testing.assert_allclose(predicted[:, 0], expected, atol=1e-5)


def test_without_a_penalty_the_teacher_gives_its_own_photos_their_true_reward():
    ids = torch.randint(6, (3, 20, 3))
    predicted = RewardPredictor(PHOTOS, REFERENCES, REWARD, ridge=1e-4)(ids, PHOTOS)
    np.testing.assert_allclose(predicted, REWARD(ids.numpy(), REFERENCES), atol=0.01)
    assert predicted.max() > 1


def test_a_photo_without_captions_learns_those_of_the_photo_that_it_resembles(monkeypatch):
    monkeypatch.setattr(
        FeatureLoop, "_predictor", lambda *_: RewardPredictor(PHOTOS, REFERENCES, REWARD, 0.1)
    )
    monkeypatch.setattr("raycap.methods.loop.reward_of", lambda *_: REWARD)
    model, setup = (
        tiny.captioner(6, sharpness=0),
        SimpleNamespace(max_words=2, words=WordTable(VOCABULARY, {})),
    )

    def loss(share):
        term = FeatureLoop(
            Source("", (), 1), None, CaptionLossSettings(gamma=1, samples=16), TeacherSettings(share=share)
        )
        return term.bind(SimpleNamespace(setup=setup, device=tiny.CPU), SimpleNamespace(captioner=model))

    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    dog, unlabelled = batch(PHOTOS[:1], REFERENCES[:1]), batch(PHOTOS[1:] + 0.05 * torch.randn(2, 1, 6), [])
    for _ in range(80):
        optimiser.zero_grad()
        loss(0.0)(dog, unlabelled).value.backward()
        optimiser.step()
    drawn = sample(model, torch.cat([dog.features, unlabelled.features]), 16, 3).ids.tolist()
    for word, samples in zip(("dog", "cat", "bus"), drawn, strict=True):
        assert sum(word in VOCABULARY.decode(ids) for ids in samples) >= 12

    lying = replace(dog, references=REFERENCES[1:2])
    assert loss(0.0)(lying).logged["reward"] < 0.5 * loss(1.0)(lying).logged["reward"]
