from unittest.mock import Mock

import pytest
import torch

from raycap.errors import InputError
from raycap.models import precision
from raycap.models.backbone import Backbone, check_network
from raycap.models.lstm import LSTMCaptioner
from raycap.models.settings import CaptionerSettings


@pytest.mark.parametrize("name", ["crossvit_tiny_240.in1k", "coat_tiny.in1k", "volo_d1_224.sail_in1k"])
def test_branches_and_undeclared_class_tokens_give_a_grid(name):
    with torch.device("meta"):
        backbone = Backbone(name, pretrained=False)
        view = backbone(torch.zeros(2, 3, 32, 32), 224)
    assert view.grid(3).shape == (2, 9, backbone.channels) and view.log_posterior.shape == (2, 1000)


@pytest.mark.parametrize(("name", "side"), [("test_vit.r160_in1k", 160), ("test_resnet.r160_in1k", 64)])
def test_a_network_says_at_which_size_it_sees(name, side):
    assert Backbone(name, pretrained=False).side_for(64) == side


@pytest.mark.parametrize(
    ("name", "message"), [("halonet26t.a1h_in1k", "give it 256"), ("efficientvim_m1.e300_in1k", "no grid")]
)
def test_a_network_that_would_crash_a_worker_is_refused_first(name, message):
    with pytest.raises(InputError, match=message):
        check_network(name, pretrained=False, size=224)


@pytest.mark.parametrize(("device", "is_fast"), [("cuda", True), ("cpu", True), ("cpu", False)])
def test_an_lstm_is_autocast_only_on_a_cpu_that_is_fast_at_bfloat16(device, is_fast, monkeypatch):
    monkeypatch.setattr(precision, "has_fast_bfloat16", lambda kind: is_fast)
    torch.set_autocast_enabled(device, True)  # `torch.autocast` would not, without a GPU
    try:
        with precision.lstm_precision(Mock(is_cpu=device == "cpu", device=torch.device(device))):
            assert torch.is_autocast_enabled(device) == (device == "cpu" and is_fast)
    finally:
        torch.set_autocast_enabled(device, False)


@pytest.mark.parametrize(
    ("name", "avx512_bf16", "amx", "is_fast"),
    [
        ("AMD EPYC 9R45", True, False, True),
        ("AMD EPYC 7R13", False, False, False),
        ("Intel Xeon", True, True, True),
        ("Intel Xeon", True, False, False),
    ],
)
def test_an_intel_cpu_is_fast_at_bfloat16_only_with_amx(name, avx512_bf16, amx, is_fast, monkeypatch):
    cpu = {"cpu_name": name, "amx_bf16": amx}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: cpu, raising=False)
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: avx512_bf16)
    assert precision.has_fast_bfloat16.__wrapped__("cpu") == is_fast


def test_the_lstm_captioner_runs_in_bfloat16_on_any_cpu():
    model = LSTMCaptioner(CaptionerSettings(embedding=4, hidden=4), 9, 5).eval()
    inputs = torch.randn(1, 1, 5), torch.tensor([[[3, 4, 0]]])
    with precision.autocast(torch.device("cpu"), "bfloat16"):
        logits = model(*inputs)
    torch.testing.assert_close(logits.float(), model(*inputs), atol=0.05, rtol=0)
