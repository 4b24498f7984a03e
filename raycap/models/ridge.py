"""A drawing model without pixels: from a caption straight to a photo's features."""

from typing import NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor


class RidgeDrawer(NamedTuple):
    """Draws a caption as a mix of the captioned photos, by how well it describes each of them.

    The drawing is the slope of a ridge regression from a photo's features to the caption's score on it.
    So its product with any other photo predicts the caption's score there.
    """

    slopes: Tensor  # (photos, channels)
    centre: Tensor  # (channels,): what all photos share, and so says nothing of one
    offset: Tensor  # (channels,): their mean once they have length 1

    @classmethod
    def fit(cls, features: Tensor, ridge: float) -> Self:
        """From the (photos, regions, channels) features of the captioned photos."""
        centre = _pooled(features).mean(dim=0)
        unit = F.normalize(_pooled(features) - centre)
        photos = unit - unit.mean(dim=0)
        gram = photos.T @ photos + ridge * torch.eye(len(centre), device=centre.device)
        return cls(torch.linalg.solve(gram, photos.T).T, centre, unit.mean(dim=0))

    def draw(self, scores: Tensor) -> Tensor:
        """(..., channels), from a caption's (..., photos) scores on the captioned photos."""
        return scores @ self.slopes

    def predict(self, scores: Tensor, features: Tensor) -> Tensor:
        """(images, captions): what captions would score on their image, from (images, captions, photos)."""
        photos = F.normalize(_pooled(features) - self.centre) - self.offset
        return scores.mean(dim=2) + (self.draw(scores) * photos[:, None]).sum(dim=2)


def _pooled(features: Tensor) -> Tensor:
    return F.layer_norm(features.mean(dim=1), features.shape[-1:])
