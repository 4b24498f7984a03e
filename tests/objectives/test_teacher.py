import numpy as np
import torch

from raycap.decoding.sampling import sample
from raycap.models.sketcher import Sketcher
from raycap.objectives.settings import TeacherSettings
from raycap.objectives.teacher import Teacher
from raycap.text.vocabulary import Vocabulary
from tests import tiny

WORDS = ["dog", "cat", "bus", "a"]


def test_the_sketcher_is_ridge_regression_with_a_free_bias():
    features, ids, image = torch.randn(5, 2, 6), torch.randint(6, (20, 3)), torch.arange(20) % 5
    sketcher = Sketcher.fit(features, ids, image, words=6, ridge=2.0)
    bags = np.array([[word in row for word in range(2, 6)] + [1] for row in ids.tolist()], float)
    penalised = np.vstack([bags, 2**0.5 * np.eye(4, 5)])
    targets = np.vstack([sketcher.look(features)[image], np.zeros((4, 6))])
    expected = bags @ np.linalg.lstsq(penalised, targets)[0]
    np.testing.assert_allclose(
        sketcher.draw(ids), expected / np.linalg.norm(expected, axis=1, keepdims=True), atol=1e-5
    )


def test_each_source_of_references_names_what_the_photo_shows():
    features = torch.eye(3, 6)[:, None]
    references = [[["a", word], [word]] for word in WORDS[:3]]
    settings = TeacherSettings(samples=200, kept=2, borrowed=2, neighbours=1, ridge=0.1)
    teacher = Teacher(tiny.captioner(6, sharpness=0), features, references, Vocabulary(WORDS), 2, settings)
    for word, own in zip(WORDS, teacher(features + 0.05 * torch.randn(3, 1, 6)), strict=False):
        assert len(own) == 6 and all(set(caption) - {"a"} == {word} for caption in own)


def test_a_temperature_sharpens_what_is_sampled():
    model, features = tiny.captioner(6), torch.randn(1, 1, 6)
    memory = model.encode(features)
    first, _ = model.step(memory, model.start(memory, torch.tensor([0])), torch.tensor([0]))
    counts = sample(model, features, 20_000, 1, temperature=0.5).ids.flatten().bincount(minlength=6)
    torch.testing.assert_close(counts / 20_000, (2 * first[0]).softmax(0), atol=0.015, rtol=0)
