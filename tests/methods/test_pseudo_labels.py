"""The loop in `raycap train`, with each drawing model and each captioner."""

import random
import shutil
from collections import namedtuple
from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers as hub
from pycocoevalcap.cider.cider import Cider
from pycocoevalcap.cider.cider_scorer import CiderScorer, cook_test

from raycap.data.images import open_image, squash
from raycap.data.shards import column
from raycap.engine.request import Request
from raycap.errors import InputError
from raycap.methods import pseudo_labels
from raycap.methods.diffusion import Pipeline
from raycap.methods.reranker import Reranker
from raycap.metrics.cider import DocumentFrequencies
from raycap.metrics.ngrams import NGrams
from raycap.metrics.reward import CiderMatrix
from raycap.models.weights import peek_state
from raycap.text.tokenizer import tokenize
from tests import local, tiny, tiny_bases
from tests.lstm.test_encoders import write
from tests.train_jobs import SMALL, kinds, on_base, trained

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, words = tiny.write_archive(tmp_path_factory.mktemp("photos")), tiny_bases.tokenizer("bytes")
    tiny_bases.write_base(folder / "base")
    for family in ("Siglip", "CLIP"):
        write(folder / family, family, max_position_embeddings=24, vocab_size=len(words), eos_token_id=0)
        words.save_pretrained(folder / family)
    tiny_bases.write_pipeline(folder / "tiny-turbo")
    return folder


def options(photos, base=False):
    model = on_base(photos) if base else SMALL
    return model | kinds(photos) | {"labelled": [], "picks.samples": 4, "picks.sharpness": 9}


Call = namedtuple("Call", "reranker proposals photo scores")


@pytest.fixture
def watched(monkeypatch):
    """The calls of a reranker, and the captions of each update."""
    calls, learnt = [], []

    class Watched(Reranker):
        def __call__(self, proposals, photo):
            scores = super().__call__(proposals, photo)
            calls.append(Call(self, proposals, photo, scores))
            return scores

    def cross_entropy(captioner, features, captions, real=pseudo_labels.cross_entropy):
        learnt.append(captions)
        return real(captioner, features, captions)

    monkeypatch.setattr(pseudo_labels, "Reranker", Watched)
    monkeypatch.setattr(pseudo_labels, "cross_entropy", cross_entropy)
    return calls, learnt


def cider(texts, voters, groups):
    """(texts, voters), by pycocoevalcap, with the frequencies of `groups` and an end word."""

    def ended(text):
        return " ".join([*tokenize(text), "end"])

    known, scorer = CiderScorer(), CiderScorer()
    for group in groups:
        known += ("", list(map(ended, group)))
    known.compute_doc_freq()
    scorer.document_frequency, scores = known.document_frequency, []
    for text in texts:
        for voter in voters:
            scorer.crefs = [[cook_test(ended(voter))], *[[{}]] * (len(groups) - 1)]  # their number counts
            scorer.ctest = [cook_test(ended(text))]
            scores.append(scorer.compute_cider()[0])
    return torch.tensor(scores).float().view(len(texts), -1)


def embedded(folder, texts, pictures):
    """By transformers alone: the embeddings of both, and the pictures' features."""
    model, words = hub.AutoModel.from_pretrained(folder), hub.PreTrainedTokenizerFast.from_pretrained(folder)
    pixels = hub.AutoImageProcessor.from_pretrained(folder)(
        [squash(picture, 32) for picture in pictures], return_tensors="pt"
    )
    texts = [" ".join(tokenize(text)) for text in texts]
    ids = words(texts, padding="max_length", max_length=24, truncation=True, return_tensors="pt")["input_ids"]
    with torch.no_grad():
        output = model(input_ids=ids, **pixels)
    return output.text_embeds, output.image_embeds, output.vision_model_output.pooler_output


@pytest.mark.parametrize("seed", range(3))
def test_the_matrix_gives_pycocoevalcap_s_cider_for_every_pair(seed):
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


