"""Draw the first caption of each validation image, and score the drawings."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from raycap.data.shards import Shard
from raycap.errors import InputError
from raycap.evaluation.scenes import has_colour
from raycap.evaluation.validation import own_batches
from raycap.metrics.captions import Scores
from raycap.metrics.drawings import frechet_distance, inception_score, r_precision
from raycap.models.attngan import Damsm
from raycap.models.backbone import Backbone, Observer, to_pictures
from raycap.models.trained import TrainedModel
from raycap.objectives.turbo import divergence
from raycap.training.features import Collator
from raycap.training.peers import gather

_COLUMNS = ["id", "captions", "labels", "small_pixels", "small_regions", "small_log_posterior"]


class _Measured(NamedTuple):
    """One image. The photo is shrunk to the drawing's size, so both meet each network alike."""

    id: str
    caption: str
    right_colour: bool
    alpha: NDArray[np.float32]
    classifier_posterior: NDArray[np.float32]
    judge_posterior: NDArray[np.float32]
    judge_features: NDArray[np.float32]
    photo_judge_features: NDArray[np.float32]
    code: NDArray[np.float32]
    photo_code: NDArray[np.float32]
    sentence: NDArray[np.float32]


class DrawingScorer(NamedTuple):
    observer: Observer
    judge: Backbone
    damsm: Damsm
    collate: Collator
    scenes: bool

    def __call__(self, model: TrainedModel, shards: Sequence[Shard]) -> Scores:
        own = [image for rows in own_batches(shards, _COLUMNS) for image in self._measure(model, rows)]
        images = sorted(gather(own), key=lambda image: image.id)

        def every(field: str) -> NDArray[np.float32]:
            return np.stack([getattr(image, field) for image in images])

        captions = [image.caption for image in images]
        judge, classifier = self.judge.name, self.observer.classifier.name
        measures: dict[str, Callable[[], float]] = {
            "alpha": lambda: float(every("alpha").mean()),
            f"IS_{classifier}": lambda: inception_score(every("classifier_posterior")),
            f"IS_{judge}": lambda: inception_score(every("judge_posterior")),
            f"FID_{judge}": lambda: frechet_distance(every("judge_features"), every("photo_judge_features")),
            "R_precision": lambda: r_precision(every("code"), every("sentence"), captions),
            "R_precision_photos": lambda: r_precision(every("photo_code"), every("sentence"), captions),
        }
        if self.scenes:
            measures["drawn_colour"] = lambda: float(every("right_colour").mean())
        scores = Scores({}, [])
        for name, measure in measures.items():
            try:
                scores.values[name] = float(measure())
            except InputError as too_few_images:
                scores.notes.append(str(too_few_images))
        return scores

    @torch.no_grad()
    def _measure(self, model: TrainedModel, rows: pa.Table) -> list[_Measured]:
        ids, captions = rows["id"].to_pylist(), [group[0] for group in rows["captions"].to_pylist()]
        batch, pixels = self.collate(rows), model.draw(captions, ids)
        with model.autocast():
            view = self.observer(to_pictures(pixels))
            judged = self.judge(to_pictures(pixels), self.observer.size)
            arrays = [
                divergence(batch.small_log_posterior, view.log_posterior),
                view.log_posterior,
                judged.log_posterior,
                judged.pooled[:, 0],
                self.judge(batch.small_pictures, self.observer.size).pooled[:, 0],
                self.damsm.image(view.regions).whole,
                self.damsm.image(batch.small_regions).whole,
                self.damsm.text(model.encode(captions)).sentence,
            ]
        labelled = zip(pixels.cpu().numpy(), rows["labels"].to_pylist(), strict=True)
        colours = [self.scenes and has_colour(drawing, labels) for drawing, labels in labelled]
        return list(map(_Measured, ids, captions, colours, *(array.cpu().numpy() for array in arrays)))
