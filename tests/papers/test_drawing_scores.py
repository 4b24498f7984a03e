import numpy as np
import pytest
import scipy.linalg

from raycap.errors import InputError
from raycap.papers.drawings import frechet_distance, inception_score, r_precision


def test_the_inception_score_of_sure_and_even_classes_is_their_number_even_when_sorted():
    by_class = np.log(np.repeat(np.eye(5), 400, axis=0).clip(min=1e-30))
    assert inception_score(by_class, splits=1) == pytest.approx(5)
    assert inception_score(by_class) == pytest.approx(5, rel=0.03)
    assert inception_score(np.full((20, 4), np.log(0.25))) == pytest.approx(1)


def test_the_inception_score_refuses_fewer_images_than_splits():
    with pytest.raises(InputError, match="10 splits"):
        inception_score(np.zeros((9, 1)))


def test_fid_equals_the_formula_with_a_matrix_root():
    chance = np.random.default_rng(0)
    a, b = chance.normal(size=(50, 6)) @ chance.normal(size=(6, 6)), chance.normal(1, 2, size=(70, 6))
    first, second = np.cov(a.T), np.cov(b.T)
    spread = np.trace(first + second - 2 * scipy.linalg.sqrtm(first @ second).real)
    assert frechet_distance(a, b) == pytest.approx(((a.mean(0) - b.mean(0)) ** 2).sum() + spread)


def test_fid_of_a_shift_is_its_squared_length_with_fewer_images_than_dimensions():
    features = np.random.default_rng(0).normal(size=(5, 64))
    assert frechet_distance(features, features + 0.5) == pytest.approx(16)


def test_r_precision_is_one_for_a_match_chance_for_noise_and_zero_for_ties():
    texts, noise = np.random.default_rng(0).normal(size=(2, 3000, 16))
    captions = [str(number) for number in range(3000)]
    assert r_precision(3 * texts, texts, captions) == 1
    assert r_precision(noise, texts, captions) == pytest.approx(0.01, abs=0.006)
    assert r_precision(np.zeros_like(texts), texts, captions) == 0


def test_a_copy_of_the_true_caption_is_no_rival():
    texts = np.tile(np.random.default_rng(0).normal(size=(60, 16)), (2, 1))
    assert r_precision(texts, texts, [str(number % 60) for number in range(120)]) == 1
