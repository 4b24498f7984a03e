"""One model on an OpenAI-compatible server, by way of the official client.

That client repeats a request after a time-out, a lost connection, a rate limit or a server's error, and waits
as long as `Retry-After` says. This module decides what follows when that has not helped.
"""

import ipaddress
import os
import threading
from typing import Any
from urllib.parse import urlsplit
from weakref import WeakValueDictionary

import openai
from pydantic import BaseModel, Field, ValidationError

from raycap.errors import InputError, RaycapError, Say
from raycap.server.answers import Answer, AnswerStore, Messages
from raycap.server.cleaning import one_line, without_thoughts
from raycap.server.settings import KEY_VARIABLE, ServerSettings

RETRIES = 6
TIMEOUT = openai.Timeout(600, connect=10)
"""In seconds. A local server may have to load its model, and then answers one request after another."""
MOST_REJECTED_IN_A_ROW = 20
"""After so many, the fault is taken to lie with the model or the server, and not with the photos."""

_TOKENS_FOR_A_CAPTION = 400
_TOKENS_WITH_THOUGHTS = 8000
_OPENAI_HOST = "api.openai.com"
_NO_KEY = "none"  # the client wants one, and a local server ignores it
_STATUSES_OF_ONE_REQUEST = (400, 413, 415, 422, 500)
_CODES_OF_A_REFUSAL = ("content_policy_violation", "content_filter")
_LONGEST_QUOTE = 300


class ServerError(RaycapError):
    """No other photo would fare better, so the command stops."""


class RejectedError(Exception):
    """The server did not take this one request."""


class _Message(BaseModel):
    content: str | None = None
    refusal: str | None = None


class _Choice(BaseModel):
    message: _Message
    finish_reason: str | None = None


class _Completion(BaseModel):
    """The client does not check a response, and a wrong URL may answer with anything."""

    choices: list[_Choice] = Field(min_length=1)


