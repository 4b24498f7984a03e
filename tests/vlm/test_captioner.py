"""The pretrained captioner against transformers and peft, for each family."""

import re
from dataclasses import replace

import peft
import pytest
import torch
from transformers import AutoModelForImageTextToText

import raycap
from raycap.cli import main
from raycap.data.images import open_image
from raycap.decoding.caption_constraints import Constraints
from raycap.decoding.constraints import contains, never
from raycap.decoding.protocol import encode_captions
from raycap.decoding.search import _search_with_fixed_rows, beam_search
from raycap.decoding.settings import SearchSettings
from raycap.decoding.tables import Tables
from raycap.files import read_json
from raycap.methods.cross_entropy import cross_entropy
from raycap.methods.self_critical import log_probabilities
from raycap.models.hub import whole_folder
from raycap.models.trained import TrainedModel
from raycap.text.phrases import holds
from raycap.text.tokenizer import tokenize
from raycap.text.vocabulary import END
from raycap.vlm.captioner import PromptedImages
from raycap.vlm.config import VlmConfig
from raycap.vlm.loading import load_captioner
from raycap.vlm.model import VlmModel
from raycap.vlm.network import checked_base
from raycap.vlm.processor import chat_text, longest_side, model_inputs, processor_of, square_side, within
from raycap.vlm.settings import DEFAULT_BASE, Base
from raycap.vlm.shared_prefix import SharedPrefixCaptioner
from tests import tiny, tiny_bases

pytestmark = pytest.mark.slow
GREEDY = SearchSettings(beam_size=1, max_words=12)
SHAPES = [(64, 40), (50, 150), (200, 190)]
PHOTOS = [
    open_image(record.image).resize(shape) for record, shape in zip(tiny.scenes(8), SHAPES, strict=False)
]
PROMPTS = ["Describe it. Mention: AT&T, 青りんご.", "Go", "Describe the image."]
WITH_TILES = "smolvlm with tiles"
WITH_ANY_SHAPE = "qwen2_vl of any shape"
REAL_BASE = pytest.param(DEFAULT_BASE, marks=pytest.mark.long)


def features_of(model, photos):
    return PromptedImages(model.encode_images(photos), [model.config.base.prompt] * len(photos))


@pytest.fixture(scope="module", params=[*tiny_bases.FAMILIES, WITH_TILES, WITH_ANY_SHAPE, REAL_BASE])
def pair(request, tmp_path_factory):
    """Our model with a random adapter, and the same weights in transformers and peft."""
    is_real = request.param == DEFAULT_BASE
    family = request.param.split()[0]
    name = request.param if is_real else tiny_bases.write_base(tmp_path_factory.mktemp("base"), family)
    base = checked_base(Base(name=name, picture_size=96 if family != request.param else 0))
    config = VlmConfig(search=GREEDY, precision="float32", base=base)
    ours = VlmModel(config, load_captioner(base, tiny.CPU, "float32").eval())
    torch.manual_seed(0)
    for weight in ours.captioner.adapter.values():
        weight.data.normal_(std=0.01 if is_real else 0.1)

    folder = whole_folder(base.name, base.revision)
    plain = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    paths = {module: name for name, module in plain.named_modules()}
    targets = [paths[layer] for layer in plain.get_decoder().modules() if isinstance(layer, torch.nn.Linear)]
    theirs = peft.get_peft_model(plain, peft.LoraConfig(r=8, lora_alpha=16, target_modules=targets)).eval()
    assert not plain.get_decoder().load_state_dict(ours.captioner.state_dict(), strict=False).unexpected_keys
    photos = PHOTOS[:1] if is_real else PHOTOS
    features = replace(features_of(ours, photos), prompts=PROMPTS[: len(photos)])
    # transformers does not round its image tokens.
    if isinstance(ours.captioner, SharedPrefixCaptioner):
        features = replace(features, images=ours.captioner.frozen.image_tokens(photos).unbind())
    else:
        features = replace(features, images=ours.captioner.tower.encode(photos))
    return ours, theirs, photos, features


