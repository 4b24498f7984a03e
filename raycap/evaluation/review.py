"""`raycap caption --out review.html`: the least trusted captions first, ready to be corrected."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from raycap.data.images import UnreadableImageError, open_image
from raycap.evaluation.pages import embedded, render
from raycap.files import fingerprint
from raycap.locations import Location

MOST_SHOWN = 1000
"""Each photo adds about 25 kB to the page."""


class ReviewPage:
    def __init__(self, files: Mapping[str, Location], model: str) -> None:
        self.files, self.model = files, model
        self._picture = lru_cache(2 * MOST_SHOWN)(_picture)  # the page is written again as the work goes on

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> bytes:
        ranked = sorted(rows, key=lambda row: row["confidence"])
        shown = [
            {**row, "file": str(file), "picture": self._picture(file)}
            for row in ranked[:MOST_SHOWN]
            for file in [self.files[row["image_id"]]]
        ]
        store = fingerprint([self.model, str(next(iter(self.files.values())))])
        return render("review.html", rows=ranked, shown=shown, model=self.model, store=store).encode()


def _picture(file: Location) -> str:
    try:
        return embedded(open_image(file))
    except UnreadableImageError:  # it has gone since it was captioned
        return ""
