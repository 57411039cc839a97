"""An S3 server (moto) on loopback, with a request log and fault injection."""

import itertools
import logging
import os
import socket
import threading
from typing import NamedTuple
from urllib.request import ProxyHandler, Request, build_opener

import pytest

from reelqa.util.object_storage import ObjectPath, close_clients

ACCESS_KEY = "dummy-access-key"
SECRET_KEY = "dummy-secret-key"


class LoggedRequest(NamedTuple):
    method: str
    path: str
    """/BUCKET/KEY, or /BUCKET for a listing."""
    query: str
    range: str | None


def set_endpoint(monkeypatch, endpoint):
    """Point every provider's client, and its search for credentials, at `endpoint`."""
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "AZURE_")):
            monkeypatch.delenv(name)
    variables = {
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_METADATA_ENDPOINT": endpoint,
        "AWS_ACCESS_KEY_ID": ACCESS_KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
        "AWS_REGION": "us-east-1",
        "GOOGLE_BASE_URL": endpoint,
        "GOOGLE_SKIP_SIGNATURE": "true",
        "AZURE_STORAGE_ENDPOINT": endpoint,
        "AZURE_STORAGE_ACCOUNT_NAME": "dummy",
        "AZURE_STORAGE_ACCOUNT_KEY": "ZHVtbXk=",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    close_clients()


class S3Server:
    """`intercept`, if set, is called as a WSGI application with moto's as a third argument."""

    def __init__(self):
        from moto.server import create_backend_app
        from werkzeug.serving import make_server

        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self.requests = []
        self.intercept = None
        self._moto = create_backend_app("s3")
        self._lock = threading.Lock()
        self._bucket_numbers = itertools.count()
        self._server = make_server("127.0.0.1", 0, self._handle_request, threaded=True)
        self.endpoint = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def _handle_request(self, environ, start_response):
        fields = ("REQUEST_METHOD", "PATH_INFO", "QUERY_STRING", "HTTP_RANGE")
        self.requests.append(LoggedRequest(*map(environ.get, fields)))
        if intercept := self.intercept:
            return intercept(environ, start_response, self._call_moto)
        return self._call_moto(environ, start_response)

    def _call_moto(self, environ, start_response):
        with self._lock:  # moto checks a precondition and writes in two steps
            return self._moto(environ, start_response)

    def create_bucket(self):
        name = f"bucket-{next(self._bucket_numbers)}"
        request = Request(f"{self.endpoint}/{name}", method="PUT")
        build_opener(ProxyHandler({})).open(request).close()
        return ObjectPath("s3", name)

    def stop(self):
        self._server.shutdown()


def send_error(start_response, status, code):
    """Answer a request as S3 does when it fails."""
    start_response(f"{status} {code}", [("Content-Type", "application/xml")])
    return [f"<Error><Code>{code}</Code><Key>{ACCESS_KEY}</Key></Error>".encode()]


def upload_directory(directory, prefix):
    """Copy the files of a local directory, as `aws s3 sync` does."""
    for path in directory.rglob("*"):
        if path.is_file():
            (prefix / path.relative_to(directory)).upload_file(path)
    return prefix


def download_directory(prefix, directory):
    for path in prefix.list_objects():
        target = directory / path.key.removeprefix(prefix.key).lstrip("/")
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(path.read_bytes())
    return directory


@pytest.fixture(scope="session", autouse=True)
def unreachable_endpoint():
    """Keep a URL in any test away from the real providers: it meets a closed loopback port."""
    with socket.socket() as reserved, pytest.MonkeyPatch.context() as monkeypatch:
        reserved.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        set_endpoint(monkeypatch, endpoint)
        monkeypatch.setenv("REELQA_RETRY_SECONDS", "0.2")
        yield endpoint


@pytest.fixture(scope="session")
def s3_server():
    server = S3Server()
    yield server
    server.stop()


@pytest.fixture
def bucket(s3_server, monkeypatch, tmp_path_factory):
    """The ObjectPath of an empty bucket. Subprocesses inherit the environment that reaches it."""
    set_endpoint(monkeypatch, s3_server.endpoint)
    monkeypatch.setenv("REELQA_RETRY_SECONDS", "5")
    monkeypatch.setenv("REELQA_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    path = s3_server.create_bucket()
    s3_server.requests.clear()
    yield path
    s3_server.intercept = None
    close_clients()
