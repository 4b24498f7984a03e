import numpy as np
import pytest
import torch
from PIL import Image

from raycap.decoding.protocol import word_mask
from raycap.decoding.settings import SearchSettings
from raycap.errors import InputError
from raycap.evaluation.report import attention_maps, attention_picture
from raycap.models.backbone import Backbone, View
from raycap.models.captioner import next_word_distribution
from raycap.models.embeddings import joined_vectors
from raycap.models.folder import ModelConfig
from raycap.models.settings import DEFAULT_VECTORS, BackboneSettings, CaptionerSettings
from raycap.models.trained import TrainedModel, build_captioner
from raycap.text.vocabulary import END, Vocabulary

CAPTIONS = torch.tensor([[[2, 3, 4, 0], [5, 0, 0, 0]], [[4, 4, 0, 0], [3, 2, 5, 2]]])


def settings(kind="updown", tied=False):
    sizes = {"embedding": 5, "hidden": 7, "attention": 3, "dropout": 0, "feature_dropout": 0}
    return CaptionerSettings(kind=kind, tied=tied, **sizes)


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("kind", ["lstm", "updown"])
@pytest.mark.parametrize("rows", [[0, 1, 2, 3], [2, 1, 0, 3]])
def test_word_by_word_equals_teacher_forcing(kind, tied, rows):
    model, features = build_captioner(settings(kind, tied), 6, 4), torch.randn(2, 3, 4)
    memory, ids = model.encode(features), CAPTIONS.flatten(0, 1)
    state, words, steps = model.start(memory, torch.tensor(rows) // 2), torch.full((4,), END), []
    for column in ids[rows].T:
        log_probabilities, state = model.step(memory, state, words)
        steps.append(log_probabilities)
        words = column
    forced = next_word_distribution(model(features, CAPTIONS))
    torch.testing.assert_close(torch.stack(steps, dim=1)[rows][word_mask(ids)], forced)


@pytest.mark.parametrize("kind", ["lstm", "updown"])
@torch.no_grad()
def test_rows_that_share_a_parent_a_word_or_an_image_equal_teacher_forcing(kind):
    model, features = build_captioner(settings(kind), 6, 4), torch.randn(2, 3, 4)
    memory, image, read = model.encode(features), torch.tensor([0, 1]), torch.empty(2, 0, dtype=torch.long)
    _, state = model.step(memory, model.start(memory, image), torch.full((2,), END))
    for parents, words in (([1, 0, 1, 1], [2, 2, 3, 2]), ([2, 2, 1, 0, 1], [4, 5, 4, 3, 2])):
        parents, words = torch.tensor(parents), torch.tensor(words)
        image, read = image[parents], torch.cat([read[parents], words[:, None]], dim=1)
        found, state = model.step(memory, model.reorder(state, parents), words)
    forced = model(features[image], torch.nn.functional.pad(read, (0, 1), value=END)[:, None])
    torch.testing.assert_close(found, next_word_distribution(forced.view(5, 3, -1)[:, -1]))


def test_a_tied_output_is_the_papers_formula_and_starts_frozen():
    model, hidden = build_captioner(settings("lstm", tied=True), 6, 4), torch.randn(7)
    expected = model.embedding.weight @ torch.tanh(model.output.weight @ hidden + model.output.bias)
    torch.testing.assert_close(model.logits(hidden), expected)
    assert not model.embedding.weight.requires_grad


@pytest.mark.parametrize("kind", ["lstm", "updown"])
def test_padding_and_the_order_of_regions_change_nothing(kind):
    model, features = build_captioner(settings(kind), 6, 4), torch.randn(2, 3, 4)
    padded = torch.cat([features.flip(1), torch.zeros(2, 2, 4)], dim=1)
    torch.testing.assert_close(model(padded, CAPTIONS), model(features, CAPTIONS), atol=1e-3, rtol=1e-3)
    assert model(0 * padded, CAPTIONS).isfinite().all()


def test_a_grid_goes_row_by_row():
    regions = torch.arange(16.0).view(1, 16, 1)
    assert View(regions, regions).grid(2).flatten().tolist() == [2.5, 4.5, 10.5, 12.5]


def test_an_up_down_model_is_stored_whole_and_maps_each_word(tmp_path):
    own = BackboneSettings(name="test_convnext.r160_in1k", size=64, pretrained=False, grid=2)
    backbone, photo = Backbone(own.name, False), Image.effect_noise((50, 40), 90).convert("RGB")
    search = SearchSettings(min_words=3, max_words=3)
    config = ModelConfig(backbone=own, captioner=settings(tied=True), search=search, precision="float32")
    captioner = build_captioner(config.captioner, 6, backbone.channels)
    model = TrainedModel(config, Vocabulary("abcd"), backbone, captioner)
    model.save(tmp_path / "model")
    loaded = TrainedModel.load(tmp_path / "model")
    (caption,) = model.caption([photo])
    assert loaded.caption([photo]) == [caption]
    maps = attention_maps(loaded, loaded.features([photo])[0], caption)
    assert maps.shape == (3, 2, 2) and np.allclose(maps.sum(axis=(1, 2)), 1)

    white, corner = Image.new("RGB", (9, 9), "white"), np.array([[[0, 1], [0, 0]]], np.float32)
    tile = np.asarray(attention_picture(white, "a", corner))[:144, 144:288, 0]
    assert tile[5, -5] == 255 and max(tile[5, 5], tile[-5, -5]) < 50


def test_joined_vectors_are_centred_and_scaled_for_each_source(tmp_path):
    (tmp_path / "one").write_text("cat 1 5\ndog 3 5\n")
    (tmp_path / "two").write_text("dog 10\nemu 20\nyak 900\n")
    vectors = joined_vectors([str(tmp_path / "one"), str(tmp_path / "two")], ["cat", "dog", "emu", "owl"])
    assert {word: list(vector) for word, vector in vectors.items()} == {
        "cat": [-3, 0, 0],
        "dog": [3, 0, -3],
        "emu": [0, 0, 3],
    }


@pytest.mark.slow
def test_the_hub_model_knows_kindred_words_and_not_everything():
    vectors = joined_vectors([DEFAULT_VECTORS], ["zebra", "zebras", "pizza", "horse", "sandwich", "☃"])
    assert "☃" not in vectors
    for word, kin in (("zebras", "zebra"), ("sandwich", "pizza")):
        assert max(vectors.keys() - {word}, key=lambda other: vectors[word] @ vectors[other]) == kin


def test_a_hub_model_that_is_not_there_says_how_to_get_it(monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match="hf download nobody/nothing"):
        joined_vectors(["hub:nobody/nothing"], ["cat"])


@pytest.mark.slow
def test_dinov2_equals_its_authors_implementation():
    from transformers import Dinov2Config, Dinov2Model

    from raycap.models.backbone import fetch_weights

    name = "facebook/dinov2-small"
    config = Dinov2Config(hidden_size=384, num_attention_heads=6, image_size=518)
    theirs = Dinov2Model.from_pretrained(fetch_weights(name).parent, config=config).eval()
    ours, pictures = Backbone(name, pretrained=True), torch.rand(1, 3, 518, 518) * 2 - 1
    with torch.no_grad():
        tokens = theirs(((pictures + 1) / 2 - ours.mean) / ours.std).last_hidden_state
    torch.testing.assert_close(ours(pictures).regions, tokens[:, 1:] + tokens[:, :1], atol=5e-3, rtol=1e-3)
