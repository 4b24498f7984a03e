"""What was understood of a data set, in words."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from raycap.data.images import UnreadableImageError, open_image
from raycap.data.record import Record, Skipped
from raycap.data.selection import Texts

_EXAMPLES = 3


def damaged(records: Sequence[Record]) -> list[Skipped]:
    def problem(record: Record) -> Skipped | None:
        try:
            open_image(record.image)
        except UnreadableImageError as error:
            return Skipped(record.id, record.file, str(error))
        return None

    with ThreadPoolExecutor(4) as threads:  # Pillow decodes without the interpreter's lock
        return list(filter(None, threads.map(problem, records)))


def split_counts(images: Sequence[Texts]) -> list[int]:
    """Images, those with captions, captions, those with labels, and distinct labels."""
    return [
        len(images),
        sum(bool(texts.captions) for texts in images),
        sum(len(texts.captions) for texts in images),
        sum(bool(texts.labels) for texts in images),
        len({label for texts in images for label in texts.labels}),
    ]


def skipped_lines(skipped: Iterable[Skipped]) -> Iterator[str]:
    by_reason = defaultdict(list)
    for entry in skipped:
        by_reason[entry.reason.partition(" (")[0]].append(entry.id)
    for reason, names in by_reason.items():
        more = ", ..." * (len(names) > _EXAMPLES)
        yield f"Skipped {len(names):,}, {reason}: {', '.join(names[:_EXAMPLES])}{more}"
