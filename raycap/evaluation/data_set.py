"""`raycap evaluate`: caption a data set with some models, and score and report as a job does."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice

from PIL import Image

from raycap.data.images import UnreadableImageError, open_image
from raycap.data.record import Record
from raycap.data.results import write_results
from raycap.errors import InputError
from raycap.evaluation.examples import Example, chosen_photos
from raycap.evaluation.labelled import Truth
from raycap.evaluation.report import report_page
from raycap.files import write_json, writing
from raycap.locations import Location
from raycap.models.trained import TrainedModel
from raycap.text.labels import label_phrase

_BATCH = 16


@dataclass(frozen=True)
class Evaluation:
    truth: Truth
    captions: dict[str, dict[str, str]]
    """By model. The last is the one in question, and the others are its controls."""

    @classmethod
    def of(
        cls,
        models: Mapping[str, TrainedModel],
        records: Iterable[Record],
        forms: Mapping[str, tuple[str, ...]],
        seen: Callable[[Record, str], None],
    ) -> "Evaluation":
        """The models share one image encoder. `seen` gets each record, and why it cannot be read."""
        captions: dict[str, dict[str, str]] = {name: {} for name in models}
        references, labels, left = {}, {}, iter(records)
        distinct = {id(model): model for model in models.values()}
        while batch := list(islice(left, _BATCH)):
            photos: dict[str, Image.Image] = {}
            for record in batch:
                try:
                    photos[record.id] = open_image(record.image).rotate(record.rotation, expand=True)
                except UnreadableImageError as error:
                    seen(record, str(error))
                    continue
                if record.captions:
                    references[record.id] = record.captions
                if record.labels:
                    labels[record.id] = sorted(set(map(label_phrase, record.labels)))
            if photos:
                features = next(iter(models.values())).features(list(photos.values()))
                said = {key: model.caption_features(features) for key, model in distinct.items()}
                for name, model in models.items():
                    captions[name].update(zip(photos, said[id(model)], strict=True))
            for record in (record for record in batch if record.id in photos):
                seen(record, "")
        if not references and not labels:
            raise InputError("None of the photos can be read; check the files.")
        return cls(Truth(references, labels, forms), captions)

    def findings(self) -> list[str]:
        *controls, ours = self.captions
        changes = [
            f"Against {name}: every caption is the same."
            if self.captions[name] == self.captions[ours]
            else f"Against {name}: {self.truth.change(self.captions[name], self.captions[ours])}."
            for name in controls
        ]
        return changes + self.truth.cautions(self.captions[ours])

    def write(
        self,
        folder: Location,
        title: str,
        scores: Mapping[str, Mapping[str, float]],
        records: Iterable[Record],
    ) -> None:
        """The files that a run has, under the same names."""
        truth, ours = self.truth, list(self.captions)[-1]
        for name, captions in self.captions.items():
            write_results(folder / "captions" / f"{name}.json", captions)
            if by_label := truth.by_label(captions):
                write_json(folder / "mentions" / f"{name}.json", by_label)
        write_json(folder / "metrics.json", scores)

        ciders = truth.ciders(self.captions[ours])
        groups = chosen_photos(ours, ciders, truth.labels)
        chosen = {photo for group in groups.values() for photo in group}
        files = {record.id: record.image for record in records if record.id in chosen}

        def example(photo: str) -> Example:
            said = {name: captions[photo] for name, captions in self.captions.items()}
            references, labels = truth.references.get(photo, ()), truth.labels.get(photo, ())
            return Example(
                photo, open_image(files[photo]), references, said, ciders.get(photo), labels=labels
            )

        shown = {heading: list(map(example, group)) for heading, group in groups.items()}
        page = report_page(title, scores, {}, shown, self.findings(), truth.by_label(self.captions[ours]))
        with writing(folder / "report.html") as scratch:
            scratch.write_text(page, encoding="utf-8")
