"""`raycap train --base none` with unlabelled photos: the model learns from the best of its own samples."""

import pytest
import torch
import torch.nn.functional as F
import transformers as hub
from pycocoevalcap.cider.cider import Cider

from raycap.data.images import open_image, squash
from raycap.engine.request import Request
from raycap.errors import InputError
from raycap.methods import picks
from raycap.methods.picks import Jury
from raycap.metrics.reward import Reward
from raycap.models.weights import peek_state
from raycap.text.tokenizer import tokenize
from raycap.text.vocabulary import END, Vocabulary
from tests import local, tiny, tiny_bases
from tests.models.test_encoders import write
from tests.test_train import kinds, trained

pytestmark = pytest.mark.slow
VOCABULARY = Vocabulary(["dog", "cat", "bus", "a"])
WRITTEN = [["a", "dog"], ["a", "cat"], ["bus"], ["a", "dog", "a", "bus"]]
REWARD = Reward("cider", VOCABULARY, [[caption] for caption in WRITTEN])


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, words = tiny.write_archive(tmp_path_factory.mktemp("photos")), tiny_bases.tokenizer("bytes")
    for family in ("Siglip", "CLIP"):
        write(folder / family, family, max_position_embeddings=24, vocab_size=len(words), eos_token_id=0)
        words.save_pretrained(folder / family)
    return folder


def options(photos, family="Siglip"):
    own = {"preset": "smoke", "precision": "float32", "base": "none", "backbone.name": str(photos / family)}
    return own | kinds(photos) | {"labelled": [], "max_images": None, "picks.samples": 6}


def test_a_verdict_is_pycocoevalcaps_cider_against_each_caption_weighed_by_its_fit():
    drawn, crowd, photos = (F.normalize(torch.randn(count, 5)) for count in (4, 7, 2))
    samples = [["a", "dog"], ["cat"], ["a", "bus", "a", "cat"]]
    ids = torch.tensor([[VOCABULARY.ids[word] for word in own] + [END] * (5 - len(own)) for own in samples])
    found = Jury(WRITTEN, drawn, crowd, REWARD, 3.0)(ids.expand(2, -1, -1), photos)

    written = {place: [" ".join([*caption, "end"])] for place, caption in enumerate(WRITTEN)}
    for photo, verdicts in zip(photos, found, strict=True):
        fits = torch.stack([(3 * photo @ text).exp() / (3 * crowd @ text).exp().sum() for text in drawn])
        for sample, verdict in zip(samples, verdicts, strict=True):
            votes = Cider().compute_score(
                written, {place: [" ".join([*sample, "end"])] for place in written}
            )[1]
            expected = (fits / fits.sum()).numpy() @ votes - votes.mean()
            assert verdict.item() == pytest.approx(expected, abs=1e-5)
    assert found.abs().max() > 0.01


@pytest.mark.parametrize("family", ["Siglip", "CLIP"])
def test_the_model_learns_the_samples_that_its_backbones_text_side_ranks_first(
    photos, tmp_path, monkeypatch, family
):
    juries, verdicts, learnt, real_loss = [], [], [], picks.cross_entropy

    class Watched(Jury):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            juries.append(arguments)

        def __call__(self, ids, seen):
            verdicts.append((ids, result := super().__call__(ids, seen)))
            return result

    monkeypatch.setattr(picks, "Jury", Watched)
    monkeypatch.setattr(picks, "cross_entropy", lambda *own: learnt.append(own[2]) or real_loss(*own))
    result = local.run("train", options(photos, family), tmp_path / "run")

    assert trained(result) == ["xe", "loop", "picks_1", "final", "baseline_picks_1", "baseline"]
    sources = {
        name: [source.name for source in own.stage.sources] for name, own in result.plan.stages.items()
    }
    assert sources["final"] == ["captioned", "unlabelled"]
    assert sources["loop"] == sources["baseline"] == ["captioned"]
    assert "6 photos teach with the best 2 of 6 captions" in result.text

    ids, scores = verdicts[0]
    for samples, own, kept in zip(ids, scores, learnt[0], strict=True):
        rows = [samples.tolist().index(row) for row in kept[:, : ids.shape[2]].tolist()]
        assert own[rows].tolist() == pytest.approx(sorted(own.tolist(), reverse=True)[:2])

    written, drawn, crowd, *_ = juries[1]
    folder, files = photos / family, sorted((photos / "bare").iterdir())
    texts = hub.PreTrainedTokenizerFast.from_pretrained(folder)(
        list(map(" ".join, written)),
        padding="max_length",
        max_length=24,
        truncation=True,
        return_tensors="pt",
    )
    pictures = hub.AutoImageProcessor.from_pretrained(folder)(
        [squash(open_image(file), 32) for file in files], return_tensors="pt"
    )
    expected = hub.AutoModel.from_pretrained(folder)(input_ids=texts["input_ids"], **pictures)
    torch.testing.assert_close(drawn, expected.text_embeds.detach(), atol=1e-4, rtol=0)
    assert torch.cdist(expected.image_embeds.detach(), crowd).min(dim=1).values.max() < 5e-3
    training = [shard.read(["captions"])["captions"].to_pylist() for shard in result.corpus.captioned]
    assert written == [tokenize(text) for shard in training for group in shard for text in group]


def test_a_stopped_stage_goes_on_with_the_same_picks(photos, tmp_path, monkeypatch):
    def stop(event):
        if getattr(event, "stage", "") == "final" and getattr(event, "step", 0) > 6:
            raise KeyboardInterrupt

    own = options(photos) | {"picks.steps": 12, "picks.learning_rate": 0.02, "no_control": True}
    own |= {"checkpoints.keep": 9}
    local.run("train", own, tmp_path / "whole")
    monkeypatch.setenv("RAYCAP_HOME", str(tmp_path / "other"))
    with pytest.raises(KeyboardInterrupt):
        local.run("train", own, tmp_path / "cut", listen=stop)
    resumed = local.run("train", own, tmp_path / "cut")
    assert 0 < resumed.plan.stages["final"].saved.step < 12

    def losses(folder):
        history = peek_state(tmp_path / folder / "checkpoints/final.safetensors")["history"]
        return {step: terms["loss"] for step, terms in history if "loss" in terms and step > 9}

    assert len(set(losses("whole").values())) > 2 and losses("cut") == pytest.approx(losses("whole"))


def test_where_it_cannot_pick_it_is_off_and_asking_for_it_names_the_reason(photos, tmp_path):
    write(tmp_path, "Siglip")
    for change, message in (
        ({"labelled": kinds(photos)["labelled"]}, "would drop the names"),
        ({"unlabelled": []}, "needs unlabelled photos"),
        ({"draws": str(photos / "CLIP")}, "without --learn-from or --draws"),
        ({"backbone.name": "resnet18.a1_in1k"}, "SigLIP or CLIP backbone"),
        ({"backbone.grid": 2}, "pooled features"),
        ({"backbone.name": str(tmp_path)}, "needs a tokenizer.json"),
    ):
        assert not local.plan_job("train", Request(options(photos) | change)).settings.pick
        with pytest.raises(InputError, match=message):
            local.plan_job("train", Request(options(photos) | change | {"pick": True}))
    with pytest.raises(InputError, match="kept must be below samples"):
        local.plan_job("train", Request(options(photos) | {"picks.kept": 6}))
