import pytest
import torch
from PIL import Image

from raycap.models.hub import SIGLIP2, whole_folder
from raycap.tagging.siglip import ImageEncoder, checked_tagger


@pytest.mark.slow
def test_photos_get_transformers_embeddings_with_no_copy_of_a_weight_for_each_patch():
    from transformers import AutoImageProcessor, SiglipVisionModel

    gradients = (Image.radial_gradient("L"), Image.linear_gradient("L"))
    pictures = [gradient.convert("RGB").resize((224, 224)) for gradient in gradients]
    folder = whole_folder(SIGLIP2)
    inputs = AutoImageProcessor.from_pretrained(folder)(pictures, return_tensors="pt")
    with torch.no_grad():
        expected = SiglipVisionModel.from_pretrained(folder)(**inputs).pooler_output

    encoder = ImageEncoder(checked_tagger(SIGLIP2), torch.device("cpu"))
    with torch.profiler.profile(
        activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True
    ) as calls:
        embeddings = encoder.embed(pictures)
    torch.testing.assert_close(embeddings, expected, atol=1e-3, rtol=1e-3)
    a_weight_for_each_patch = [196, 768, 1536]
    assert not any(a_weight_for_each_patch in call.input_shapes for call in calls.events())