@pytest.mark.parametrize(
    ("base", "family", "draws"),
    [
        (False, "Siglip", None),
        (False, "CLIP", "CLIP"),
        (True, "CLIP", "CLIP"),
        (False, "Siglip", "tiny-turbo"),
    ],
)
def test_it_learns_the_proposals_that_the_votes_rank_first(photos, tmp_path, watched, base, family, draws):
    given = options(photos, base) | ({"draws": str(photos / draws)} if draws else {})
    given |= {} if draws == family else {"backbone.name": str(photos / family), "backbone.pretrained": True}
    result, (calls, learnt) = local.run("train", given, tmp_path / "run"), watched
    stages = ["final", "baseline"] if base else ["scst", "picks_1", "final", "baseline_picks_1", "baseline"]
    assert trained(result) == ["xe", *stages] and "The 6 unlabelled photos" in result.text
    sources = {stage.name: [source.name for source in stage.sources] for stage in result.experiment.stages}
    assert (sources["final"], sources["baseline"]) == (["captioned", "unlabelled"], ["captioned"])

    reranker, texts, photo, scores = calls[0]
    files = {file.name: open_image(file) for file in photos.glob("[bc]a[rp]*/*.jpg")}
    groups, names = list(column(reranker.data.voters, "captions")), list(reranker.embedding_of)
    assert len(groups) == 18
    written = [text for group in groups for text in group]
    at = names.index(photo.ids[0])
    drawn, crowd, features = embedded(photos / family, written + texts, [files[name] for name in names])
    fits = (9 * crowd @ drawn[: len(written)].T).softmax(dim=0)[at]
    proposal_fits = 9 * drawn[len(written) :] @ crowd[at] * base
    if draws == "tiny-turbo":
        pictures = Pipeline.checked(str(photos / draws)).load(tiny.CPU, "float32")(texts)
        voters = [files[name] for name in column(reranker.data.voters, "id")]
        seen = F.normalize(embedded(photos / family, ["a"], [*pictures, files[names[at]], *voters])[2])
        seen = F.normalize(seen - seen[5:].mean(dim=0))
        proposal_fits = 1.5 * seen[:4] @ seen[4]
        torch.testing.assert_close(reranker.fit_of_proposals(texts, photo), proposal_fits, atol=0.05, rtol=0)
    votes = cider(texts, written, groups)
    weights = proposal_fits.softmax(dim=0)
    expected = votes @ (fits / fits.sum()) - votes.mean(dim=1)
    expected += (weights - 0.25).abs().sum() * cider(texts, texts, groups) @ weights
    torch.testing.assert_close(scores, expected, atol=0.02, rtol=0)
    assert len(set(texts)) > 1 and len(features) == (6 if base else 24)

    for call, kept in zip(calls, learnt[0], strict=False):
        best = result.model.tokenizer.text(kept[0].tolist())
        assert best in call.proposals
        if not base:
            ended = [len(tokenize(text)) <= result.job.settings.search.max_words for text in call.proposals]
            assert call.scores[call.proposals.index(best)] == call.scores[ended if any(ended) else ...].max()


def test_a_pipeline_draws_each_text_from_the_same_noise(photos):
    draw = Pipeline.checked(str(photos / "tiny-turbo")).load(tiny.CPU, "float32")
    first, other, again = (
        np.asarray(picture, float) for picture in (*draw(["a cat", "two dogs"]), *draw(["a cat"]))
    )
    assert abs(first - again).max() <= 1 < abs(first - other).max()


