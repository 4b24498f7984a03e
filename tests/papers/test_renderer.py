"""The loop with a drawing model that cannot be at fault: the scenes' own renderer."""

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw

from raycap.data.scenes import BACKGROUNDS, COLOURS, RADII, SHAPES
from raycap.lstm.backbone import to_pictures
from raycap.lstm.recipe import reranker_data
from raycap.papers import turbo
from raycap.papers.equations import Alpha
from tests import local, tiny

OPTIONS = {"draws": "features", "max_images": 700, "captioned": 60, "xe.steps": 300, "turbo.steps": 200}


def rendered(text):
    def named(choices, otherwise):
        return next((choices[word] for word in text.split() if word in choices), otherwise)

    picture, radius = (
        Image.new("RGB", (128, 128), named(BACKGROUNDS, "grey")),
        128 * np.mean(named(RADII, 0.32)),
    )
    outline = [(64 + radius * x, 64 + radius * y) for x, y in named(SHAPES, [(0, 0)] * 3)]
    ImageDraw.Draw(picture).polygon(outline, named(COLOURS, "grey"))
    return np.asarray(picture.reduce(4))


@dataclass(frozen=True)
class Renderer:
    def bind(self, reranker, context, networks):
        scenes = {
            scene.id: np.asarray(scene.open().reduce(3)) for scene in tiny.scenes(OPTIONS["max_images"])
        }

        def fit(texts, photo):
            pictures = to_pictures(torch.tensor(np.stack([scenes[photo.ids[0]], *map(rendered, texts)])))
            seen = SimpleNamespace(small_pictures=pictures[:1])
            return -5 * Alpha("pixels")(context, networks, seen, pictures[1:]).log()

        return fit


def with_the_renderer(*arguments):
    return replace(reranker_data(*arguments), drawer=Renderer())


@pytest.mark.long
def test_true_drawings_teach_colours_and_shapes_that_the_votes_alone_do_not(tmp_path, monkeypatch):
    votes_alone = local.run("turbo", OPTIONS, tmp_path / "votes").scores["turbo"]
    monkeypatch.setattr(turbo, "reranker_data", with_the_renderer)
    scores = local.run("turbo", OPTIONS, tmp_path / "drawn").scores
    assert scores["turbo"]["CIDEr"] > 1.1 * scores["baseline"]["CIDEr"]
    assert scores["turbo"]["colour_and_shape"] > votes_alone["colour_and_shape"] + 0.05
