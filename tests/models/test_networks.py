import numpy as np
import pytest
import torch

from raycap.errors import InputError
from raycap.models.backbone import Backbone, check_network, folded
from raycap.models.painter import ConditioningAugmentation
from raycap.models.settings import DrawingSettings, TextEncoderSettings
from raycap.papers.attngan import Gan
from raycap.papers.damsm import Damsm
from raycap.text.vocabulary import Vocabulary
from tests import tiny

DRAWING = DrawingSettings(size=32, stages=3, width=4, discriminator_width=4)


@pytest.mark.parametrize(
    ("name", "regions"),
    [("test_resnet.r160_in1k", 4), ("test_vit.r160_in1k", 100), ("test_mambaout", 4)],
    ids=["channels first", "tokens", "channels last"],
)
def test_any_kind_of_timm_model_gives_regions_and_a_posterior(name, regions):
    backbone = Backbone(name, pretrained=False).train()
    pictures = torch.rand(2, 3, 16, 16, requires_grad=True)
    view = backbone(pictures, 64)
    assert view.regions.shape == (2, regions, backbone.channels)
    assert view.log_posterior.exp().sum(dim=1).tolist() == pytest.approx([1, 1], abs=1e-4)
    view.log_posterior[:, 0].sum().backward()
    assert pictures.grad.any() and not backbone.network.training
    assert all(parameter.grad is None for parameter in backbone.parameters())


@pytest.mark.parametrize("name", ["resnet18", "test_resnet.r160_in1k"])
def test_a_resnet_with_folded_batch_norms_computes_the_same(name):
    network, pictures = Backbone(name, pretrained=False).network, torch.rand(2, 3, 32, 32)
    for norm in (module for module in network.modules() if isinstance(module, torch.nn.BatchNorm2d)):
        for part in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
            part.uniform_(0.5, 1.5)
    copy = folded(network, torch.float32)
    assert not any(isinstance(module, torch.nn.BatchNorm2d) for module in copy.layer4.modules())
    torch.testing.assert_close(copy(pictures), network(pictures), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", ["resnet5000", "resnet50.nobody"])
def test_an_unknown_backbone_is_refused(name):
    with pytest.raises(InputError, match="not a timm model"):
        check_network(name, pretrained=False)


def test_a_backbone_without_a_head_cannot_give_alpha():
    with pytest.raises(InputError, match=r"--judging\.classifier"):
        check_network("vit_small_patch14_dinov2.lvd142m", pretrained=False, classifies=True)


def test_a_captions_attention_and_drawing_do_not_depend_on_its_batch_mates():
    encode = Damsm(TextEncoderSettings(width=8), 9, 4).text.eval()
    generator = Gan(DRAWING, 8).generator.eval()
    noise = generator.noise(3)
    together = generator(encode(torch.tensor([[5, 6, 7, 8, 0], [2, 3, 0, 0, 0], [0, 0, 0, 0, 0]])), noise)
    alone = generator(encode(torch.tensor([[2, 3, 0]])), noise[1:2])
    assert [picture.shape[-1] for picture in together.pictures] == [8, 16, 32]
    for ours, theirs in zip(alone.attention, together.attention, strict=True):
        torch.testing.assert_close(ours[0], theirs[1, :3])
        assert not theirs[1, 3:].any()
    torch.testing.assert_close(alone.pictures[-1][0], together.pictures[-1][1])
    assert together.pictures[-1][2].isfinite().all()


def test_conditioning_augmentation_reports_its_kl_divergence():
    layer, sentence = ConditioningAugmentation(5, 3), 3 * torch.randn(4, 5)
    mean, divergence = layer(sentence, torch.zeros(4, 3))
    deviation = layer(sentence, torch.ones(4, 3))[0] - mean
    normal = torch.distributions.Normal
    torch.testing.assert_close(
        divergence, torch.distributions.kl_divergence(normal(mean, deviation), normal(0, 1)).mean()
    )


def test_the_average_closes_on_the_generator_geometrically():
    gan = Gan(DRAWING, 8)
    start = gan.average.painters[0].bias.clone()
    gan.generator.painters[0].bias.data += 1
    for _ in range(3):
        gan.update_average(0.9)
    torch.testing.assert_close(gan.average.painters[0].bias, start + 1 - 0.9**3)


def test_word_vectors_reach_their_own_rows():
    model, vocabulary = tiny.captioner(4), Vocabulary(["dog", "cat"])
    before = model.embedding.weight.clone()
    model.start_from_vectors(vocabulary, {"cat": np.array([3, -3, 3, 3, -3], np.float32)})
    assert model.embedding.weight[3].tolist() == [1, -1, 1, 1, -1]
    assert torch.equal(model.embedding.weight[:3], before[:3])
