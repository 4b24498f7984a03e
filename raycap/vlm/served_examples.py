"""The user's captions that a served model is shown with a photo: those of the most similar photos."""

from dataclasses import dataclass
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from raycap.data.record import Record, Records
from raycap.data.store import Store
from raycap.models.features import read_embeddings
from raycap.text.labels import Forms, Phrases
from raycap.text.phrases import holds
from raycap.vlm.captions import UsersCaptions

_SAME_PHOTO = 0.999
"""The least cosine between two embeddings of one photo."""
_BONUS_FOR_THE_NAME = 2.0
"""More than any two cosines differ by."""


@dataclass(frozen=True, eq=False)
class ExampleCaptions:
    photos: Records
    """As `UsersCaptions.examples` has them, without what holds for one photo alone."""
    embeddings: Tensor
    """(photos, width), each of length 1."""
    names: Forms
    """The phrases of the photos' labels."""

    @classmethod
    def of(cls, captions: UsersCaptions, embeddings: Store) -> "ExampleCaptions":
        """The first example of each photo that has an embedding."""
        by_key: dict[str, Record] = {}
        for photo in captions.examples:
            if embeddings.key(photo) in embeddings.places:
                by_key.setdefault(photo.key, photo)
        photos = list(by_key.values())
        if not photos:
            return NO_EXAMPLES
        return cls(photos, F.normalize(read_embeddings(embeddings.shards(photos))), captions.names)

    def nearest(self, embedding: Tensor, names: Phrases, count: int) -> list[Record]:
        """The best first. Those whose caption has one of the names come first, and the photo itself never."""
        query = F.normalize(embedding.cpu().float(), dim=0)
        has_its_name = torch.tensor([holds(photo.captions[0], names) for photo in self.photos])
        scores = self._centred @ F.normalize(query - self._centre, dim=0) + _BONUS_FOR_THE_NAME * has_its_name

        best_first = scores.argsort(descending=True, stable=True)
        is_another_photo = self.embeddings[best_first] @ query < _SAME_PHOTO
        return [self.photos[index] for index in best_first[is_another_photo][:count].tolist()]

    @cached_property
    def _centre(self) -> Tensor:
        return self.embeddings.mean(dim=0)

    @cached_property
    def _centred(self) -> Tensor:
        return F.normalize(self.embeddings - self._centre)


NO_EXAMPLES = ExampleCaptions((), torch.zeros(0, 0), {})
