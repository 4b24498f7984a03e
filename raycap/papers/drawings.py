"""What a stage with a drawing model shows: a sheet of drawings, and their scores on the validation images."""

import math
import textwrap
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple, cast

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

from raycap.cluster.peers import gather
from raycap.data.shards import Shards
from raycap.engine.model import Context, Networks
from raycap.engine.stage import Review
from raycap.engine.validation import batches_of_this_worker
from raycap.errors import InputError
from raycap.lstm.backbone import Backbone, to_pictures
from raycap.lstm.model import LstmModel
from raycap.metrics.captions import Scores
from raycap.models.trained import TrainedModel
from raycap.papers.damsm import Damsm
from raycap.papers.equations import divergence
from raycap.papers.features import DrawingBatch, observer_of, small_pixels
from raycap.papers.validation import PaperValidation, has_colour

Matrix = NDArray[np.floating]
R_PRECISION_RIVALS = 99

_SCORED_COLUMNS = ["id", "captions", "labels", "small_pixels", "small_regions", "small_log_posterior"]

# A sheet has a cell for each photo: a row of tiles, and lines of text below it. Lengths are in pixels.
_SHEET_TITLE = "Left to right: photo, drawing of the reference, drawing of the model's caption"
_PHOTOS_ON_A_SHEET = 12
_CELLS_IN_A_ROW = 4
_TEXTS_IN_A_CELL = 2
_LINES_FOR_A_TEXT = 2
_TILE_SIDE = 128
_MARGIN = 8
_FONT_SIZE = 12
_LINE_HEIGHT = 14
_CHARACTER_WIDTH = 7


@dataclass(frozen=True)
class Drawings(Review):
    validation: PaperValidation
    judge: str

    def picture(self, context: Context, networks: Networks) -> Image.Image:
        """The first photos, each with the drawings of its reference and of the model's caption."""
        model = context.model.trained_model(networks, context.device)
        assert isinstance(model, LstmModel)
        columns = [*context.model.columns, "small_pixels"]
        rows = self.validation.captioned[0].read(columns, count=_PHOTOS_ON_A_SHEET)
        ids = rows["id"].to_pylist()
        references = _first_references(rows)
        features = cast(torch.Tensor, context.model.features(rows, context.device))
        captions = model.caption_features(features)

        photos = small_pixels(rows, context.device)
        drawn_references = model.pixels(references, seeds=ids)
        drawn_captions = model.pixels(captions, seeds=ids)
        # (photos, tiles, side, side, 3)
        tiles = torch.stack([photos, drawn_references, drawn_captions], dim=1)

        texts = [
            (f"Reference: {reference}", f"Model: {caption}")
            for reference, caption in zip(references, captions, strict=True)
        ]
        return _sheet(tiles.cpu().numpy(), texts)

    def scores(self, context: Context, networks: Networks, model: TrainedModel) -> Scores:
        assert isinstance(model, LstmModel)
        judge = Backbone(self.judge, model.config.backbone.pretrained).to(context.device)
        scorer = DrawingScorer(context, judge, networks.damsm, self.validation.is_scenes)
        scores = scorer(model, self.validation.captioned, left_out=self.validation.kept_for_tuning)
        if networks.judges.is_set:  # a control may have none
            scores.notes.append(networks.judges.finding())
        return scores


class _Measurements(NamedTuple):
    """Of one photo and the drawing of its first reference.

    The photo is shrunk to the drawing's size, so both meet each network alike.
    """

    id: str
    caption: str
    has_right_colour: bool
    alpha: NDArray[np.float32]
    classifier_log_posterior: NDArray[np.float32]  # (classes,)
    judge_log_posterior: NDArray[np.float32]  # (classes,)
    drawing_features: NDArray[np.float32]  # (the judge's channels,)
    photo_features: NDArray[np.float32]  # (the judge's channels,)
    drawing_code: NDArray[np.float32]  # (DAMSM's width,)
    photo_code: NDArray[np.float32]  # (DAMSM's width,)
    sentence_code: NDArray[np.float32]  # (DAMSM's width,)


