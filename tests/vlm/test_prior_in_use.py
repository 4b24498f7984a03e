"""A whole run whose captions repeat, so that its model has a retrieval prior."""

import csv
import math
import re
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

import raycap
from raycap.cli import main
from raycap.data.results import read_results
from raycap.engine.request import Request
from raycap.models.confidence import ScoredWord
from raycap.train import make_plan
from tests import local, tiny, tiny_bases


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """Also has all the instructions that the base got."""
    folder, networks = tmp_path_factory.mktemp("photos"), tmp_path_factory.mktemp("networks")
    rows = [("image", "split", "label", "caption")]
    for number, scene in enumerate(tiny.scenes(40)[:40]):
        (folder / f"{number}.jpg").write_bytes(scene.image)
        texts = (
            [*scene.captions[:2], "A shape in Lund, 1952.", "A zebra on a black background."]
            if number < 16
            else [""]
        )
        cells = "val" if number < 4 else "train", "zebra" * (number >= 34)
        rows += [(f"{number}.jpg", *cells, text) for text in texts[: 2 if number % 4 else 4]]
    with (folder / "table.csv").open("w", newline="") as file:
        csv.writer(file).writerows(rows)
    options = {"data": str(folder), "base": tiny_bases.write_base(networks / "base"), "max_images": 40}
    options |= {
        "tagger": tiny_bases.write_tagger(networks / "tagger"),
        "preset": "smoke",
        "precision": "float32",
    }
    result = local.train_noting_prompts(options | {"search.max_words": 12}, networks)
    result.photos, result.options = folder, options
    return result


@pytest.mark.slow
def test_the_prior_has_no_place_or_date_and_its_control_lacks_only_the_bare_photos(run):
    model, control = (raycap.load(run.folder / name) for name in ("model", "model-no_unlabelled"))
    captions = model.config.prior.captions
    assert "A shape." in captions and not re.search(
        "Lund|1952", (run.folder / "model/model.json").read_text()
    )
    assert "Not learnt, since no other photo may get them: 1952, Lund." in run.text
    assert "the model's folder will hold your captions" in run.text
    assert f"holds {len(captions)} of your captions" in run.text
    torch.testing.assert_close(model.captioner.state_dict(), control.captioner.state_dict(), atol=0, rtol=0)
    assert not torch.equal(model.retriever.keys, control.retriever.keys)
    assert not raycap.load(run.folder / "model-zero_shot").config.prior
    assert "18 photos link photos to the captioned ones" in run.text
    assert list(run.scores) == ["look_up", "zero_shot", "baseline", "no_unlabelled", "final"]
    assert "look_up" in (run.folder / "report.html").read_text()


@pytest.mark.slow
def test_the_prior_makes_a_random_base_write_the_users_words(run):
    model = raycap.load(run.folder)
    photos = [run.photos / f"{number}.jpg" for number in range(4)]
    known_words = set(" ".join(model.config.prior.captions).lower().split())

    def in_their_words(captions):
        return sum(known_words.issuperset(caption.lower().split()[:3]) for caption in captions)

    insistent = model.config.prior.model_copy(update={"share": 0.98})
    model = replace(model, config=model.config.model_copy(update={"prior": insistent}))
    assert in_their_words(model.caption(photos)) == 4
    assert in_their_words(model.without_prior().caption(photos)) == 0


@pytest.mark.slow
def test_evaluate_gives_the_captions_of_the_run_and_of_its_look_up(run, tmp_path, capsys):
    main(["evaluate", str(run.folder), str(run.photos), "--controls", f"--out={tmp_path / 'out'}"])
    assert "the look-up, which repeats what you wrote" in capsys.readouterr().out
    for name in ("look_up", "baseline", "final"):
        assert read_results(tmp_path / f"out/captions/{name}.json") == read_results(
            run.folder / f"captions/{name}.json"
        )


@pytest.mark.slow
def test_an_export_holds_no_caption_and_shows_what_that_changes(run, tmp_path, capsys):
    main(["export", str(run.folder), str(tmp_path / "export")])
    said = capsys.readouterr().out
    assert re.search("Without them, [1-8] of 8 photos get another caption", said) and "  without: " in said

    stored = b"".join(file.read_bytes() for file in (tmp_path / "export").rglob("*") if file.is_file())
    assert not any(caption.encode() in stored for caption in raycap.load(run.folder).config.prior.captions)
    assert (tmp_path / "export/tagger.safetensors").exists()


@pytest.mark.slow
def test_the_code_of_an_export_with_captions_mixes_in_the_same_prior(run, tmp_path, capsys):
    main(["export", str(run.folder), str(tmp_path / "export"), "--with-captions"])
    assert "of your captions, which anybody" in capsys.readouterr().out
    code = "".join(re.findall(r"```python\n(.*?)```", (tmp_path / "export/README.md").read_text(), re.DOTALL))
    exec(code, scope := {"folder": str(tmp_path / "export"), "photo": run.photos / "1.jpg"})

    model = raycap.load(run.folder)
    (seen,) = model.encode([scope["upright"]])
    ((ngrams, share),) = model._prior_maker(seen.embedding[None], model.predict([seen]))
    tokenizer = model.captioner.tokenizer
    written = tokenizer.encode(model.config.prior.captions[0].split())[:2]

    scope["starts"][:] = [0]
    knows_nothing = torch.zeros(1, len(tokenizer))
    mixed = scope["with_prior"](torch.tensor([written]), knows_nothing).exp()[0]
    proposals = ngrams.next_tokens(written)
    assert proposals and scope["share"] == pytest.approx(share, abs=0.01)
    for token, probability in proposals.items():
        assert mixed[tokenizer.swapped(token)].item() == pytest.approx(share * probability, abs=0.02)


def test_the_plan_leaves_out_bare_photos_that_cannot_pay(tmp_path):
    for number, scene in enumerate(tiny.scenes(12)[:12]):
        (tmp_path / f"{number}.jpg").write_bytes(scene.image)
        if number < 6:
            (tmp_path / f"{number}.txt").write_text(f"A {'x' * number}y shape on a {'z' * number}y wall.")
    plan = make_plan(Request({"data": str(tmp_path)}))
    assert not plan.unlabelled and any("6 photos are not used" in line for line in plan.lines())
    assert make_plan(Request({"data": str(tmp_path), "base": "none"})).unlabelled


@pytest.mark.slow
def test_confidence_weighs_the_words_siglip_and_the_tagger(run):
    model, photo, text = raycap.load(run.folder), tiny.scenes(8)[0].open(), "a zebra"
    siglip = AutoModel.from_pretrained(run.options["tagger"])
    words = AutoTokenizer.from_pretrained(run.options["tagger"])([text], padding="max_length", max_length=24)
    (seen,) = model.encode([photo])
    drawn = siglip.get_text_features(torch.tensor(words["input_ids"])).pooler_output[0]
    logit = (
        F.cosine_similarity(drawn, seen.embedding.float(), dim=0) * siglip.logit_scale.exp()
        + siglip.logit_bias
    )
    for score in (0.1, 0.9):
        model.tagger.forward = lambda embeddings, score=score: torch.tensor([[score]])
        expected = (0.3 * (logit / 4).sigmoid().item() * score) ** (1 / 3)
        (confidence,) = model._confidences([seen], [text], [[ScoredWord("zebra", math.log(0.3))]])
        assert confidence == pytest.approx(expected, abs=1e-3)
