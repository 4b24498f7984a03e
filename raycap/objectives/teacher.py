"""References for a photo that has none, chosen by how well they draw it."""

from collections.abc import Sequence
from itertools import chain

import torch
from torch import Tensor

from raycap.decoding.ids import encode_captions
from raycap.decoding.sampling import sample
from raycap.metrics.ngrams import Caption
from raycap.models.captioner import Captioner
from raycap.models.sketcher import Sketcher
from raycap.objectives.settings import TeacherSettings
from raycap.text.vocabulary import Vocabulary


class Teacher:
    """A frozen captioner, with the captioned photos and a `Sketcher` that is fitted to them.

    Its three sources err in different ways, and a reward over all of them favours what they agree on.
    """

    def __init__(
        self,
        captioner: Captioner,
        features: Tensor,
        references: Sequence[Sequence[Caption]],
        vocabulary: Vocabulary,
        max_words: int,
        settings: TeacherSettings,
    ) -> None:
        self.captioner, self.references, self.vocabulary = captioner, references, vocabulary
        self.max_words, self.settings = max_words, settings
        self.captions = list(chain.from_iterable(references))
        ids = encode_captions(self.captions, vocabulary, max(map(len, self.captions))).to(features.device)
        image = torch.tensor([row for row, group in enumerate(references) for _ in group], device=ids.device)
        self.sketcher = Sketcher.fit(features, ids, image, len(vocabulary), settings.ridge)
        self.photos, self.drawings = self.sketcher.look(features), self.sketcher.draw(ids)

    @torch.no_grad()
    def __call__(self, features: Tensor) -> list[list[Caption]]:
        own, photos = self.settings, self.sketcher.look(features)
        ids = sample(self.captioner, features, own.samples, self.max_words + 1, own.temperature).ids
        with torch.autocast(photos.device.type, enabled=False):  # the cosines lie close together
            drawn = self.sketcher.draw(ids.flatten(0, 1)).unflatten(0, ids.shape[:2])
            best = _best((drawn * photos[:, None]).sum(dim=2), own.kept)
            borrowed = _best(photos @ self.drawings.T, own.borrowed)
            nearest = _best(photos @ self.photos.T, own.neighbours)
        return [
            [
                *(self.vocabulary.decode(samples[row]) for row in best[image]),
                *(self.captions[row] for row in borrowed[image]),
                *(caption for row in nearest[image] for caption in self.references[row]),
            ]
            for image, samples in enumerate(ids.tolist())
        ]


def _best(scores: Tensor, count: int) -> list[list[int]]:
    return scores.topk(min(count, scores.shape[1])).indices.tolist()