def test_without_a_text_side_a_caption_weighs_as_much_as_its_photo_is_like_this_one(
    photos, tmp_path, watched
):
    local.run("train", options(photos) | {"no_control": True, "picks.sharpness": 6000}, tmp_path / "run")
    calls, _ = watched
    reranker = calls[0].reranker
    captions = dict(
        zip(column(reranker.data.voters, "id"), column(reranker.data.voters, "captions"), strict=True)
    )
    reranker.written.usual_fit.zero_()
    for photo in [call.photo for call in calls[:2]]:
        texts = [captions[photo.ids[0]][0], "nothing of the kind"]
        votes = cider(texts, captions[photo.ids[0]], captions.values()).mean(dim=1)
        usual = cider(texts, [text for group in captions.values() for text in group], captions.values()).mean(
            dim=1
        )
        torch.testing.assert_close(reranker(texts, photo), votes - usual, atol=1e-3, rtol=0)

    reranker.data = replace(reranker.data, taught_words=frozenset({"kind"}))
    assert not reranker(texts, photo).any()


def test_names_go_on_being_taught_in_the_loop(photos, tmp_path):
    result = local.run("train", options(photos) | kinds(photos) | {"no_control": True}, tmp_path / "run")
    picking, naming = result.plan.stages["final"].stage.terms
    assert trained(result) == ["xe", "ps3", "scst", "picks_1", "final"]
    assert (
        picking.reranker.taught_words == {"inu", "inus", "zebra", "zebras"}
        and naming.source.name == "labelled"
    )


def test_a_stopped_stage_goes_on_with_the_same_picks(photos, tmp_path, monkeypatch):
    def stop(event):
        if getattr(event, "stage", "") == "final" and getattr(event, "step", 0) > 6:
            raise KeyboardInterrupt

    given = options(photos) | {"picks.steps": 12, "picks.learning_rate": 0.02, "no_control": True}
    given |= {"checkpoints.keep": 9}
    local.run("train", given, tmp_path / "whole")
    monkeypatch.setenv("RAYCAP_HOME", str(tmp_path / "other"))
    with pytest.raises(KeyboardInterrupt):
        local.run("train", given, tmp_path / "cut", listen=stop)
    resumed = local.run("train", given, tmp_path / "cut")
    assert 0 < resumed.plan.stages["final"].saved.step < 12

    def losses(folder):
        history = peek_state(tmp_path / folder / "checkpoints/final.safetensors")["history"]
        return {step: terms["picks"] for step, terms in history if "picks" in terms and step > 9}

    assert len(set(losses("whole").values())) > 2 and losses("cut") == pytest.approx(losses("whole"))


def test_the_plan_says_what_becomes_of_the_bare_photos(photos):
    for base, change, use in (
        (False, {}, "teach with the best 2 of 4"),
        (False, {"pick": False}, "are not used"),
        (True, {}, "link photos"),
        (True, {"pick": True}, "teach with the best 1 of 4"),
    ):
        lines = []
        local.plan_job("train", Request(options(photos, base) | change), lines.append)
        assert f"Unlabelled: 6 photos {use}" in lines[0]


def test_what_cannot_close_the_loop_is_refused_before_any_work(photos, tmp_path):
    write(tmp_path / "mute", "Siglip")
    pickled = shutil.copytree(photos / "tiny-turbo", tmp_path / "pickled")
    (file := pickled / "unet/diffusion_pytorch_model.safetensors").rename(file.with_suffix(".bin"))
    for change, message in (
        ({"draws": "pixels"}, "--draws is pixels; give a pipeline"),
        ({"draws": str(photos / "base")}, "is a idefics3 model; give --draws"),
        ({"draws": str(tmp_path / "mute")}, "has no tokenizer.json"),
        ({"draws": str(pickled)}, "give a text-to-image pipeline with safetensors weights"),
        ({"draws": str(photos / "CLIP"), "unlabelled": []}, "--draws needs photos with neither"),
        ({"pick": True, "data": [], "labelled": kinds(photos)["labelled"]}, "--pick needs captions"),
        ({"picks.kept": 4}, "kept must be below samples"),
    ):
        with pytest.raises(InputError, match=message):
            local.plan_job("train", Request(options(photos, base=True) | change))
