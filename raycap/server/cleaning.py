"""Finds the caption in what a chat model has written."""

import re
import unicodedata

_THOUGHTS = re.compile(r"(?s)\A.*</think>|<think>.*")  # a chat template may have opened them itself
_PREAMBLE = re.compile(r"(?i)\A(?:[^\n]*\bcaption\b[^\n]*:\**[ \t]*\n|\**caption\**:\**)")
_IN_QUOTES = re.compile(r'["“]([^"“”]*)["”]')
_DECLINING = re.compile(
    r"(?i)(?:(?:I['’]m |I am )?sorry[,.]|I apologi[sz]e|as an AI\b"
    r"|I(?: can['’]t| cannot|['’]m (?:unable|not able) to| am (?:unable|not able) to)"
    r" (?:help|assist|describe|provide|identify|caption|view|process|fulfill?))"
)


def caption_in(answer: str) -> str:
    """Without the model's thoughts, a line such as "Here is a caption:", or quotes around it all."""
    text = one_line(_PREAMBLE.sub("", without_thoughts(answer).strip()))
    in_quotes = _IN_QUOTES.fullmatch(text)
    return in_quotes[1].strip() if in_quotes else text


def without_thoughts(answer: str) -> str:
    return _THOUGHTS.sub("", answer)


def one_line(text: str) -> str:
    """Also without control characters, which a terminal would obey."""
    return " ".join("".join(" " if unicodedata.category(sign) == "Cc" else sign for sign in text).split())


def declines(caption: str) -> bool:
    """Most models refuse in plain English, and not in the API's field for that."""
    return bool(_DECLINING.match(caption))
