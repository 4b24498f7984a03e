import logging
import re

import pytest
import torch
from transformers import AutoModelForImageTextToText

import raycap
from raycap.vlm.captioner import PromptedImages
from raycap.vlm.config import VlmConfig
from raycap.vlm.export import export
from raycap.vlm.loading import load_captioner
from raycap.vlm.model import VlmModel
from raycap.vlm.network import checked_base
from raycap.vlm.processor import model_inputs
from raycap.vlm.settings import DEFAULT_SEARCH, Base, LoraSettings
from tests import tiny, tiny_bases

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("family", ["smolvlm", "pixtral"], ids=["shared prefix", "plain"])
@torch.no_grad()
def test_the_merged_weights_give_the_logits_of_the_lora_captioner(family, tmp_path):
    """At each token of a caption, and with another scale than the default adapter's."""
    name = tiny_bases.write_base(tmp_path / "base", family)
    base = checked_base(Base(name=name, lora=LoraSettings(rank=4, alpha=20)))
    captioner = load_captioner(base, tiny.CPU, "float32").eval()
    photo = tiny.scenes(8)[0].open()
    features = PromptedImages(captioner.encode_images([photo]), [base.prompt])
    ids = torch.tensor(captioner.tokenizer.encode(["A", "red", "star."]))

    without_adapter = captioner(features, ids[None, None])
    for weight in captioner.adapter.values():
        weight.normal_(std=0.1)
    with_adapter = captioner(features, ids[None, None])
    assert (with_adapter - without_adapter).abs().max() > 0.5

    config = VlmConfig(base=base, search=DEFAULT_SEARCH, precision="float32")
    VlmModel(config, captioner).save(tmp_path / "model")
    export(tmp_path / "model", tmp_path / "export")
    merged = AutoModelForImageTextToText.from_pretrained(tmp_path / "export")

    inputs = model_inputs(base, [photo], base.prompt)
    inputs["input_ids"] = torch.cat([inputs["input_ids"], captioner.to_hub_ids(ids)[None, :-1]], dim=1)
    del inputs["attention_mask"]
    logits = captioner.from_hub_logits(merged(**inputs).logits[0, -len(ids) :])
    torch.testing.assert_close(logits, with_adapter, atol=2e-3, rtol=1e-3)


def test_paligemmas_readme_runs_without_a_warning(tmp_path, caplog, monkeypatch):
    raycap.load(tiny_bases.write_base(tmp_path / "base", "paligemma"), "cpu").save(tmp_path / "model")
    export(tmp_path / "model", tmp_path / "export")
    tiny.scenes(8)[0].open().save(tmp_path / "photo.png")
    (code,) = re.findall(r"```python\n(.*?)```", (tmp_path / "export/README.md").read_text(), re.DOTALL)

    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    caplog.clear()
    exec(code, found := {"folder": str(tmp_path / "export"), "photo": tmp_path / "photo.png"})
    assert "caption" in found and "PaliGemmaProcessor" not in caplog.text