@torch.no_grad()
def test_log_probabilities_equal_those_of_transformers_for_the_whole_exchange(pair):
    ours, theirs, photos, features = pair
    base, tokenizer = ours.config.base, ours.captioner.tokenizer
    texts_by_photo = [["A red star.", "Two Shiba Inu, on a café's wall!"], ["A", "The dog"], ["A pug."] * 2]
    texts_by_photo = texts_by_photo[: len(photos)]
    ids = encode_captions([tokenizer.split(text) for texts in texts_by_photo for text in texts], tokenizer)
    found = log_probabilities(ours.captioner, features, ids.unflatten(0, (-1, 2)))
    processor, side = processor_of(base), square_side(base)
    for photo, prompt, texts, values in zip(photos, features.prompts, texts_by_photo, found, strict=True):
        picture = photo.resize((side, side)) if side else within(photo, longest_side(base))
        for text, value in zip(texts, values, strict=True):
            answer = text + processor.tokenizer.decode([tokenizer.hub_end_id])
            if processor.chat_template:
                whole = chat_text(base, prompt, answer=text).rpartition(text)[0] + answer
                inputs = processor(
                    text=[whole], images=[[picture]], add_special_tokens=False, return_tensors="pt"
                )
                prompt_length = model_inputs(base, [photo], prompt)["input_ids"].shape[1]
                labels = inputs["input_ids"][0, prompt_length:]
                logits = theirs(**inputs).logits[0, -len(labels) - 1 : -1]
            elif theirs.config.is_encoder_decoder:
                labels = torch.tensor(processor.tokenizer.encode(answer))
                inputs = processor(text=[prompt], images=[picture], return_tensors="pt")
                logits = theirs(**inputs, labels=torch.tensor([[1, *labels]])).logits[0, 1:]
            else:
                inputs = processor(text=[prompt], images=[picture], suffix=[text], return_tensors="pt")
                labels = inputs["labels"][inputs["labels"] >= 0]
                logits = theirs(**inputs).logits[0, -len(labels) - 1 : -1]
            expected = logits.log_softmax(dim=1).gather(1, labels[:, None]).sum()
            torch.testing.assert_close(value, expected, atol=2e-3, rtol=1e-4)


@torch.no_grad()
def test_greedy_captions_equal_those_of_generate(pair):
    ours, theirs, photos, features = pair
    base, captioner = ours.config.base, ours.captioner
    end = captioner.tokenizer.hub_end_id
    options = {
        "max_new_tokens": 12,
        "do_sample": False,
        "eos_token_id": end,
        "suppress_tokens": captioner.to_hub_ids(captioner._suppressed_ids).tolist(),
        "forced_bos_token_id": None,
    }
    found = captioner.to_hub_ids(beam_search(captioner.prefill(features), GREEDY).ids)
    for photo, prompt, ids in zip(photos, features.prompts, found.tolist(), strict=True):
        inputs = dict(model_inputs(base, [photo], prompt))
        inputs.pop("labels", None)
        prompt_length = inputs["input_ids"].shape[1]
        if theirs.config.is_encoder_decoder:
            inputs["decoder_input_ids"] = torch.tensor([[2, 1]])
            prompt_length = 2
        expected = [*theirs.generate(**inputs, **options)[0, prompt_length:].tolist(), end]
        assert ids[: ids.index(end)] == expected[: expected.index(end)]


def last_logits(model, inputs):
    start = {"decoder_input_ids": torch.tensor([[2, 1]])} if model.config.is_encoder_decoder else {}
    return model(**inputs, **start).logits[0, -1]


