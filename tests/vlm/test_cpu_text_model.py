"""The decoder's own Llama against transformers', which teacher forcing runs."""

import pytest
import torch

from raycap.data.images import open_image
from raycap.decoding.protocol import encode_captions, token_mask
from raycap.decoding.scoring import token_log_probabilities
from raycap.vlm import cpu_text_model
from raycap.vlm.captioner import PromptedImages
from raycap.vlm.loading import load_captioner
from raycap.vlm.network import checked_base
from raycap.vlm.settings import Base
from tests import tiny, tiny_bases

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-4), ("bfloat16", 0.05)])
@torch.no_grad()
def test_it_follows_an_adapter_that_changes_between_searches(precision, tolerance, tmp_path):
    base = checked_base(Base(name=tiny_bases.write_base(tmp_path / "base")))
    captioner = load_captioner(base, tiny.CPU, precision)
    if not cpu_text_model.can_run(captioner.text_model):
        pytest.skip("oneDNN has no kernels for this processor")
    images = captioner.encode_images([open_image(scene.image) for scene in tiny.scenes(8)[:2]])
    features = PromptedImages(images, ["Go", "Describe the image."])
    ids = encode_captions([["A", "red", "star."], ["Two", "dogs."]], captioner.tokenizer)
    is_token = token_mask(ids)

    rounds = []
    for _ in range(2):  # at first the adapter is zero
        distributions = captioner.next_token_distribution(captioner(features, ids[:, None]))
        expected = distributions.gather(1, ids[is_token][:, None])[:, 0]
        rounds.append(token_log_probabilities(captioner.prefill(features), ids)[is_token])
        torch.testing.assert_close(rounds[-1], expected, atol=tolerance, rtol=0)
        for weight in captioner.adapter.values():
            weight.normal_(std=0.1)
    assert not torch.allclose(*rounds, atol=2 * tolerance)
