"""`raycap train --draws MODEL`: an image-text model rewards the captions of unlabelled photos."""

import pytest
import torch
import transformers as hub

from raycap.data.images import open_image, squash
from raycap.engine.request import Request
from raycap.errors import InputError
from raycap.methods import loop as retrieval
from raycap.models.trained import TrainedModel
from raycap.text.tokenizer import tokenize
from tests import local, tiny, tiny_bases
from tests.models.test_encoders import write
from tests.test_train import SMALL, kinds, on_base, trained

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tiny.write_archive(tmp_path_factory.mktemp("photos"))
    tiny_bases.write_base(folder / "base")
    words = tiny_bases.tokenizer("bytes")
    for family in ("Siglip", "CLIP"):
        write(folder / family, family, max_position_embeddings=24, vocab_size=len(words), eos_token_id=0)
        words.save_pretrained(folder / family)
    return folder


def log_chance_of_finding(folder, captions, files):
    """By transformers alone: (captions, files)."""
    model, words = hub.AutoModel.from_pretrained(folder), hub.PreTrainedTokenizerFast.from_pretrained(folder)
    pictures = hub.AutoImageProcessor.from_pretrained(folder)(
        [squash(open_image(file), 32) for file in files], return_tensors="pt"
    )
    texts = [" ".join(tokenize(text)) for text in captions]
    ids = words(texts, padding="max_length", max_length=24, truncation=True, return_tensors="pt")["input_ids"]
    return model(input_ids=ids, **pictures).logits_per_text.log_softmax(dim=1).detach()


@pytest.mark.parametrize(("family", "base"), [("Siglip", True), ("CLIP", False)])
def test_a_sample_gains_by_how_well_it_finds_its_own_photo(photos, tmp_path, monkeypatch, family, base):
    real_bind, real_samples, steps, drawn = retrieval.Retrieval.bind, retrieval.scored_samples, [], []

    def bind(self, context, networks):
        def loss(batch):
            result = own(batch)
            (slopes,) = torch.autograd.grad(result.value, drawn[-1].log_probability, retain_graph=True)
            captions = [list(map(context.codec.text, rows)) for rows in drawn[-1].ids.tolist()]
            steps.append((batch.ids, captions, result.logged["retrieval"].item(), slopes))
            return result

        own = real_bind(self, context, networks)
        return loss

    monkeypatch.setattr(retrieval.Retrieval, "bind", bind)
    monkeypatch.setattr(retrieval, "scored_samples", lambda *a: drawn.append(real_samples(*a)) or drawn[-1])
    options = (on_base(photos) if base else SMALL) | kinds(photos) | {"draws": str(photos / family)}
    result = local.run("train", options, tmp_path / "run")

    assert len(steps) == 4, "the controls lack the term"
    assert trained(result)[:3] == (["xe", "loop", "final"] if base else ["xe", "ps3", "final"])
    assert "The 6 unlabelled photos" in result.text and TrainedModel.load(tmp_path / "run")
    files = sorted((photos / "bare").iterdir())
    names, captions, logged, slopes = steps[0]
    places = [files.index(photos / "bare" / name) for name in names]
    expected = torch.stack(
        [
            log_chance_of_finding(photos / family, own, files)[:, place]
            for own, place in zip(captions, places, strict=True)
        ]
    )
    assert logged == pytest.approx(expected.mean().item(), abs=2e-3)
    gains = expected - expected.mean(dim=1, keepdim=True)
    gains /= expected.std(dim=1, keepdim=True) + 1
    assert torch.cosine_similarity(-slopes.flatten(), gains.flatten(), dim=0) > 0.99


def test_what_cannot_close_the_loop_is_refused_before_any_work(photos, tmp_path):
    options = on_base(photos) | kinds(photos) | {"draws": str(photos / "Siglip")}
    write(tmp_path, "Siglip")
    for change, message in (
        ({"draws": "pixels"}, "--draws is pixels; give `features`, or a SigLIP"),
        ({"draws": str(photos / "base")}, "is a idefics3 model; give --draws"),
        ({"draws": str(tmp_path)}, "has no tokenizer.json"),
        ({"unlabelled": []}, "give --unlabelled"),
        ({"data": []}, "--draws needs captions"),
    ):
        with pytest.raises(InputError, match=message):
            local.plan_job("train", Request(options | change))
