"""The pretrained captioner against transformers and peft, for each family."""

import json
import re
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForImageTextToText

import raycap
from raycap.cli import main
from raycap.data.images import open_image
from raycap.decoding.constraints import contains, never
from raycap.decoding.guided import constrained_search
from raycap.decoding.protocol import encode_captions
from raycap.decoding.search import _with_fixed_rows, beam_search
from raycap.decoding.settings import SearchSettings
from raycap.decoding.tables import Tables
from raycap.errors import InputError
from raycap.files import read_json
from raycap.methods.finetune import cross_entropy
from raycap.methods.selfcritical import log_probabilities
from raycap.models.attention import within
from raycap.models.base import (
    chat_text,
    checked_base,
    codec_of,
    fetch_base,
    inputs_of,
    processor_of,
    square_side,
)
from raycap.models.folder import ModelConfig
from raycap.models.paths import is_shared
from raycap.models.settings import DEFAULT_BASE, Base
from raycap.models.shared import SharedCaptioner
from raycap.models.trained import TrainedModel
from raycap.text.phrases import holds
from raycap.text.tokenizer import tokenize
from tests import tiny, tiny_bases

pytestmark = pytest.mark.slow
GREEDY = SearchSettings(beam_size=1, max_words=12)
PHOTOS = [open_image(record.image).resize((64, 40 + 10 * n)) for n, record in enumerate(tiny.scenes(8)[:3])]


@pytest.fixture(scope="module", params=[*tiny_bases.FAMILIES, DEFAULT_BASE])
def pair(request, tmp_path_factory):
    """Our model with a random adapter, and the same weights in transformers and peft."""
    is_real = request.param == DEFAULT_BASE
    name = request.param if is_real else tiny_bases.write_base(tmp_path_factory.mktemp("base"), request.param)
    base = checked_base(Base(name=name))
    ours = TrainedModel._on_base(ModelConfig(search=GREEDY, precision="float32", base=base), tiny.CPU)
    torch.manual_seed(0)
    for weight in ours.captioner.adapter.values():
        weight.data.normal_(std=0.01 if is_real else 0.1)
    plain = AutoModelForImageTextToText.from_pretrained(fetch_base(base), dtype=torch.float32)
    paths = {module: name for name, module in plain.named_modules()}
    targets = [paths[own] for own in plain.get_decoder().modules() if isinstance(own, torch.nn.Linear)]
    theirs = peft.get_peft_model(plain, peft.LoraConfig(r=8, lora_alpha=16, target_modules=targets)).eval()
    assert not plain.get_decoder().load_state_dict(ours.captioner.state_dict(), strict=False).unexpected_keys
    photos = PHOTOS[:1] if is_real else PHOTOS
    return ours, theirs, photos, ours.backbone.features(photos)


@torch.no_grad()
def test_log_probabilities_equal_those_of_transformers_for_the_whole_exchange(pair):
    ours, theirs, photos, features = pair
    base, codec = ours.config.base, ours.vocabulary
    texts = [["A red star.", "Two Shiba Inu, on a café's wall!"], ["A", "The dog"], ["A pug.", "A pug."]][
        : len(photos)
    ]
    ids = encode_captions([codec.split(text) for own in texts for text in own], codec)
    found = log_probabilities(ours.captioner, features, ids.unflatten(0, (-1, 2)))
    processor = processor_of(base.name, base.revision)
    for photo, own, values in zip(photos, texts, found, strict=True):
        picture = photo.resize((side, side)) if (side := square_side(base)) else photo
        for text, value in zip(own, values, strict=True):
            answer, how = text + processor.tokenizer.decode([codec.end]), {"return_tensors": "pt"}
            if processor.chat_template:
                whole = chat_text(base, text).rpartition(text)[0] + answer
                inputs = processor(text=[whole], images=[[picture]], add_special_tokens=False, **how)
                labels = inputs["input_ids"][0, inputs_of(base, [photo])["input_ids"].shape[1] :]
                logits = theirs(**inputs).logits[0, -len(labels) - 1 : -1]
            elif theirs.config.is_encoder_decoder:
                labels = torch.tensor(processor.tokenizer.encode(answer))
                inputs = processor(text=[base.prompt], images=[picture], **how)
                logits = theirs(**inputs, labels=torch.tensor([[1, *labels]])).logits[0, 1:]
            else:
                inputs = processor(text=[base.prompt], images=[picture], suffix=[text], **how)
                labels = inputs["labels"][inputs["labels"] >= 0]
                logits = theirs(**inputs).logits[0, -len(labels) - 1 : -1]
            expected = logits.log_softmax(dim=1).gather(1, labels[:, None]).sum()
            torch.testing.assert_close(value, expected, atol=2e-3, rtol=1e-4)


