import pytest
import torch

from raycap.decoding import sampling
from raycap.decoding.sampling import greedy, sample
from raycap.lstm.model import build_captioner
from raycap.lstm.settings import CaptionerSettings
from raycap.text.vocabulary import END
from raycap.vlm.captioner import PromptedImages
from raycap.vlm.loading import load_captioner
from raycap.vlm.network import checked_base
from raycap.vlm.settings import Base
from raycap.vlm.shared_prefix import SharedPrefixCaptioner
from tests import tiny, tiny_bases


def base_that_ends_early(folder):
    """A captioner, and three photos for it."""
    base = checked_base(Base(name=tiny_bases.write_base(folder)))
    model = load_captioner(base, tiny.CPU, "float32")
    assert isinstance(model, SharedPrefixCaptioner)
    is_end = torch.nn.functional.one_hot(torch.tensor(model.tokenizer.hub_end_id), model.lm_head.out_features)
    model.lm_head.bias = torch.nn.Parameter(5.0 * is_end)
    image_tokens = torch.randn(3, 4, model.embed_tokens.embedding_dim)
    return model, PromptedImages(image_tokens.unbind(), [base.prompt] * 3)


@pytest.mark.parametrize("kind", ["lstm", "updown", pytest.param("base", marks=pytest.mark.slow)])
def test_dropping_the_finished_rows_changes_no_sample(tmp_path, kind):
    if kind == "base":
        model, features = base_that_ends_early(tmp_path)
    else:
        settings = CaptionerSettings(kind=kind, embedding=5, hidden=7)
        model = build_captioner(settings, tiny.vocabulary(6), 4).eval()
        features = torch.randn(3, 2, 4)
    found = []
    for keeps_rows in (True, False):
        torch.manual_seed(1)
        with torch.set_grad_enabled(keeps_rows):
            found.append(sample(model.prefill(features), 5, 12))
    assert len((found[0].ids != END).sum(dim=2).unique()) > 3
    torch.testing.assert_close(*found)


class Countdown:
    """Writes the token 1 as often as its photo's index says, and then ends."""

    photos, device = 6, tiny.CPU

    def __init__(self):
        self.rows_by_step = []

    def start(self, photo_of_row):
        return photo_of_row

    def step(self, state, tokens):
        self.rows_by_step.append(len(tokens))
        return torch.nn.functional.one_hot((state > 0).long(), 2).float().log(), state - 1

    def reorder(self, state, rows):
        return state[rows]


@pytest.mark.parametrize(
    ("device", "rows_by_step"), [("cpu", [6, 5, 4, 3, 2, 1]), ("cuda", [6] * 4 + [2] * 4)]
)
def test_sampling_stops_when_all_rows_have_ended(monkeypatch, device, rows_by_step):
    steps = sampling._steps_between_syncs(torch.device(device))
    monkeypatch.setattr(sampling, "_steps_between_syncs", lambda _: steps)
    ids = greedy(decoder := Countdown(), max_tokens=200).ids
    assert decoder.rows_by_step == rows_by_step
    assert ids.sum(dim=2).flatten().tolist() == list(range(6))