class DrawingScorer(NamedTuple):
    context: Context
    judge: Backbone
    damsm: Damsm
    is_scenes: bool

    def __call__(self, model: LstmModel, shards: Shards, left_out: Collection[str] = ()) -> Scores:
        """All workers call this. A score that needs more images gives a note in place of a value."""
        of_this_worker = []
        for rows in batches_of_this_worker(shards, _SCORED_COLUMNS):
            of_this_worker += self._measure(model, rows)
        scored = [image for image in gather(of_this_worker) if image.id not in left_out]
        images = sorted(scored, key=lambda image: image.id)

        scores = Scores({}, [])
        for name, metric in self._metrics(images).items():
            try:
                scores.values[name] = float(metric())
            except InputError as too_few_images:
                scores.notes.append(str(too_few_images))
        return scores

    def _metrics(self, images: Sequence[_Measurements]) -> dict[str, Callable[[], float]]:
        """What computes each score, by the score's name."""
        captions = [image.caption for image in images]
        alphas = np.stack([image.alpha for image in images])
        classifier_log_posteriors = np.stack([image.classifier_log_posterior for image in images])
        judge_log_posteriors = np.stack([image.judge_log_posterior for image in images])
        drawing_features = np.stack([image.drawing_features for image in images])
        photo_features = np.stack([image.photo_features for image in images])
        drawing_codes = np.stack([image.drawing_code for image in images])
        photo_codes = np.stack([image.photo_code for image in images])
        sentence_codes = np.stack([image.sentence_code for image in images])

        classifier = observer_of(self.context).classifier
        metrics: dict[str, Callable[[], float]] = {
            "alpha": lambda: float(alphas.mean()),
            f"IS_{classifier.name}": lambda: inception_score(classifier_log_posteriors),
            f"IS_{self.judge.name}": lambda: inception_score(judge_log_posteriors),
            f"FID_{self.judge.name}": lambda: frechet_distance(drawing_features, photo_features),
            "R_precision": lambda: r_precision(drawing_codes, sentence_codes, captions),
            "R_precision_photos": lambda: r_precision(photo_codes, sentence_codes, captions),
        }
        if self.is_scenes:
            metrics["drawn_colour"] = lambda: fmean(image.has_right_colour for image in images)
        return metrics

    @torch.no_grad()
    def _measure(self, model: LstmModel, rows: pa.Table) -> list[_Measurements]:
        batch = self.context.collate(rows)
        assert isinstance(batch, DrawingBatch)
        captions = _first_references(rows)
        pixels = model.pixels(captions, seeds=batch.ids)  # (photos, side, side, 3)

        outputs = self._network_outputs(batch, to_pictures(pixels), model.caption_ids(captions))
        arrays = {name: tensor.cpu().numpy() for name, tensor in outputs.items()}

        images = []
        for row, drawing in enumerate(pixels.cpu().numpy()):
            has_right_colour = self.is_scenes and has_colour(drawing, batch.labels[row])
            of_this_image = {name: array[row] for name, array in arrays.items()}
            images.append(_Measurements(batch.ids[row], captions[row], has_right_colour, **of_this_image))
        return images

    def _network_outputs(
        self, batch: DrawingBatch, drawings: torch.Tensor, caption_ids: torch.Tensor
    ) -> dict[str, torch.Tensor]:
        """By their names in `_Measurements`, with a row for each photo."""
        observer = observer_of(self.context)
        with self.context.autocast():
            view = observer(drawings)
            judged_drawings = self.judge(drawings, observer.size)
            judged_photos = self.judge(batch.small_pictures, observer.size)
            return {
                "alpha": divergence(batch.small_log_posterior, view.log_posterior),
                "classifier_log_posterior": view.log_posterior,
                "judge_log_posterior": judged_drawings.log_posterior,
                "drawing_features": judged_drawings.pooled[:, 0],
                "photo_features": judged_photos.pooled[:, 0],
                "drawing_code": self.damsm.image(view.regions).whole,
                "photo_code": self.damsm.image(batch.small_regions).whole,
                "sentence_code": self.damsm.text(caption_ids).sentence,
            }


def _first_references(rows: pa.Table) -> list[str]:
    return [references[0] for references in rows["captions"].to_pylist()]


def _sheet(tiles: NDArray[np.uint8], texts: Sequence[Sequence[str]]) -> Image.Image:
    """A cell for each row of (cells, tiles, side, side, 3) pictures, with its texts below."""
    tiles_in_a_cell = tiles.shape[1]
    cell_width = tiles_in_a_cell * _TILE_SIDE + _MARGIN
    cell_height = _TILE_SIDE + _TEXTS_IN_A_CELL * _LINES_FOR_A_TEXT * _LINE_HEIGHT + _MARGIN
    title_height = _LINE_HEIGHT + 2 * _MARGIN
    row_count = math.ceil(len(texts) / _CELLS_IN_A_ROW)
    sheet_width = _CELLS_IN_A_ROW * cell_width + _MARGIN
    sheet_height = title_height + row_count * cell_height

    sheet = Image.new("RGB", (sheet_width, sheet_height), "white")
    _write_lines(sheet, [_SHEET_TITLE], left=_MARGIN, top=_MARGIN)
    for cell, (cell_tiles, cell_texts) in enumerate(zip(tiles, texts, strict=True)):
        row, column = divmod(cell, _CELLS_IN_A_ROW)
        left = _MARGIN + column * cell_width
        top = title_height + row * cell_height
        _paste_tiles(sheet, cell_tiles, left, top)
        _write_lines(sheet, _wrapped(cell_texts, cell_width), left, top + _TILE_SIDE)
    return sheet


