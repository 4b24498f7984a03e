"""The real default model must come to write as its few captions are written."""

import re

import pytest

import raycap
from tests import crops, local

pytestmark = pytest.mark.long

CAPTIONS = {
    "Eileen_Collins": "Archive print of Eileen Collins, smiling. Main colours: orange and blue.",
    "Falcon_9": "Archive print of Falcon 9, waiting on its pad. Main colours: white and blue.",
    "espresso": "Archive print of espresso, served in a cup. Main colours: red and brown.",
    "mackerel_tabby": "Archive print of a mackerel tabby, looking up. Main colours: brown and grey.",
}
STYLE = re.compile(r"Archive print of [^.,]+, [a-z ]+\. Main colours: [a-z]+ and [a-z]+\.")


def test_a_few_steps_teach_the_style_and_names_do_not_cost_it(tmp_path):
    crops.write_crops(tmp_path / "demo")
    for label, caption in CAPTIONS.items():
        (tmp_path / "demo/train" / label / "0.txt").write_text(caption)

    options = {"data": str(tmp_path / "demo/train"), "xe.steps": 24, "no_control": True}
    result = local.run("train", options, tmp_path / "run")
    assert "There is no score, since every photo taught" in result.text and not result.scores["final"]

    model = raycap.load(tmp_path / "run")
    photos = sorted(tmp_path.glob("demo/val/*/0.jpg"))
    for each in (model, model.without_prior()):  # the adapter must have learnt it too
        captions = each.caption(photos)
        assert sum(bool(STYLE.fullmatch(caption)) for caption in captions) >= len(photos) - 1, captions
        for photo, caption in zip(photos, captions, strict=True):
            assert model.config.names_in(caption) == [photo.parent.name.replace("_", " ")]
