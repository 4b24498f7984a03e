"""Which path a base takes. The shared one serves only where it gives the plain one's logits."""

import gc
from contextlib import suppress
from functools import cache

import torch
from PIL import Image

from raycap import home
from raycap.errors import RaycapError
from raycap.files import fingerprint, read_json, write_json
from raycap.models.base import (
    LoadedBase,
    Pictures,
    codec_of,
    config_of,
    inputs_of,
    processor_of,
    quantisation_of,
)
from raycap.models.hub import COMMITS
from raycap.models.memory import needs_of, room_on
from raycap.models.plain import PlainCaptioner
from raycap.models.precision import dtype_on
from raycap.models.pretrained import PretrainedCaptioner
from raycap.models.settings import DEFAULT_BASE, Base
from raycap.models.shared import SharedCaptioner
from raycap.settings import Precision

_LAYERS_TRIED = 2
_WIDE_WINDOW = 4096
"""No prompt and caption fill it."""


def captioner_on(base: Base, device: torch.device, precision: Precision) -> PretrainedCaptioner:
    needs = needs_of(base, device.type, dtype_on(device.type, precision), is_shared(base))
    needs.check(needs.process + needs.weights, room := room_on(device))
    captioner = (SharedCaptioner if needs.is_shared else PlainCaptioner)(LoadedBase(base, device, precision))
    captioner.needs, captioner.room = needs, room
    if isinstance(captioner, PlainCaptioner):
        captioner.check()
    return captioner


def encoder_of(base: Base, device: torch.device, precision: Precision) -> LoadedBase | Pictures:
    """What makes its features, without the text model."""
    return LoadedBase(base, device, precision, layers=0) if is_shared(base) else Pictures(base)


def channels_of(base: Base) -> int:
    return int(config_of(base).get_text_config().hidden_size) if is_shared(base) else Pictures.channels


def is_shared(base: Base) -> bool:
    """The answer is kept in the cache, so that no worker asks again."""
    if base.name == DEFAULT_BASE and base.revision in (None, COMMITS[base.name]) and not base.picture_size:
        return True  # the tests compare this one
    return _is_shared(Base(name=base.name, revision=base.revision, picture_size=base.picture_size))


@cache
def _is_shared(base: Base) -> bool:
    import transformers

    file = home.cache("bases", fingerprint([base.model_dump(), transformers.__version__]))
    if base.revision and file.is_file():
        return bool(read_json(file))
    answer = may_share(base) and _gives_equal_logits(base)
    with suppress(OSError):  # a served model may have no home
        write_json(file, answer)
    return answer


def may_share(base: Base) -> bool:
    """Whether all photos have as many tokens, in a causal text model whose layers all see the whole."""
    config, shapes = config_of(base), ((900, 300), (100, 100))
    text = config.get_text_config()
    has_turns = processor_of(base.name, base.revision).chat_template
    if config.is_encoder_decoder or quantisation_of(base) or not has_turns:
        return False
    if set(getattr(text, "layer_types", None) or ()) - {"full_attention"}:
        return False
    if (getattr(text, "sliding_window", None) or _WIDE_WINDOW) < _WIDE_WINDOW:
        return False
    return len({inputs_of(base, [Image.new("RGB", shape)])["input_ids"].shape for shape in shapes}) == 1


@torch.no_grad()
def _gives_equal_logits(base: Base) -> bool:
    """In float32, with the text model's first layers. Those after them are alike."""
    photos, codec = [Image.radial_gradient("L").convert("RGB")], codec_of(base)
    captions = torch.tensor([[codec.encode(["A", "grey", "disc."])]])
    logits = []
    with torch.random.fork_rng([]), torch.autocast("cpu", enabled=False):
        for kind in (PlainCaptioner, SharedCaptioner):
            try:
                model = kind(LoadedBase(base, torch.device("cpu"), "float32", _LAYERS_TRIED))
                features = model.prompted(model.encoder.features(photos), ["What is it?"])
                logits.append(model(features, captions))
                del model
                gc.collect()  # two large bases would not fit at once
            except RaycapError:
                raise
            except Exception:  # a family may break any of the shared path's assumptions, in any way
                return False
    return torch.allclose(logits[0], logits[1], atol=2e-3, rtol=1e-3)
