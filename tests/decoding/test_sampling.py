import pytest
import torch

from raycap.decoding.sampling import sample
from raycap.models.base import LoadedBase, checked_base
from raycap.models.settings import Base, CaptionerSettings
from raycap.models.shared import SharedCaptioner
from raycap.models.trained import build_captioner
from raycap.text.vocabulary import END
from tests import tiny, tiny_bases


@pytest.mark.parametrize("kind", ["lstm", "updown", pytest.param("base", marks=pytest.mark.slow)])
def test_dropping_the_finished_rows_changes_no_sample(tmp_path, kind):
    if kind == "base":
        base = LoadedBase(checked_base(Base(name=tiny_bases.write_base(tmp_path))), tiny.CPU, "float32")
        model, features = SharedCaptioner(base), torch.randn(3, 4, base.channels)
        ends = torch.nn.functional.one_hot(torch.tensor(model.codec.end), model.head.out_features)
        model.head.register_forward_hook(lambda module, inputs, logits: logits + 5 * ends)
    else:
        model = build_captioner(CaptionerSettings(kind=kind, embedding=5, hidden=7), 6, 4).eval()
        features = torch.randn(3, 2, 4)
    found = []
    for keeps_rows in (True, False):
        torch.manual_seed(1)
        with torch.set_grad_enabled(keeps_rows):
            found.append(sample(model, features, 5, 12))
    assert len((found[0].ids != END).sum(dim=2).unique()) > 3
    torch.testing.assert_close(*found)
