"""A text-to-image pipeline of diffusers, frozen."""

import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image

from raycap.errors import InputError
from raycap.files import file_fingerprint, fingerprint
from raycap.models.hub import is_folder, quietly
from raycap.models.precision import dtype_on
from raycap.settings import Precision

_SAFE: dict[str, Any] = {"use_safetensors": True, "trust_remote_code": False}
_DISTILLED = re.compile("turbo|schnell|lightning|lcm|sprint", re.IGNORECASE)
"""These draw in a few steps and without guidance, which only their names tell."""
_AT_ONCE = 8


@dataclass(frozen=True)
class Pipeline:
    name: str
    revision: str
    """The hub's commit, or a hash of the folder's weights."""

    @classmethod
    def checked(cls, name: str) -> Self:
        """With its weights on disk. It is loaded once, so that no worker fails after the pre-training."""
        try:
            import diffusers
        except ImportError:
            raise InputError(f"--draws {name} needs diffusers; run `pip install raycap[draws]`.") from None
        try:
            if is_folder(name):
                files = sorted(Path(name).glob("*/*.safetensors"))
                own = cls(name, fingerprint(list(map(file_fingerprint, files))))
            else:
                own = cls(name, Path(diffusers.DiffusionPipeline.download(name, **_SAFE)).name)
            own.load(torch.device("cpu"), "bfloat16")
        except Exception as error:  # diffusers and the hub's client have no common class of errors
            raise InputError(
                f"--draws {name}: cannot be loaded ({' '.join(str(error).split())[:200]}); "
                "give a text-to-image pipeline with safetensors weights."
            ) from None
        return own

    def load(
        self, device: torch.device, precision: Precision
    ) -> Callable[[Sequence[str]], list[Image.Image]]:
        import diffusers

        diffusers.utils.logging.disable_progress_bar()
        kind: Any = diffusers.AutoPipelineForText2Image
        revision, dtype = None if is_folder(self.name) else self.revision, dtype_on(device.type, precision)
        with quietly():
            pipeline = kind.from_pretrained(self.name, revision=revision, dtype=dtype, **_SAFE).to(device)
        pipeline.set_progress_bar_config(disable=True)
        is_distilled = _DISTILLED.search(Path(self.name).name)
        pace = (
            {"num_inference_steps": 4, "guidance_scale": 0.0} if is_distilled else {"num_inference_steps": 20}
        )
        pace = {name: own for name, own in pace.items() if name in inspect.signature(pipeline).parameters}

        @torch.autocast(device.type, enabled=False)
        def draw(texts: Sequence[str]) -> list[Image.Image]:
            """All from the same noise, so that the pictures differ by their words."""
            pictures = []
            for part in (list(texts[at : at + _AT_ONCE]) for at in range(0, len(texts), _AT_ONCE)):
                noises = [torch.Generator().manual_seed(0) for _ in part]
                pictures += pipeline(prompt=part, generator=noises, **pace).images
            return pictures

        return draw
