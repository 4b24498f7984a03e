"""Small pictures, compared pixel by pixel."""

import torch
import torch.nn.functional as F
from torch import Tensor

_EDGES = 20.0  # with less, the background's colour outweighs the outline of a thing


def centred(pictures: Tensor) -> Tensor:
    """With what stands out from its usual colour in the middle: a caption says what is there, not where."""
    with torch.autocast(pictures.device.type, enabled=False):
        still = torch.eye(2, 3, device=pictures.device).expand(len(pictures), -1, -1)
        grid, seen = F.affine_grid(still, list(pictures.shape), align_corners=False), pictures.detach()
        contrast = (seen - seen.flatten(2).median(dim=2).values[:, :, None, None]).abs().sum(dim=1)
        middle = F.normalize(contrast.flatten(1) ** 2, p=1)[:, None] @ grid.flatten(1, 2)
        return F.grid_sample(pictures, grid + middle[:, None], padding_mode="border", align_corners=False)


def pixel_distance(first: Tensor, second: Tensor) -> Tensor:
    """(pictures,): the mean error of the colours, and the squared error of the edges."""
    error, each = first - second, (1, 2, 3)
    edges = error.diff(dim=2).square().mean(dim=each) + error.diff(dim=3).square().mean(dim=each)
    return error.abs().mean(dim=each) + _EDGES * edges
