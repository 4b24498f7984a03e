import copy
from dataclasses import replace

import pytest
import torch

from raycap.engine.loop import Learner
from tests import tiny


def set_up(folder, stage, options=None, base=tiny.OPTIONS, images=4, device=tiny.CPU):
    bench = tiny.turbo_bench(folder, tiny.settings(options, base), device, train=images, val=1)
    networks = bench.networks()
    networks.damsm.requires_grad_(stage == "damsm").train(stage == "damsm")
    return bench, networks, bench.step(stage, networks), bench.batch()


def changed(before, after):
    return any(
        not torch.equal(old, new) for old, new in zip(before.parameters(), after.parameters(), strict=True)
    )


@pytest.mark.parametrize("stage", ["turbo", "baseline"])
def test_a_step_updates_each_model_twice_and_damsms_image_side_once(tmp_path, monkeypatch, stage):
    bench, networks, step, batch = set_up(tmp_path, stage)
    updated, apply = [], Learner.apply_gradients

    def watch(learner):
        before = copy.deepcopy(learner.network)
        assert any(parameter.grad is not None and parameter.grad.any() for parameter in learner.parameters)
        apply(learner)
        assert changed(before, learner.network)
        updated.append(learner.network)

    monkeypatch.setattr(Learner, "apply_gradients", watch)
    step(batch)
    learners = [networks.captioner, networks.gan.generator, networks.gan.discriminators, networks.damsm.image]
    assert [updated.count(network) for network in learners] == [2, 2, 2, 1] and len(updated) == 7
    assert all(
        parameter.grad is None
        for parameter in (*networks.parameters(), *bench.observer.backbone.parameters())
    )


@pytest.mark.parametrize(("stage", "depends"), [("baseline", False), ("turbo", True)])
def test_the_controls_captioner_owes_nothing_to_the_generator(tmp_path, stage, depends):
    def trained(tint):
        torch.manual_seed(0)
        _, networks, step, batch = set_up(tmp_path, stage)
        networks.gan.generator.painters[-1].bias.data += tint
        step(batch)
        return networks.captioner

    assert changed(trained(0), trained(1)) == depends


@pytest.mark.parametrize("stage", ["xe", "damsm", "gan", "baseline", "turbo"])
def test_one_flat_image_with_empty_captions_gives_no_nan(tmp_path, stage):
    _, networks, step, batch = set_up(tmp_path, stage, images=1)
    networks.captioner.output.bias.data[0] = 50
    flat = {
        name: torch.zeros_like(getattr(batch, name))
        for name in ("features", "small_regions", "small_pictures")
    }
    terms = step(replace(batch, **flat))
    assert all(value.isfinite().all() for value in (*terms.values(), *networks.parameters()))


@pytest.mark.parametrize(
    ("stage", "term"), [("xe", "cross_entropy"), ("damsm", "word"), ("damsm", "sentence")]
)
def test_pre_training_fits_a_batch(tmp_path, stage, term):
    options = {f"{stage}.steps": 60, f"{stage}.learning_rate": 0.02}
    _, _, step, batch = set_up(tmp_path, stage, options)
    losses = [step(batch)[term].item() for _ in range(60)]
    assert sum(losses[-5:]) < 0.5 * sum(losses[:5])


@pytest.mark.slow
def test_one_step_of_the_paper_architecture_runs(tmp_path):
    paper = {"preset": "paper", "backbone.pretrained": False, "samples": 2}
    paper |= {"drawing.width": 4, "drawing.discriminator_width": 4}
    bench, networks, step, batch = set_up(tmp_path, "turbo", base=paper, images=2)
    assert bench.observer.classifier.name.startswith("inception_v3")
    assert batch.small_pictures.shape == (2, 3, 256, 256) and len(networks.gan.discriminators) == 3
    before = copy.deepcopy(networks.gan.generator)
    assert all(value.isfinite() for value in step(batch).values())
    assert changed(before, networks.gan.generator)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("stage", ["xe", "damsm", "gan", "baseline", "turbo"])
def test_each_stage_runs_on_a_gpu(tmp_path, stage):
    bench, networks, step, batch = set_up(tmp_path, stage, {"precision": "auto"}, device=torch.device("cuda"))
    assert all(value.is_cuda and value.isfinite() for value in step(batch).values())
    assert len(bench.trained_model(networks.eval()).caption_features(batch.features)) == 4


@pytest.mark.parametrize("stage", ["xe", "damsm", "gan", "baseline", "turbo"])
def test_no_tensor_is_left_to_the_default_device(tmp_path, stage):
    """On a GPU the default device is the wrong one. Here `meta` is, and a tensor that lands on it fails."""
    bench, networks, step, batch = set_up(tmp_path, stage)
    step(batch)  # PyTorch's optimisers make their own state on the default device
    bench.model.backbone(bench.device)  # it is built at its first use, and then moved
    rows = bench.rows()
    with torch.device("meta"):
        terms = step(bench.context.collate(rows))
        model = bench.trained_model(networks.eval())
        assert model.pixels(model.caption_features(batch.features), list("abcd")).is_cpu
    assert all(value.is_cpu for value in terms.values())