class ChatClient:
    """Any number of threads may use it. It adapts its requests to what the server turns out to take."""

    def __init__(self, settings: ServerSettings, model: str, say: Say) -> None:
        assert settings.server
        self.settings = settings
        self._model = model
        self._say = say
        self._store = AnswerStore(settings.server, model)

        hostname = urlsplit(settings.server).hostname or ""
        self._key = _key_for(hostname)
        # Photos go to this host alone: not where it redirects to, and not through a proxy if it is local.
        http_client = openai.DefaultHttpxClient(follow_redirects=False, trust_env=not _is_local(hostname))
        self._client = openai.OpenAI(
            base_url=settings.server,
            api_key=self._key or _NO_KEY,
            max_retries=RETRIES,
            timeout=TIMEOUT,
            http_client=http_client,
        )

        self._lock = threading.Lock()
        self._lock_of_request = WeakValueDictionary[str, threading.Lock]()
        self._takes_several_pictures = True
        self._unsupported_parameters = set[str]()
        self._max_tokens = _TOKENS_FOR_A_CAPTION
        self._rejected_in_a_row = 0

    def check_it_is_there(self) -> None:
        """Before long work. Once answers are stored, a command may need no server, so none is asked for."""
        if self._store.folder.exists():
            return
        try:
            self._client.with_options(max_retries=0).models.with_raw_response.list()
        except (openai.APIConnectionError, openai.AuthenticationError) as error:
            raise self._fatal(error) from None
        except openai.APIStatusError:
            pass  # not every server lists its models

    def ask(self, messages: Messages, with_one_picture: Messages) -> Answer:
        """The stored answer, or else a new one. The second chat is for a server that rejects the first."""
        with self._lock:  # two copies of a photo must not both be paid for
            request_lock = self._lock_of_request.setdefault(
                str(self._store.file_of(messages)), threading.Lock()
            )
        with request_lock:
            stored = self._store.get(messages)
            if stored:
                return stored
            try:
                answer = self._ask_with_what_it_takes(messages, with_one_picture)
            except RejectedError as error:
                self._count_rejection(error)
                raise
            self._store.put(messages, answer)
        self._rejected_in_a_row = 0
        return answer

    def _ask_with_what_it_takes(self, messages: Messages, with_one_picture: Messages) -> Answer:
        if messages == with_one_picture or not self._takes_several_pictures:
            return self._ask_with_room_to_think(with_one_picture)
        try:
            return self._ask_with_room_to_think(messages)
        except RejectedError as error:
            answer = self._ask_with_room_to_think(with_one_picture)
            with self._lock:
                if self._takes_several_pictures:
                    self._say(f"The examples now go without their pictures, since {error}")
                self._takes_several_pictures = False
            return answer

    def _ask_with_room_to_think(self, messages: Messages) -> Answer:
        max_tokens = self._max_tokens
        answer = self._send(messages, max_tokens)
        has_only_thought = answer.outcome == "cut" and not without_thoughts(answer.text).strip()
        if has_only_thought and max_tokens < _TOKENS_WITH_THOUGHTS:
            self._max_tokens = _TOKENS_WITH_THOUGHTS
            answer = self._send(messages, _TOKENS_WITH_THOUGHTS)
        return answer

    def _send(self, messages: Messages, max_tokens: int) -> Answer:
        parameters = self._parameters(max_tokens)
        try:
            response = self._client.chat.completions.with_raw_response.create(
                model=self._model, messages=list[Any](messages), **parameters
            )
        except openai.APIStatusError as error:
            if error.status_code not in _STATUSES_OF_ONE_REQUEST:
                raise self._fatal(error) from None
            if error.code in _CODES_OF_A_REFUSAL:
                return Answer(text=self._words_of(error), outcome="refused")
            if error.param in ("max_tokens", "temperature") and error.param in parameters:
                self._unsupported_parameters.add(error.param)
                return self._send(messages, max_tokens)
            raise RejectedError(f"the server said: {self._words_of(error)}") from None
        except openai.APIConnectionError as error:
            raise self._fatal(error) from None
        return self._answer_in(response.text)

    def _parameters(self, max_tokens: int) -> dict[str, Any]:
        """Every server knows the older `max_tokens`, but OpenAI's reasoning models take only the newer."""
        unsupported = self._unsupported_parameters
        limit = {"max_completion_tokens" if "max_tokens" in unsupported else "max_tokens": max_tokens}
        return limit if "temperature" in unsupported else limit | {"temperature": 0}

    def _answer_in(self, body: str) -> Answer:
        try:
            choice = _Completion.model_validate_json(body).choices[0]
        except ValidationError:
            raise RejectedError(f"the server sent no chat completion, but: {self._quoted(body)}") from None
        if choice.message.refusal or choice.finish_reason == "content_filter":
            return Answer(text=self._quoted(choice.message.refusal or "a content filter"), outcome="refused")
        text = choice.message.content or ""
        return Answer(text=text, outcome="cut" if choice.finish_reason == "length" else "whole")

    def _count_rejection(self, error: RejectedError) -> None:
        with self._lock:
            self._rejected_in_a_row += 1
            if self._rejected_in_a_row >= MOST_REJECTED_IN_A_ROW:
                raise ServerError(
                    f"{self.settings.server}: took none of the last {MOST_REJECTED_IN_A_ROW} photos "
                    f"({error}); check the URL, and that {self._model} is a model that sees pictures."
                ) from None

    def _fatal(self, error: openai.APIConnectionError | openai.APIStatusError) -> ServerError:
        go_on = "The same command then goes on, and asks for no answer again"
        if isinstance(error, openai.APITimeoutError):
            problem, fix = "does not answer in time", f"give fewer --server-requests. {go_on}"
        elif isinstance(error, openai.APIConnectionError):
            problem = f"cannot be reached ({self._quoted(str(error.__cause__ or error))})"
            fix = f"check the URL, and start the server. {go_on}"
        else:
            problem = f"answered {error.status_code} ({self._words_of(error)})"
            if error.response.is_redirect:
                fix = "photos follow no redirect, so give the URL that it leads to"
            elif error.status_code in (401, 403):
                fix = f"put a key that may use {self._model} into {KEY_VARIABLE}"
            elif error.status_code in (404, 405):
                fix = (
                    f"check that the URL ends as the API's does, often in /v1, and that it has {self._model}"
                )
            elif error.status_code == 402 or error.code == "insufficient_quota":
                fix = f"add to your credit. {go_on}"
            else:
                fix = f"wait, or give fewer --server-requests. {go_on}"
        return ServerError(f"{self.settings.server}: {problem}; {fix}.")

    def _words_of(self, error: openai.APIStatusError) -> str:
        message = error.body.get("message") if isinstance(error.body, dict) else None
        return self._quoted(str(message or error.body or error.response.reason_phrase))

    def _quoted(self, text: str) -> str:
        """A server's words for a message. Some repeat the key that they were given."""
        if self._key:
            text = text.replace(self._key, "KEY")
        return one_line(text)[:_LONGEST_QUOTE].rstrip(". ")


def _key_for(hostname: str) -> str:
    """OpenAI's key is often set for other programs, and must not go to whatever host is named here."""
    variables = [KEY_VARIABLE, "OPENAI_API_KEY"] if hostname == _OPENAI_HOST else [KEY_VARIABLE]
    for variable in variables:
        key = os.environ.get(variable, "").strip()
        if not (key.isascii() and key.isprintable()):
            raise InputError(f"{variable} has a character that no key has; set it to the key alone.")
        if key:
            return key
    return ""


def _is_local(hostname: str) -> bool:
    """Whether it is this machine, or an address of a private network."""
    try:
        return ipaddress.ip_address(hostname).is_private
    except ValueError:
        return hostname == "localhost"