@torch.no_grad()
def test_greedy_captions_equal_those_of_generate(pair):
    ours, theirs, photos, features = pair
    codec, is_two_part = ours.vocabulary, theirs.config.is_encoder_decoder
    marks = [codec.swapped(piece) for piece in ours.captioner._never.tolist()]
    for photo, own in zip(photos, beam_search(ours.captioner, features, GREEDY).ids.tolist(), strict=True):
        inputs = dict(inputs_of(ours.config.base, [photo]))
        inputs.pop("labels", None)
        inputs |= {"decoder_input_ids": torch.tensor([[2, 1]])} if is_two_part else {}
        how = {"max_new_tokens": 12, "do_sample": False, "eos_token_id": codec.end, "suppress_tokens": marks}
        how |= {"forced_bos_token_id": None}
        other = theirs.generate(**inputs, **how)[
            0, 2 if is_two_part else inputs["input_ids"].shape[1] :
        ].tolist()
        pieces = [codec.swapped(piece) for piece in own]
        assert pieces[: pieces.index(codec.end)] == other[: [*other, codec.end].index(codec.end)]


def last_logits(model, inputs):
    start = {"decoder_input_ids": torch.tensor([[2, 1]])} if model.config.is_encoder_decoder else {}
    return model(**inputs, **start).logits[0, -1]


@torch.no_grad()
def test_beams_that_share_a_cache_score_as_one_pass_does_and_keep_to_their_constraints(pair):
    ours, _, photos, features = pair
    automata = [contains("shiba inu") & never("a"), contains("Škoda"), contains("pug", "pugs")][: len(photos)]
    search = SearchSettings(beam_size=3, max_words=12)
    features = ours.captioner.prompted(features, ["Mention: Shiba Inu.", "Go", "Describe it."][: len(photos)])
    found = constrained_search(ours.captioner, features, search, automata, ours.vocabulary)
    logits = ours.captioner(features, found.ids[:, None]).index_fill(1, ours.captioner._never, -torch.inf)
    lengths = (found.ids != 0).sum(dim=1) + 1
    for ids, own, score, automaton in zip(
        found.ids, logits.split(lengths.tolist()), found.score, automata, strict=True
    ):
        torch.testing.assert_close(
            own.log_softmax(dim=1).gather(1, ids[: len(own), None]).sum(), score, atol=2e-3, rtol=1e-4
        )
        assert automaton.accepts(tokenize(ours.vocabulary.text(ids.tolist())))


@torch.no_grad()
def test_each_photo_may_have_its_own_instruction(pair):
    ours, theirs, photos, features = pair
    prompts = ["Describe it. Mention: AT&T, 青りんご.", "Go", "Describe the image."][: len(photos)]
    found = ours.captioner(ours.captioner.prompted(features, prompts), torch.zeros(len(photos), 1, 1).long())
    for photo, prompt, logits in zip(photos, prompts, found, strict=True):
        expected = last_logits(
            theirs, inputs_of(ours.config.base.model_copy(update={"prompt": prompt}), [photo])
        )
        torch.testing.assert_close(logits.sort().values, expected.sort().values, atol=2e-3, rtol=1e-3)
    marks = processor_of(ours.config.base.name, ours.config.base.revision).tokenizer.all_special_tokens
    plain, marked = (
        inputs_of(ours.config.base, photos[:1], text)["input_ids"]
        for text in ("A" + " " * len(marks), "A" + "".join(marks))
    )
    assert torch.equal(plain, marked)


@torch.no_grad()
def test_the_search_that_gpus_use_finds_the_same_captions(pair):
    ours, _, photos, features = pair
    settings, tables = SearchSettings(beam_size=2, max_words=6), Tables.unconstrained(len(photos), tiny.CPU)
    fixed = _with_fixed_rows(ours.captioner, features, settings, tables, None)
    assert fixed.ids.tolist() == beam_search(ours.captioner, features, settings).ids.tolist()


