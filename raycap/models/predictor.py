"""The linear label predictor, whose labels constrain decoding in the PS3 paper's Table 1."""

import torch.nn.functional as F
from torch import Tensor, nn

_PRIOR = -4.0  # most labels are absent from most images


class LabelPredictor(nn.Linear):
    def __init__(self, channels: int, labels: int) -> None:
        super().__init__(channels, labels)
        nn.init.zeros_(self.weight)
        nn.init.constant_(self.bias, _PRIOR)

    def forward(self, features: Tensor) -> Tensor:
        """(images, labels) logits of the mean of (images, regions, channels) features."""
        return super().forward(F.layer_norm(features.mean(dim=1), features.shape[-1:]))

    def likeliest(self, features: Tensor, count: int) -> list[list[int]]:
        """Each image's best label, and those of its `count` best that are more likely there than not."""
        logits, labels = self(features).topk(min(count, self.out_features))
        kept = (logits > 0).sum(dim=1).clamp(min=1).tolist()
        return [row[:number] for row, number in zip(labels.tolist(), kept, strict=True)]
