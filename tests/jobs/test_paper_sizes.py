"""Both papers' networks at the real widths of the `paper` preset, for one step."""

import pytest
from safetensors import safe_open

from raycap.runs.events import Progress
from tests import local, tiny, tiny_ps3

pytestmark = pytest.mark.long
PAPER = {"preset": "paper", "device": "cpu", "backbone.pretrained": False, "java_metrics": False}
PAPER |= {"captioner.min_count": 1}


def briefly(*stages):
    return {f"{stage}.{name}": value for stage in stages for name, value in (("steps", 1), ("batch_size", 2))}


def shapes(file, network):
    with safe_open(file, "pt") as weights:
        names = [name for name in list(weights.keys()) if name.startswith(f"{network}.")]
        return {tuple(weights.get_slice(name).get_shape()) for name in names}


def test_the_loop_updates_attngan_at_256_pixels(tmp_path):
    settings = tiny.settings({"samples": 2}, base=PAPER)
    assert (settings.drawing.width, settings.drawing.discriminator_width) == (48, 96)
    bench = tiny.turbo_bench(tmp_path, settings, train=2, val=1)
    networks, batch = bench.networks(), bench.batch()
    assert batch.small_pictures.shape == (2, 3, 256, 256)
    assert sum(weight.numel() for weight in networks.gan.discriminators.parameters()) > 100e6

    learners = [networks.captioner, networks.gan.generator, *networks.gan.discriminators]
    before = [next(network.parameters()).clone() for network in learners]
    terms = bench.step("turbo", networks)(batch)
    assert all(value.isfinite().all() for value in terms.values())
    for old, network in zip(before, learners, strict=True):
        assert not old.equal(next(network.parameters()))


def test_ps3_trains_up_down_with_1000_units_on_resnet_101(tmp_path):
    options = PAPER | briefly("xe", "ps3") | {"hold_out": "star", "actors": 0, "actor_gpus": 0}
    options |= {"data": str(tiny.write_coco(tmp_path / "coco", train=6, val=1))}
    options |= {"captioner.vectors": str(tiny_ps3.write_vectors(tmp_path / "vectors.txt"))}
    result = local.run("ps3", options, tmp_path / "run")

    assert (4 * 1000, 1000) in shapes(
        tmp_path / "run/checkpoints/ps3.safetensors", "captioner"
    )  # an LSTM's gates
    assert result.model.channels == 2048 and {"baseline", "ps3"} <= result.scores.keys()
    (last_step,) = (e for e in result.events if isinstance(e, Progress) and e.stage == "ps3" and e.step == 1)
    assert 0 < last_step.terms["completion_cross_entropy"] < float("inf")