def test_a_stored_model_holds_the_adapter_alone_and_exports_for_plain_transformers(pair, tmp_path):
    ours, theirs, photos, _ = pair
    ours.save(tmp_path / "model")
    description = read_json(tmp_path / "model/model.json")
    assert description["format"] == 4 and description["settings"]["base"]["revision"]
    assert (
        tmp_path / "model/weights.safetensors"
    ).stat().st_size < 1.3 * 4 * theirs.get_nb_trainable_parameters()[0]
    assert TrainedModel.load(tmp_path / "model").caption(photos) == ours.caption(photos)

    main(["export", str(tmp_path / "model"), str(tmp_path / "plain")])
    photos[0].save(tmp_path / "photo.png")
    (code,) = re.findall(r"```python\n(.*?)```", (tmp_path / "plain/README.md").read_text(), re.DOTALL)
    exec(code, found := {"folder": str(tmp_path / "plain"), "photo": tmp_path / "photo.png"})
    inputs = inputs_of(ours.config.base, photos[:1])
    with torch.no_grad():
        torch.testing.assert_close(
            last_logits(found["model"], inputs), last_logits(theirs, inputs), atol=2e-3, rtol=1e-3
        )
    assert "raycap" not in code and "peft" not in code and not hasattr(found["model"], "peft_config")
    if ours.config.base.name == DEFAULT_BASE:
        assert found["caption"] == ours.caption(photos)[0]


@pytest.mark.parametrize("family", tiny_bases.FAMILIES)
def test_a_few_steps_lower_the_loss_and_a_required_phrase_appears(family, tmp_path):
    model = raycap.load(tiny_bases.write_base(tmp_path / "base", family), "cpu")
    model = replace(model, config=model.config.model_copy(update={"search": GREEDY}))
    assert isinstance(model.captioner, SharedCaptioner) == (family in ("smolvlm", "llava"))
    features, captions = model.features(PHOTOS[:2]), model.encode(["A red star.", "Two dogs."])[:, None]
    optimiser, losses = torch.optim.AdamW(model.captioner.adapter.values(), 1e-2), []
    for _ in range(5):
        losses.append(cross_entropy(model.captioner, features, captions))
        losses[-1].backward()
        optimiser.step()
        optimiser.zero_grad()
    assert losses[-1] < 0.95 * losses[0]
    for text in model.caption(PHOTOS[:2], must="Shiba Inu"):
        assert holds(text, ["Shiba Inu", "Shiba Inus"])


def test_the_shared_path_is_not_taken_where_its_logits_differ(tmp_path, monkeypatch):
    base = checked_base(Base(name=tiny_bases.write_base(tmp_path / "base")))
    monkeypatch.setattr("raycap.models.attention.within", lambda visible, real=within: real(visible | True))
    assert not is_shared(base)


def test_a_larger_picture_size_gives_tiles_that_follow_the_photos_shape(tmp_path):
    base = checked_base(Base(name=tiny_bases.write_base(tmp_path / "base"), picture_size=96))
    wide, square = (
        inputs_of(base, [PHOTOS[0].resize(size)])["pixel_values"] for size in ((300, 100), (300, 300))
    )
    assert (wide.shape[1], square.shape[1]) == (4, 10) and not is_shared(base)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "bert"}, "is a bert model"),
        ({"vision_config": {"hidden_size": 15, "num_attention_heads": 2}}, "cannot answer about a photo"),
        ({"model_type": "own", "auto_map": {"AutoConfig": "code.Config"}}, "is a own model"),
        ({"quantization_config": {"quant_method": "awq"}}, r"is quantised \(.*\); install its library"),
        ({}, "opens no pickled weights"),
    ],
)
def test_a_model_that_cannot_work_is_refused_without_its_weights(tmp_path, change, message):
    folder = Path(tiny_bases.write_base(tmp_path / "base"))
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    (folder / "code.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    (folder / "config.json").write_text(json.dumps(read_json(folder / "config.json") | change))
    with pytest.raises(InputError, match=message):
        checked_base(Base(name=str(folder)))
    assert not (tmp_path / "ran").exists()


def test_a_users_text_stays_text(tmp_path):
    base = Base(name=tiny_bases.write_base(tmp_path / "base"))
    codec = codec_of(base)
    for text in ("An <image> and <end_of_utterance> sign.", "Žluťoučký kůň, 犬!"):
        assert codec.text(codec.encode(codec.split(text))) == text
    assert codec.split("A dog runs , and .22 falls .") == ["A", "dog", "runs,", "and", ".22", "falls."]
    with pytest.raises(InputError, match="--prompt holds <image>"):
        checked_base(base.model_copy(update={"prompt": "Describe <image>"}))