@torch.no_grad()
def test_beams_that_share_a_cache_score_as_one_pass_does_and_keep_to_their_constraints(pair):
    ours, _, photos, features = pair
    captioner = ours.captioner
    automata = [contains("shiba inu") & never("a"), contains("Škoda"), contains("pug", "pugs")][: len(photos)]
    constraints = [Constraints(pattern=automaton) for automaton in automata]
    search = SearchSettings(beam_size=3, max_words=12)
    features = replace(features, prompts=["Mention: Shiba Inu.", "Go", "Describe it."][: len(photos)])
    found = captioner.constrained_search(captioner.prefill(features), constraints, search)

    logits = captioner(features, found.ids[:, None]).index_fill(1, captioner._suppressed_ids, -torch.inf)
    lengths = (found.ids != END).sum(dim=1) + 1
    for ids, caption_logits, score, automaton in zip(
        found.ids, logits.split(lengths.tolist()), found.score, automata, strict=True
    ):
        in_one_pass = caption_logits.log_softmax(dim=1).gather(1, ids[: len(caption_logits), None]).sum()
        torch.testing.assert_close(in_one_pass, score, atol=2e-3, rtol=1e-4)
        assert automaton.accepts(tokenize(captioner.tokenizer.text(ids.tolist())))


@torch.no_grad()
def test_each_photo_may_have_its_own_prompt(pair):
    ours, theirs, photos, features = pair
    base = ours.config.base
    prompts = PROMPTS[::-1][: len(photos)]
    found = ours.captioner(replace(features, prompts=prompts), torch.full((len(photos), 1, 1), END))
    for photo, prompt, logits in zip(photos, prompts, found, strict=True):
        expected = last_logits(theirs, model_inputs(base, [photo], prompt))
        torch.testing.assert_close(logits.sort().values, expected.sort().values, atol=2e-3, rtol=1e-3)

    special_tokens = processor_of(base).tokenizer.all_special_tokens
    with_spaces, with_special_tokens = (
        model_inputs(base, photos[:1], prompt)["input_ids"]
        for prompt in ("A" + " " * len(special_tokens), "A" + "".join(special_tokens))
    )
    assert torch.equal(with_spaces, with_special_tokens)


@torch.no_grad()
def test_the_search_that_gpus_use_finds_the_same_captions(pair):
    ours, _, photos, features = pair
    settings, tables = SearchSettings(beam_size=2, max_words=6), Tables.unconstrained(len(photos), tiny.CPU)
    fixed = _search_with_fixed_rows(ours.captioner.prefill(features), settings, tables, None)
    assert fixed.ids.tolist() == beam_search(ours.captioner.prefill(features), settings).ids.tolist()


def test_a_stored_model_holds_the_adapter_alone_and_exports_for_plain_transformers(pair, tmp_path):
    ours, theirs, photos, _ = pair
    ours.save(tmp_path / "model")
    description = read_json(tmp_path / "model/model.json")
    assert description["settings"]["base"]["revision"]
    adapter_bytes = 4 * theirs.get_nb_trainable_parameters()[0]
    assert (tmp_path / "model/weights.safetensors").stat().st_size < 1.3 * adapter_bytes
    assert TrainedModel.load(tmp_path / "model").caption(photos) == ours.caption(photos)

    main(["export", str(tmp_path / "model"), str(tmp_path / "plain")])
    photos[0].save(tmp_path / "photo.png")
    (code,) = re.findall(r"```python\n(.*?)```", (tmp_path / "plain/README.md").read_text(), re.DOTALL)
    exec(code, found := {"folder": str(tmp_path / "plain"), "photo": tmp_path / "photo.png"})
    inputs = model_inputs(ours.config.base, photos[:1], ours.config.base.prompt)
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
    assert isinstance(model.captioner, SharedPrefixCaptioner) == (family in ("smolvlm", "llava"))
    features = features_of(model, PHOTOS[:2])
    captions = encode_captions([["A", "red", "star."], ["Two", "dogs."]], model.captioner.tokenizer)[:, None]
    optimiser, losses = torch.optim.AdamW(model.captioner.adapter.values(), 1e-2), []
    for _ in range(5):
        losses.append(cross_entropy(model.captioner, features, captions))
        losses[-1].backward()
        optimiser.step()
        optimiser.zero_grad()
    assert losses[-1] < 0.95 * losses[0]
    for text in model.caption(PHOTOS[:2], must="Shiba Inu"):
        assert holds(text, ["Shiba Inu", "Shiba Inus"])
