"""The captions that people wrote, as an image-text model draws them."""

from collections.abc import Callable

import pyarrow as pa
import torch

from raycap.models.image_text import Matcher
from raycap.models.settings import BackboneSettings

FORMAT = 1
COLUMNS = ("captions",)
_PHOTOS = 8


class CaptionDrawer:
    """Gives each photo's row the embeddings of its captions, end to end."""

    def __init__(self, model: BackboneSettings, device: torch.device) -> None:
        self.matcher = Matcher(model, device)

    def __call__(self, table: pa.Table, count: Callable[[int], None]) -> pa.Table:
        groups, drawn = table["captions"].to_pylist(), []
        for start in range(0, len(groups), _PHOTOS):
            some = groups[start : start + _PHOTOS]
            together = self.matcher.draw([text for group in some for text in group])
            drawn += [own.flatten().tolist() for own in together.split(list(map(len, some)))]
            count(len(some))
        return table.append_column("drawn", pa.array(drawn, pa.list_(pa.float32())))
