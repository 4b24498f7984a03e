"""Which encoding a text file was saved in."""

import codecs
import re

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),  # before UTF-16's, which it starts with
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UTF8_LETTER = re.compile(rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}")
# Whole words of another script; Central European letters; and Mac Roman's accents, which sit on
# Windows' rare punctuation.
_NOT_WESTERN = re.compile(
    rb"[\x80-\xff]{4}|[a-z][\xb3\xb9\xbf][a-z]|[a-z][\x81-\x84\x86-\x89\x8d-\x90\x9d][a-z]|[a-z][\x8e\x9f]"
)


def encoding_of(head: bytes) -> str:
    """For a file that starts with these bytes, or consists of them.

    Windows-1252 decodes nearly any bytes, so it is chosen only where the text looks like a Western
    language and has no UTF-8 letter. Any other file is taken for UTF-8, and fails as that.
    """
    for mark, name in _MARKS:
        if head.startswith(mark):
            return name
    for name, high in (("utf-16-le", head[1:200:2]), ("utf-16-be", head[0:200:2])):
        if high.count(0) > len(high) / 2:
            return name
    if head.isascii() or _UTF8_LETTER.search(head) or _NOT_WESTERN.search(head):
        return "utf-8-sig"
    return "cp1252"
