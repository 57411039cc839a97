"""An OpenAI-compatible server on loopback, whose responses a test scripts."""

import base64
import io
import json
from collections.abc import Iterator
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from typing import NamedTuple

import numpy as np
from PIL import Image

IMAGE_TOKEN_COUNT = 300


class Request(NamedTuple):
    path: str
    headers: dict
    body: dict

    @property
    def parts(self):
        """The last message, as texts and (height, width, 3) arrays."""
        content = self.body["messages"][-1]["content"]
        return [content] if isinstance(content, str) else list(map(_decode_part, content))

    @property
    def images(self):
        return [part for part in self.parts if not isinstance(part, str)]

    @property
    def text(self):
        return "".join(part for part in self.parts if isinstance(part, str))


class Response(NamedTuple):
    status: int
    body: object
    headers: tuple = ()


def _decode_part(part):
    if part["type"] == "text":
        return part["text"]
    encoded = base64.b64decode(part["image_url"]["url"].partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(encoded)))


def create_error(status, message, headers=(), **fields):
    return Response(status, {"error": {"message": message, **fields}}, headers)


def create_completion(request, text, image_token_count=IMAGE_TOKEN_COUNT, **choice_fields):
    """The prompt has a token for each word."""
    prompt_tokens = len(request.text.split()) + image_token_count * len(request.images)
    message = {"role": "assistant", "content": text}
    body = {
        "model": request.body["model"],
        "choices": [{"index": 0, "message": message, "finish_reason": "stop", **choice_fields}],
        "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": 2},
    }
    return Response(200, body)


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        request = Request(self.path, {k.lower(): v for k, v in self.headers.items()}, body)
        self.server.requests.append(request)
        response = self.server.respond(request)
        if isinstance(response, str):
            response = create_completion(request, response)
        is_raw = isinstance(response.body, bytes)
        content = response.body if is_raw else json.dumps(response.body).encode()
        self.send_response(response.status)
        for name, value in (*response.headers, ("content-type", "application/json")):
            self.send_header(name, value)
        self.send_header("content-length", str(len(content)))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


class MockServer(ThreadingHTTPServer):
    """Set `respond` to a function from a Request to a Response or a reply's text."""

    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.requests = []
        self.respond = lambda request: "B"


@contextmanager
def run_mock_server() -> Iterator[MockServer]:
    with MockServer() as server:
        Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
