import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from skimage import data

from raycap.models.precision import has_fast_bfloat16
from raycap.vlm.cpu_tower import Int8Linear, _attention_head_by_head
from raycap.vlm.network import FrozenBase
from raycap.vlm.settings import DEFAULT_BASE, Base
from tests import tiny

on_x86 = pytest.mark.skipif("AVX" not in torch.backends.cpu.get_cpu_capability(), reason="needs AVX2")


def test_the_quick_attention_equals_the_fused_one():
    queries, keys, values = (torch.randn(2, 9, 3, 8).transpose(1, 2) for _ in range(3))
    expected = F.scaled_dot_product_attention(queries, keys, values, scale=0.3).transpose(1, 2)
    torch.testing.assert_close(
        _attention_head_by_head(None, queries, keys, values, None, scaling=0.3)[0], expected
    )


@on_x86
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_an_8_bit_layer_is_close_for_each_token_whatever_the_others_hold(dtype):
    if dtype == torch.bfloat16 and not has_fast_bfloat16("cpu"):
        pytest.skip("needs fast bfloat16")
    layer, inputs = torch.nn.Linear(256, 40, dtype=dtype), torch.randn(2, 500, 256, dtype=dtype)
    layer.weight[0] = 1  # with the second token, the largest sums that there are
    inputs[0, 0], inputs[0, 1], inputs[0, 2] = 1000 * inputs[0, 0], 1, 0
    found, expected = Int8Linear(layer)(inputs), layer(inputs)
    assert found[0, 1, 0].item() == pytest.approx(256, rel=0.01)
    assert ((found - expected)[..., 1:].norm(dim=2) / expected[..., 1:].norm(dim=2)).max() < 0.03
    assert torch.equal(Int8Linear(layer)(inputs[1:]), found[1:])


@on_x86
@pytest.mark.slow
def test_an_8_bit_layer_does_not_overflow_where_onednn_is_kept_from_vnni():
    script = """
import torch
from raycap.vlm.cpu_tower import Int8Linear
layer = torch.nn.Linear(768, 64).requires_grad_(False)
layer.weight[:], layer.bias[:] = 1, 0
print(Int8Linear(layer)(torch.ones(1024, 768)).min().item())
"""
    environment = os.environ | {"ONEDNN_MAX_CPU_ISA": "AVX2"}
    smallest_sum = float(subprocess.check_output([sys.executable, "-c", script], env=environment))
    assert smallest_sum == pytest.approx(768, rel=0.01)


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize("with_bfloat16", {False, has_fast_bfloat16("cpu")})
def test_the_default_tower_in_8_bits_gives_nearly_the_exact_tokens(with_bfloat16, monkeypatch):
    monkeypatch.setattr("raycap.models.precision.has_fast_bfloat16", lambda device: with_bfloat16)
    photo = Image.fromarray(data.coffee())
    quantised, exact = (
        FrozenBase(Base(name=DEFAULT_BASE), tiny.CPU, precision, text_layers=0).image_tokens([photo])
        for precision in ("auto", "float32")
    )
    assert 0.985 < F.cosine_similarity(quantised, exact, dim=2).mean() < 0.9999
