"""The chat about one photo: the examples, the photo, and a second try with the reason."""

import base64
import io
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from raycap.decoding.caption_constraints import Constraints
from raycap.decoding.text_automaton import text_automaton
from raycap.server.answers import Messages
from raycap.server.cleaning import caption_in, declines
from raycap.server.client import ChatClient, RejectedError
from raycap.server.faults import faults_of

_TRIES = 2
_JPEG_QUALITY = 90
_LONGEST_QUOTE = 200


class NoCaptionError(Exception):
    """Its message says why this photo is left out."""


class Example(NamedTuple):
    instruction: str
    caption: str
    picture: str | None
    """From `as_data_url`."""


class Question(NamedTuple):
    instruction: str
    picture: str
    """From `as_data_url`."""
    examples: Sequence[Example]
    """The most similar comes last."""


def as_data_url(picture: Image.Image) -> str:
    """A new JPEG file of the pixels alone. Pillow would carry a comment over from the picture's `info`."""
    file = io.BytesIO()
    Image.fromarray(np.asarray(picture)).save(file, "JPEG", quality=_JPEG_QUALITY)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def checked_caption(
    client: ChatClient, question: Question, constraints: Constraints, trimmed: Callable[[str], str] = str
) -> str:
    """An answer that the constraints accept once it is `trimmed`. Otherwise it raises `NoCaptionError`."""
    without_their_pictures = [example._replace(picture=None) for example in question.examples]
    chat = _first_messages(question)
    with_one_picture = _first_messages(question._replace(examples=without_their_pictures))

    later_messages: list[dict[str, Any]] = []
    for _ in range(_TRIES):
        try:
            answer = client.ask([*chat, *later_messages], [*with_one_picture, *later_messages])
        except RejectedError as error:
            raise NoCaptionError(str(error)) from None
        text = caption_in(answer.text)
        if answer.outcome == "refused" or declines(text):
            raise NoCaptionError(f"the model refused it: {text[:_LONGEST_QUOTE].rstrip('.')}")

        text = trimmed(text)
        faults = ["is much too long"] if answer.outcome == "cut" else faults_of(text, constraints)
        if not faults:
            return text_automaton(constraints).restore_case(text)
        reason = " and ".join(faults)
        later_messages += [
            {"role": "assistant", "content": text or "-"},  # some servers reject an empty message
            {"role": "user", "content": f"That caption {reason}. Try again. {question.instruction}"},
        ]
    raise NoCaptionError(f"the model's caption {reason}, also at the second try: {text[:_LONGEST_QUOTE]!r}")


def _first_messages(question: Question) -> Messages:
    """An example with its picture is an earlier exchange. The less similar others open the chat."""
    listed = [example.caption for example in question.examples if not example.picture]
    opening = "\n".join(["These are the captions of other photos:", *listed, "", ""]) if listed else ""

    messages: list[dict[str, Any]] = []
    for example in question.examples:
        if example.picture:
            messages.append(_user_message(example.picture, opening + example.instruction))
            messages.append({"role": "assistant", "content": example.caption})
            opening = ""
    return [*messages, _user_message(question.picture, opening + question.instruction)]


def _user_message(picture: str, text: str) -> dict[str, Any]:
    content = [{"type": "image_url", "image_url": {"url": picture}}, {"type": "text", "text": text}]
    return {"role": "user", "content": content}
