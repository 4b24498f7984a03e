from dataclasses import replace

import pytest
import torch

from raycap.methods.finetune import cross_entropy
from raycap.papers.equations import divergence, turbo_loss
from raycap.papers.pretrain import CaptionTerms
from tests import tiny
from tests.oracles import all_samples, log_probability


def set_up(folder, options=None):
    context = tiny.context(folder, tiny.settings(options))
    networks = tiny.networks(context)
    loop = tiny.step("turbo", context, networks).loop
    return context, networks, loop, context.collate(tiny.rows(context.corpus))


def gradient(value, network):
    parts = torch.autograd.grad(value, list(network.parameters()), retain_graph=True, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("side", "term", "reaches_captioner", "reaches_generator"),
    [
        ("left", "alpha", False, True),
        ("left", "reward", True, True),
        ("left", "caption_loss", True, True),
        ("right", "alpha", True, True),
        ("right", "reward", True, False),
        ("right", "caption_loss", True, False),
    ],
)
def test_each_term_reaches_the_models_it_should_and_no_other(
    tmp_path, precision, side, term, reaches_captioner, reaches_generator
):
    context, networks, loop, batch = set_up(tmp_path, {"precision": precision})
    with context.autocast():
        terms = getattr(loop, side)(batch)
    value = terms.alpha if term == "alpha" else getattr(terms.captions, term)
    for network, reached in (
        (networks.captioner, reaches_captioner),
        (networks.gan.generator, reaches_generator),
    ):
        assert gradient(value, network).isfinite().all()
        assert bool(gradient(value, network).any()) == reached


def test_alphas_policy_gradient_is_the_exact_gradient_of_its_expectation(tmp_path, monkeypatch):
    context, networks, loop, batch = set_up(tmp_path, {"search.max_words": 1, "samples": 2})
    model, features, copies = tiny.captioner(4, context.backbone.channels), batch.features[0], 1500
    generator = networks.gan.generator.eval().requires_grad_(False)
    noise = generator.noise(1)
    monkeypatch.setattr(generator, "noise", lambda count: noise.expand(count, -1))
    # Untrained networks barely tell captions apart, so both are made sharper.
    generator.painters[-1].weight *= 3000
    context.backbone.network.head.fc.weight *= 30

    exact = 0
    for ids in all_samples(4, 2):
        drawn = context.observer(generator(networks.damsm.text(torch.tensor([ids])), noise).pictures[-1])
        exact += (
            log_probability(model, features, ids).exp()
            * divergence(batch.small_log_posterior[0], drawn.log_posterior)[0]
        )
    many = replace(
        batch,
        references=[batch.references[0]] * copies,
        captions=torch.zeros(copies, 1, 1, dtype=torch.long),
        features=features.expand(copies, -1, -1),
        small_log_posterior=batch.small_log_posterior[0].expand(copies, -1),
    )
    sampled = replace(loop, caption=replace(loop.caption, model=model)).right(many).alpha
    assert (gradient(sampled, model) - gradient(exact, model)).norm() < 0.15 * gradient(exact, model).norm()


def test_all_samples_of_an_image_are_drawn_with_the_same_noise(tmp_path):
    _, networks, loop, batch = set_up(tmp_path)
    noises = []
    networks.gan.generator.register_forward_pre_hook(lambda module, inputs: noises.append(inputs[1]))
    loop.right(batch)
    assert len(noises) == 3 and all(torch.equal(noise, noises[0]) for noise in noises)
    assert not torch.equal(noises[0][0], noises[0][1])


@pytest.mark.parametrize("classifier", [None, "test_convnext2.r160_in1k"])
def test_alpha_of_a_photo_against_its_own_small_copy_is_zero(tmp_path, classifier):
    context, _, _, batch = set_up(tmp_path, {"judging.classifier": classifier, "judging.size": 64})
    seen = context.observer(batch.small_pictures).log_posterior
    assert divergence(batch.small_log_posterior, seen).abs().max() < 1e-6
    assert divergence(batch.small_log_posterior, seen.roll(1, dims=0)).min() > 1e-4


@pytest.mark.parametrize("alpha", ["classes", "pixels", "damsm"])
def test_each_kind_of_alpha_is_zero_for_a_copy_and_trains_both_models_from_its_stream(tmp_path, alpha):
    context, networks, loop, _ = set_up(tmp_path, {"alpha": alpha})
    columns = context.stages["turbo"].sources[0].columns
    batch = context.collate(context.corpus.captioned[0].read(columns))
    assert loop.distance(batch, batch.small_pictures).abs().max() < 1e-5
    others = loop.distance(batch, rolled := batch.small_pictures.roll(1, dims=0))
    assert others.min() > 1e-4
    torch.testing.assert_close(loop.distance(batch, rolled, context.observer(rolled)), others)
    value = loop.right(batch).alpha
    assert gradient(value, networks.captioner).any() and gradient(value, networks.gan.generator).any()


def test_alpha_is_the_kl_divergence_from_the_photo():
    real, drawn = (torch.distributions.Categorical(logits=torch.randn(3, 9)) for _ in range(2))
    torch.testing.assert_close(
        divergence(real.logits, drawn.logits), torch.distributions.kl_divergence(real, drawn)
    )


def test_the_loss_is_equation_7():
    terms = CaptionTerms(cross_entropy=None, reward=3.0, caption_loss=10.0, samples=None)
    assert turbo_loss(5.0, terms, beta1=0.8, beta2=0.25) == pytest.approx(0.25 * 2 + 0.75 * (4 + 2))


@pytest.mark.parametrize(("seen", "column"), [("shrunk", "small_features"), ("photo", "features")])
def test_the_left_step_can_show_the_captioner_the_photo_in_place_of_the_drawing(tmp_path, seen, column):
    context, networks, loop, _ = set_up(tmp_path, {"left_sees": seen})
    (source,) = context.stages["turbo"].sources
    batch = context.collate(tiny.rows(context.corpus).select(source.columns))
    networks.eval()
    terms = loop.left(batch)
    expected = cross_entropy(networks.captioner, getattr(batch, column), batch.captions)
    torch.testing.assert_close(terms.captions.cross_entropy, expected)
    assert not gradient(terms.captions.caption_loss, networks.gan.generator).any()
    assert gradient(terms.alpha, networks.gan.generator).any()
