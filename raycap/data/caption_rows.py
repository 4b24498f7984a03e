"""The formats of `raycap caption --out`."""

import csv
import io
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from raycap.data.entries import Entry
from raycap.data.images import SUFFIXES
from raycap.errors import InputError
from raycap.files import parse_json, read_bytes, spreadsheet_cell
from raycap.locations import Location

Row = Mapping[str, object]
"""`image_id`, `caption`, and any further columns whose values JSON can hold."""
PAGE = ".html"
_COLUMNS = ["image_id", "caption"]
_ROWS_OF_A_PAGE = re.compile(rb'<script type="application/json" id="raycap-captions">(.*?)</script>')


def encoded(rows: Sequence[Row], suffix: str) -> bytes:
    """The content of a `.json`, `.csv` or `.parquet` file."""
    if suffix == ".json":
        typed = [{**row, "image_id": _typed(str(row["image_id"]))} for row in rows]
        return (json.dumps(typed, indent=1) + "\n").encode()
    columns = list(dict.fromkeys(name for row in rows for name in row))
    if suffix == ".csv":
        text = io.StringIO()
        writer = csv.writer(text)
        writer.writerow(columns)
        writer.writerows([spreadsheet_cell(row.get(name)) for name in columns] for row in rows)
        return text.getvalue().encode("utf-8-sig")  # Excel needs the mark to read UTF-8

    import pyarrow as pa
    import pyarrow.parquet as pq

    file = io.BytesIO()
    pq.write_table(pa.table({name: [row.get(name) for row in rows] for name in columns}), file)
    return file.getvalue()


def rows_of_page(path: Location) -> Entry:
    """A review page holds all its rows as COCO results."""
    if not (found := _ROWS_OF_A_PAGE.search(read_bytes(path))):
        raise InputError(f"{path}: is no page that `raycap caption` wrote; give a table or a JSON file.")
    return Entry(parse_json(found[1].decode(errors="replace"), path), path)


def looks_like_old_output(content: bytes, suffix: str) -> bool:
    """Whether raycap 0.2.0, which left no receipt, could have written exactly this.

    It named each photo once, by its file, and its models wrote neither capitals nor a full stop.
    """
    try:
        rows = _old_rows(content, suffix)
        names = [row["image_id"] for row in rows]
        return (
            bool(rows)
            and all(list(row) == _COLUMNS and _is_plain(row["caption"]) for row in rows)
            and all(PurePosixPath(name).suffix.lower() in SUFFIXES for name in names)
            and len(set(names)) == len(names)
            and (suffix == ".parquet" or encoded(rows, suffix) == content)
        )
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, OSError, csv.Error):
        return False  # any other layout is somebody else's


def _old_rows(content: bytes, suffix: str) -> list[dict[str, str]]:
    if suffix == ".json":
        return list(json.loads(content))
    if suffix == ".csv":
        return list(csv.DictReader(io.StringIO(content.decode("utf-8-sig"), newline="")))

    import pyarrow as pa
    import pyarrow.parquet as pq

    file = pq.ParquetFile(pa.BufferReader(content))
    first = file.metadata.row_group(0).column(0)
    # Other writers compress, keep statistics or add metadata unless they are told not to.
    is_bare = first.compression == "UNCOMPRESSED" and not first.is_stats_set
    return file.read().to_pylist() if is_bare and not file.schema_arrow.metadata else []


def _is_plain(caption: str) -> bool:
    return caption == " ".join(caption.lower().split()) and not caption.endswith((".", "!", "?"))


def _typed(image_id: str) -> str | int:
    """pycocotools needs COCO's ids as numbers."""
    return int(image_id) if image_id.isdecimal() and str(int(image_id)) == image_id else image_id
