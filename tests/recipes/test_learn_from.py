"""`raycap train --learn-from`, with a tiny pretrained teacher and a small pupil."""

import pytest

from raycap.data.selection import shard_texts
from raycap.data.shards import Shard
from raycap.engine.pseudo_captions import PseudoCaptioner
from raycap.errors import InputError
from raycap.inference import Model
from raycap.models.trained import TrainedModel
from raycap.recipes.launch import plan_job
from raycap.recipes.request import Request
from raycap.runs.home import cache
from raycap.text.tokenizer import tokenize
from tests import local, tiny, tiny_bases
from tests.recipes.test_train import SMALL, kinds, on_base, trained

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tiny.write_archive(tmp_path_factory.mktemp("photos"))
    tiny_bases.write_base(folder / "base")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYCAP_HOME", str(folder / "home"))
        captions = {"data": kinds(folder)["data"], "no_control": True}
        local.run("train", on_base(folder) | captions, folder / "teacher")
        local.run("train", SMALL | captions | {"xe.steps": 40}, folder / "small")
    return folder


def texts(shards):
    return {own.id: own for shard in shards for own in shard_texts(shard)}


def test_the_pupil_learns_the_trusted_captions_and_they_name_the_labels(photos, tmp_path, monkeypatch):
    options = SMALL | kinds(photos) | {"learn_from": str(photos / "teacher"), "trusted_share": 0.6}
    result = local.run("train", options, tmp_path / "run")
    assert trained(result) == ["final", "no_unlabelled", "baseline"] and "6 unlabelled photos" in result.text
    assert [source.name for source in result.plan.stages["baseline"].stage.sources] == ["captioned"]

    files = cache("captions", "").glob("*/*.parquet")
    rows = [
        row
        for file in files
        for row in Shard(file, "train", False, 99, "").read(["id", "labels", "confidence"]).to_pylist()
    ]
    learnt = texts(result.corpus.labelled + result.corpus.unlabelled)
    for labels, count in (([], 4), (["zebra"], 3), (["shiba inu"], 3)):
        kept, dropped = (
            [
                row["confidence"]
                for row in rows
                if row["labels"] == labels and (row["id"] in learnt) == is_kept
            ]
            for is_kept in (True, False)
        )
        assert len(kept) == count and min(kept) >= max(dropped)
    for own in texts(result.corpus.labelled).values():
        assert all(own.labels[0] in " ".join(tokenize(text)) for text in own.captions) and own.captions

    teacher, pupil = (TrainedModel.load(folder) for folder in (photos / "teacher", tmp_path / "run"))
    for name, own in texts(result.corpus.unlabelled).items():
        assert own.captions[:1] == Model(teacher).caption(photos / "bare" / name.partition("/")[2])
        assert all(word in pupil.vocabulary for word in tokenize(own.captions[0]))

    monkeypatch.delattr(PseudoCaptioner, "__call__")  # another share is taken from the cache
    assert (
        len(
            texts(
                local.stages(plan_job("train", Request(options | {"trusted_share": 1})))[0].corpus.unlabelled
            )
        )
        == 6
    )


def test_the_pupil_needs_no_caption_of_its_own(photos, tmp_path):
    options = SMALL | {"data": kinds(photos)["unlabelled"], "learn_from": str(photos / "small")}
    result = local.run("train", options, tmp_path / "run")
    assert trained(result) == ["final"] and "No control shows" in result.text
    written = {
        word
        for own in texts(result.corpus.unlabelled).values()
        for text in own.captions
        for word in text.split()
    }
    assert written <= set(TrainedModel.load(tmp_path / "run").vocabulary.words) and written


def test_what_cannot_work_is_refused_before_any_training(photos):
    for options, message in (
        (kinds(photos) | {"learn_from": str(photos / "small")}, "has no word for shiba inu, zebra"),
        (kinds(photos) | {"learn_from": str(photos / "bare")}, "has no model.json"),
        ({"data": kinds(photos)["data"], "learn_from": str(photos / "small")}, "every photo has a caption"),
    ):
        with pytest.raises(InputError, match=message):
            plan_job("train", Request(SMALL | options))
