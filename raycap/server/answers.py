"""Every answer that a server has given, under the hash of its request, so that none is paid for twice.

They lie beside the cache and not in it, since `raycap cache` may delete only what costs nothing but time.
"""

import hashlib
import json
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from raycap.files import fingerprint, read_bytes, write_text
from raycap.home import home
from raycap.locations import Location

Messages = Sequence[dict[str, Any]]
"""A chat, as the API takes it."""


class Answer(BaseModel):
    text: str
    outcome: Literal["whole", "cut", "refused"] = "whole"


class AnswerStore:
    """Of one model on one server. Each answer is a file, so threads and commands need no lock."""

    def __init__(self, url: str, model: str) -> None:
        self.folder = home() / "answers" / fingerprint([url, model])

    def get(self, messages: Messages) -> Answer | None:
        file = self.file_of(messages)
        if not file.is_file():
            return None
        try:
            return Answer.model_validate_json(read_bytes(file))
        except ValidationError:  # a damaged file is asked for again
            return None

    def put(self, messages: Messages, answer: Answer) -> None:
        write_text(self.file_of(messages), answer.model_dump_json())

    def file_of(self, messages: Messages) -> Location:
        digest = hashlib.sha256(json.dumps(messages, sort_keys=True).encode()).hexdigest()
        return self.folder / digest[:2] / f"{digest[2:32]}.json"
