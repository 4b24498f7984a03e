"""Which encoding a text file was saved in."""

import chardet

_UNICODE = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
# What Windows saves in. Each rarer code page would be one more way to misread a Western file.
_CODE_PAGES = ("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp874")
_EAST_ASIAN = ("gb18030", "big5", "cp932", "cp949")


def encoding_of(content: bytes) -> str:
    """The name of the Python codec for these bytes."""
    found = chardet.detect(
        content,
        max_bytes=max(len(content), 1),
        include_encodings=(*_UNICODE, *_CODE_PAGES, *_EAST_ASIAN),
        compat_names=False,
    )["encoding"]
    # A file that starts as ASCII may go on as UTF-8.
    return "utf-8" if found in (None, "ascii") else str(found)
