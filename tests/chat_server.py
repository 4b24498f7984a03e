"""An OpenAI-compatible server on loopback, whose answers and faults a test decides."""

import base64
import io
import json
import re
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

from PIL import Image


class Reply(NamedTuple):
    status: int
    body: object
    headers: tuple = (("retry-after-ms", "1"),)


def completion(text, finish_reason="stop", refusal=None):
    message = {"role": "assistant", "content": text, "refusal": refusal}
    return Reply(200, {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]})


def error(status, message="No", **fields):
    return Reply(status, {"error": {"message": message, **fields}})


class Request(NamedTuple):
    body: dict
    headers: dict

    def parts(self, kind):
        contents = [message["content"] for message in self.body["messages"]]
        lists = ([{"type": "text", "text": one}] if isinstance(one, str) else one for one in contents)
        return [part[kind] for parts in lists for part in parts if part["type"] == kind]

    @property
    def files(self):
        return [base64.b64decode(part["url"].partition(",")[2]) for part in self.parts("image_url")]

    @property
    def photo(self):
        return Image.open(io.BytesIO(self.files[-1]))

    @property
    def text(self):
        return "\n".join(self.parts("text"))

    @property
    def instruction(self):
        return self.parts("text")[-1]


def obedient(request):
    """A caption with the words that the last message asks for."""
    asked = re.search(r'Use the exact words ((?:"[^"]*",? ?)+)', request.instruction)
    words = re.findall(r'"([^"]*)"', asked[1]) if asked else []
    return f"A served picture of {' and '.join(words) or 'something'}."


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send(self.server.listing)

    def do_POST(self):
        server = self.server
        request = Request(json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.headers)
        with server.lock:
            server.requests.append(request)
            answer = server.script.pop(0) if server.script else server.answer
        reply = answer(request) if callable(answer) else answer
        if reply is not None:  # otherwise the connection drops
            self.send(completion(reply) if isinstance(reply, str) else reply)

    def send(self, reply):
        is_text = isinstance(reply.body, str)
        body = (reply.body if is_text else json.dumps(reply.body)).encode()
        with suppress(ConnectionError):  # the client may have given up
            self.send_response(reply.status)
            self.send_header("Content-Type", "text/html" if is_text else "application/json")
            self.send_header("Content-Length", len(body))
            for header in reply.headers:
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@contextmanager
def serving():
    """The first requests get what its `script` lists, and the others its `answer`.

    Each is a caption, a `Reply`, or a function from the request to one of those.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        server.requests, server.script, server.answer = [], [], obedient
        server.listing, server.lock = Reply(200, {"data": []}), threading.Lock()
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
