import pytest
import torch

from raycap.errors import InputError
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


def test_the_lstm_runs_outside_cudas_autocast_and_inside_the_cpus():
    model, seen = LSTMCaptioner(CaptionerSettings(embedding=4, hidden=4), 9, 5), []
    model.lstm.register_forward_pre_hook(
        lambda *_: seen.extend(map(torch.is_autocast_enabled, ("cuda", "cpu")))
    )
    torch.set_autocast_enabled("cuda", True)  # `torch.autocast` would not, without a GPU
    try:
        with torch.autocast("cpu", torch.bfloat16):
            model(torch.randn(1, 1, 5), torch.tensor([[[3, 4, 0]]]))
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert seen == [False, True]
