from unittest.mock import Mock

import pytest
import torch

from raycap.methods.cross_entropy import cross_entropy
from raycap.methods.self_critical import CaptionTerms
from raycap.papers import turbo_step
from raycap.papers.equations import divergence, turbo_loss, unlabelled_loss
from raycap.papers.pixels import centred, pixel_distance
from tests import tiny


def set_up(folder, options=None):
    """The batch has only the columns that the loop streams."""
    bench = tiny.turbo_bench(folder, tiny.settings(options))
    networks = bench.networks()
    rows = bench.shards()[0].read(bench.stage("turbo").sources[0].columns)
    return bench.context, networks, bench.step("turbo", networks), bench.context.collate(rows)


def terms_of(step, side, batch, monkeypatch):
    """Alpha and the captions' terms of the side's last equation, with no update."""
    terms = []

    def equation(alpha, captions, *betas):
        terms.append((alpha, captions))
        return alpha

    step.gan.update = Mock(return_value={})
    for name in ("turbo_loss", "unlabelled_loss"):
        monkeypatch.setattr(turbo_step, name, equation)
    if side == "left":
        step.left(batch)
    else:
        batches = [batch, batch] if side == "bare" else [batch]
        step.right(batches, step.pseudo_labels(batches))
    return terms[-1]


def gradient(value, network):
    parts = torch.autograd.grad(value, list(network.parameters()), retain_graph=True, materialize_grads=True)
    return torch.cat([part.flatten() for part in parts])


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("side", "reached"),
    [
        ("left", {"alpha": [False, True], "reward": [True, True], "caption_loss": [True, True]}),
        ("right", {"alpha": [True, True], "reward": [True, False], "caption_loss": [True, False]}),
        ("bare", {"alpha": [True, True], "reward": [True, False], "caption_loss": [True, False]}),
    ],
)
def test_each_term_reaches_the_captioner_and_the_generator_as_it_should(
    tmp_path, monkeypatch, precision, side, reached
):
    _, networks, step, batch = set_up(tmp_path, {"precision": precision, "samples": 8})
    alpha, captions = terms_of(step, side, batch, monkeypatch)
    for term, expected in reached.items():
        value = alpha if term == "alpha" else getattr(captions, term)
        gradients = [gradient(value, network) for network in (networks.captioner, networks.gan.generator)]
        assert [bool(of_network.any()) for of_network in gradients] == expected
        assert torch.cat(gradients).isfinite().all()


def test_alpha_reaches_the_captioner_as_the_cross_entropy_of_the_pseudo_labels(tmp_path, monkeypatch):
    _, networks, step, batch = set_up(tmp_path)
    model = networks.captioner.eval()
    alpha, _ = terms_of(step, "right", batch, monkeypatch)
    expected = cross_entropy(model, batch.features, step.pseudo_label(batch))
    torch.testing.assert_close(gradient(alpha, model), gradient(expected, model))


def test_the_pre_trained_models_propose_and_draw_however_far_the_loop_has_come(tmp_path):
    _, networks, step, batch = set_up(tmp_path, {"turbo.steps": 8, "turbo.learning_rate": 0.1})
    at_the_start = step.pseudo_label(batch)
    for _ in range(3):
        step(batch)
    step.pseudo_label.by_photo.clear()
    step.pseudo_label.reranker.judges.drawn.clear()
    assert torch.equal(step.pseudo_label(batch), at_the_start)
    of_the_trained_models = step.term.bind(step.context, networks).pseudo_label(batch)
    assert not torch.equal(of_the_trained_models, at_the_start)


@pytest.mark.parametrize("classifier", [None, "test_convnext2.r160_in1k"])
@pytest.mark.parametrize("alpha", ["classes", "pixels", "damsm"])
def test_each_kind_of_alpha_is_zero_for_a_copy_and_trains_both_models(
    tmp_path, monkeypatch, alpha, classifier
):
    context, networks, step, batch = set_up(tmp_path, {"alpha": alpha, "judging.classifier": classifier})
    assert step.alpha(context, networks, batch, batch.small_pictures).abs().max() < 1e-5
    of_the_copy, *of_others = step.alpha(context, networks, batch.parts(1)[0], batch.small_pictures).tolist()
    assert abs(of_the_copy) < 1e-5 < min(of_others)
    value, _ = terms_of(step, "right", batch, monkeypatch)
    assert gradient(value, networks.captioner).any() and gradient(value, networks.gan.generator).any()


def test_pixels_tell_what_a_picture_shows_and_not_where():
    def picture(top, left, height=4, width=4):
        canvas = torch.full((1, 3, 16, 16), -0.5)
        canvas[0, 0, top : top + height, left : left + width] = 1.0
        return canvas

    torch.testing.assert_close(centred(picture(1, 9)), picture(6, 6))
    assert pixel_distance(centred(picture(1, 9)), centred(picture(11, 2))) < 1e-5
    assert pixel_distance(centred(picture(1, 9)), centred(picture(1, 1, 2, 8))) > 0.1
    torch.testing.assert_close(centred(flat := torch.zeros(1, 3, 16, 16)), flat)


def test_the_divergence_is_from_the_photo():
    real, drawn = (torch.distributions.Categorical(logits=torch.randn(3, 9)) for _ in range(2))
    torch.testing.assert_close(
        divergence(real.logits, drawn.logits), torch.distributions.kl_divergence(real, drawn)
    )


def test_the_losses_are_equations_7_and_9():
    terms = CaptionTerms(cross_entropy=None, reward=3.0, caption_loss=10.0)
    assert turbo_loss(5.0, terms, beta1=0.8, beta2=0.25) == pytest.approx(0.25 * 2 + 0.75 * (4 + 2))
    assert unlabelled_loss(5.0, terms, beta1=0.8) == pytest.approx(4 + 2)


@pytest.mark.parametrize(("seen", "column"), [("shrunk", "small_features"), ("photo", "features")])
def test_the_left_step_can_show_the_captioner_the_photo(tmp_path, monkeypatch, seen, column):
    _, networks, step, batch = set_up(tmp_path, {"left_sees": seen})
    networks.eval()
    alpha, captions = terms_of(step, "left", batch, monkeypatch)
    expected = cross_entropy(networks.captioner, getattr(batch, column), batch.captions)
    torch.testing.assert_close(captions.cross_entropy, expected)
    assert not gradient(captions.caption_loss, networks.gan.generator).any()
    assert gradient(alpha, networks.gan.generator).any()