def _paste_tiles(sheet: Image.Image, tiles: NDArray[np.uint8], left: int, top: int) -> None:
    for index, pixels in enumerate(tiles):
        tile = Image.fromarray(pixels).resize((_TILE_SIDE, _TILE_SIDE))
        sheet.paste(tile, (left + index * _TILE_SIDE, top))


def _wrapped(texts: Sequence[str], width: int) -> list[str]:
    lines = []
    for text in texts:
        lines += textwrap.wrap(text, width // _CHARACTER_WIDTH, max_lines=_LINES_FOR_A_TEXT)
    return lines


def _write_lines(sheet: Image.Image, lines: Sequence[str], left: int, top: int) -> None:
    pen = ImageDraw.Draw(sheet)
    font = ImageFont.load_default(_FONT_SIZE)
    for index, line in enumerate(lines):
        pen.text((left, top + index * _LINE_HEIGHT), line, "black", font)


def inception_score(log_posteriors: Matrix, splits: int = 10, seed: int = 0) -> float:
    """exp E KL(p(y|x) ‖ p(y)), averaged over splits (Salimans et al. 2016).

    Rows are shuffled first: a split of images sorted by class would have a narrow p(y).
    """
    if len(log_posteriors) < splits:
        raise InputError(
            f"The Inception score needs an image for each of its {splits} splits and got "
            f"{len(log_posteriors)}; use more images or fewer splits."
        )
    shuffled = np.random.default_rng(seed).permutation(log_posteriors.astype(np.float64))
    scores = []
    for split in np.array_split(shuffled, splits):  # (images, classes)
        log_marginal = np.logaddexp.reduce(split) - np.log(len(split))  # (classes,)
        divergences = (np.exp(split) * (split - log_marginal)).sum(axis=1)  # (images,)
        scores.append(np.exp(divergences.mean()))
    return float(np.mean(scores))


def frechet_distance(first: Matrix, second: Matrix) -> float:
    """The Fréchet distance between Gaussians fitted to two sets of features (Heusel et al. 2017).

    With covariances AᵀA and BᵀB, the trace of the root of their product is the nuclear norm of ABᵀ.
    That needs no matrix root, so it stays exact with fewer images than dimensions.
    """
    if min(len(first), len(second)) < 2:
        raise InputError("FID needs at least 2 images on each side; use more images.")
    first = first.astype(np.float64)
    second = second.astype(np.float64)
    mean_term = ((first.mean(axis=0) - second.mean(axis=0)) ** 2).sum()

    first_factor = _covariance_factor(first)
    second_factor = _covariance_factor(second)
    traces = (first_factor**2).sum() + (second_factor**2).sum()
    trace_of_the_root = np.linalg.norm(first_factor @ second_factor.T, "nuc")
    covariance_term = traces - 2 * trace_of_the_root
    return float(mean_term + covariance_term)


def _covariance_factor(features: Matrix) -> Matrix:
    """A matrix A for which AᵀA is the covariance of the (images, dimensions) features."""
    deviations = features - features.mean(axis=0)
    scaled = deviations / np.sqrt(len(features) - 1)
    return np.asarray(np.linalg.qr(scaled, mode="r"))


def r_precision(images: Matrix, texts: Matrix, captions: Sequence[str], seed: int = 0) -> float:
    """The share of images nearer to their own caption than to 99 others (Xu et al. 2018).

    A rival is never the same text as the true caption, and a tie is a miss. Chance is 0.01.
    """
    _, text_ids = np.unique(np.array(captions), return_inverse=True)  # equal captions share an id
    fewest_rivals = len(captions) - np.bincount(text_ids).max()
    if fewest_rivals < R_PRECISION_RIVALS:
        raise InputError(f"R-precision needs {R_PRECISION_RIVALS} other captions for each image; add images.")

    lengths = np.linalg.norm(texts, axis=1, keepdims=True)
    unit_texts = texts / lengths.clip(min=1e-12)
    generator = np.random.default_rng(seed)
    hits = 0
    for index, image in enumerate(images):
        other_captions = np.flatnonzero(text_ids != text_ids[index])
        rivals = generator.choice(other_captions, R_PRECISION_RIVALS, replace=False)
        similarities = unit_texts[[index, *rivals]] @ image  # (1 + rivals,), the true caption first
        hits += similarities[0] > similarities[1:].max()
    return hits / len(images)
