"""The spaces in which a small drawing is compared with a photo.

A caption says what a photo shows, and not where. So neither space depends much on where things are.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from raycap.lstm.backbone import resize
from raycap.papers.pixels import centred

_SIDE = 32
_LEVELS_OF_A_CHANNEL = 6
_CENTRE_SPREAD = 0.45
"""The standard deviation of the pixels' weights, where a picture reaches from -1 to 1."""


def colours(pictures: Tensor) -> Tensor:
    """(pictures, bins): a colour histogram in which the middle of a picture counts most.

    It holds the roots of the shares, so that a patch of colour is not lost beside a large background.
    """
    channels = _small(pictures).flatten(2)  # (pictures, 3, pixels)
    levels = torch.linspace(-1, 1, _LEVELS_OF_A_CHANNEL, device=pictures.device)
    # (pictures, 3, pixels, levels): a value is shared between the two levels beside it
    shares = F.relu(1 - (channels[..., None] - levels).abs() / (levels[1] - levels[0]))
    red, green, blue = shares.unbind(dim=1)

    positions = torch.linspace(-1, 1, _SIDE, device=pictures.device)
    along_a_side = torch.exp(-0.5 * (positions / _CENTRE_SPREAD) ** 2)
    weights = torch.outer(along_a_side, along_a_side).flatten()  # (pixels,)

    red_and_green = (red[..., None] * green[:, :, None]).flatten(2)  # (pictures, pixels, levels ** 2)
    histogram = red_and_green.transpose(1, 2) @ (blue * weights[:, None] / weights.sum())
    return histogram.flatten(1).sqrt()


def edges(pictures: Tensor) -> Tensor:
    """(pictures, values): how each colour changes from pixel to pixel, once the object is in the middle."""
    moved = centred(_small(pictures))
    vertical = moved.diff(dim=2).flatten(1)
    horizontal = moved.diff(dim=3).flatten(1)
    return torch.cat([vertical, horizontal], dim=1)


def _small(pictures: Tensor) -> Tensor:
    return resize(pictures.float(), _SIDE)
