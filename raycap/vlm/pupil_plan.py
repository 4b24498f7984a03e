"""The plan of `raycap train --learn-from MODEL --server URL`: the default job, with a teacher's captions."""

import math
from dataclasses import dataclass
from functools import cached_property

from raycap.data.record import Record
from raycap.methods.labels import with_label_keys
from raycap.methods.plan import steps_of
from raycap.methods.sizes import SECONDS_FOR_AN_EMBEDDING, Sizes
from raycap.models.hub import HubModel
from raycap.tagging.names import Naming
from raycap.tagging.retrieval import MOST_CAPTIONED
from raycap.vlm.plan import TOWER_SECONDS, VlmPlan

OF_THE_TEACHER = "unlabelled"
"""The source with the teacher's photos, by the name that the controls know."""
CANDIDATES_AT_ONCE = 8000
"""The choice keeps a matrix of all their pairs."""
_CHOSEN_AT_ONCE = 2000


@dataclass(frozen=True)
class PupilPlan(VlmPlan):
    @cached_property
    def candidates(self) -> list[Record]:
        """The training photos without a caption, or a random sample of them. The budget is spent on some."""
        in_conflict = {photo.key for photo in self.conflicts}
        photos = [
            with_label_keys(photo)
            for photo in self.table.of_split("train")
            if not (photo.captions or photo.has_no_name or photo.key in in_conflict)
        ]
        most = CANDIDATES_AT_ONCE * math.ceil(self.settings.budget / _CHOSEN_AT_ONCE)
        return sorted(photos, key=lambda photo: photo.key)[:most]

    @property
    def photos_to_send(self) -> int:
        return min(self.settings.budget, len(self.candidates))

    @cached_property
    def completed(self) -> list[Record]:
        """None, since the teacher's captions show how names are used."""
        return []

    @property
    def trains_no_weight(self) -> bool:
        return False

    @cached_property
    def training(self) -> list[Record]:
        return list({photo.key: photo for photo in self.candidates + super().training}.values())

    @cached_property
    def sizes(self) -> Sizes:
        return super().sizes._replace(unlabelled=self.photos_to_send)

    @property
    def sizes_to_train_on(self) -> Sizes:
        captioned = self.sizes.captioned + self.photos_to_send
        return self.sizes._replace(captioned=captioned, labelled=0, unlabelled=0)

    def naming(self, siglip: HubModel) -> Naming:
        """As without a teacher, for the control. With no captions there is none, and it is the pupil's."""
        return super().naming(siglip) if self.captioned else taught_naming(super().naming(siglip))

    def estimated_seconds(self) -> float:
        """Without the server's time, which is unknown."""
        embedding = SECONDS_FOR_AN_EMBEDDING * len(self.candidates)
        return super().estimated_seconds() + embedding + TOWER_SECONDS * self.photos_to_send

    @property
    def problem(self) -> str | None:
        if not self.candidates:
            return (
                f"{self.sources}: every photo has a caption already; give --unlabelled, or no --learn-from."
            )
        return super().problem

    @property
    def has_something_to_learn(self) -> bool:
        return True

    def stage_lines(self) -> list[str]:
        settings = self.settings
        photos = f"{self.photos_to_send:,} of the {len(self.candidates):,} photos without a caption"
        if self.photos_to_send < len(self.candidates):
            photos += ", chosen to cover them (--budget)"
        examples = min(len(self.captioned), MOST_CAPTIONED)
        return [
            *super().stage_lines(),
            f"Teacher:    {settings.learn_from} captions {photos}. They join in {steps_of(settings.xe)}",
            f"Sending:    up to {settings.what_is_sent(self.photos_to_send, examples)}",
        ]

    def place_line(self) -> str:
        return "Place:      a name stands where your captions and the teacher's have theirs"

    def use_of_bare_photos(self) -> str:
        return "are among those that the teacher may caption"


def taught_naming(naming: Naming) -> Naming:
    """The teacher's captions hold the names, so the adapter learns their place from the prompt."""
    return naming.model_copy(update={"is_in_prompt": True, "is_subject": False})
