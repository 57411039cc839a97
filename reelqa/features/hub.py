"""Fetch a checkpoint's files from a local path, a URL or one Hugging Face revision."""

import json
import logging
import re
import shutil
import textwrap
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from pathlib import Path
from typing import Any

from reelqa.util.cache_directory import get_cache_directory
from reelqa.util.errors import ReelqaError
from reelqa.util.files import atomic_write, hash_json

logger = logging.getLogger(__name__)

_FILE_SUFFIXES = (".pth", ".pt", ".bin", ".safetensors", ".pkl", ".pickle")


class Repository:
    """A checkpoint source. On the hub, the first file fetched pins the revision of the others.

    A cached revision is preferred to a newer one, so that a resumed run loads the same weights.
    """

    def __init__(self, source: str, flag: str, revision: str = "", newest: bool = False) -> None:
        """`flag` is the option that errors suggest. `newest` ignores the cached revision."""
        self.source = source
        self.flag = flag
        self.revision = revision
        self._newest = newest
        self._local = Path(source).expanduser().absolute()
        self.is_url = bool(re.match("https?://", source))
        looks_like_name = bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source))
        is_path = self._local.exists() or source.endswith(_FILE_SUFFIXES)
        self.on_hub = looks_like_name and not is_path
        self.is_one_file = not self.on_hub and not self._local.is_dir()

    def get_file(self, file: str) -> Path:
        """Return the local path of `file`, or of the source itself if that is a single file."""
        with self._wrap_errors(file):
            if self.is_url:
                return _download(self.source)
            if self.on_hub:
                return self._fetch_from_hub(file)
            path = self._local if self.is_one_file else self._local / file
            path.open("rb").close()
            return path

    def find_file(self, file: str) -> Path | None:
        """Like `get_file`, but return None if the checkpoint has no such file.

        A failed request raises, since it does not show that the file is missing. With
        HF_HUB_OFFLINE set, the cache is taken to be complete.
        """
        if not self.on_hub:
            path = self._local / file
            return path if path.is_file() else None
        from huggingface_hub import constants
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError

        with self._wrap_errors(file):
            try:
                return self._fetch_from_hub(file)
            except LocalEntryNotFoundError as error:  # not cached, and the request failed
                # A mirror may answer 404 without the hub's error code.
                if constants.HF_HUB_OFFLINE or _get_status_code(error) == HTTPStatus.NOT_FOUND:
                    return None
                raise
            except EntryNotFoundError:
                return None

    def load_config(self) -> dict[str, Any]:
        return read_config(self.get_file("config.json"))

    def _fetch_from_hub(self, file: str) -> Path:
        import huggingface_hub as hub
        from huggingface_hub.errors import EntryNotFoundError

        revision = self.revision or None
        path = None
        if revision or not self._newest:
            path = hub.try_to_load_from_cache(self.source, file, revision=revision)
        if path is None:
            with _disable_telemetry():
                path = hub.hf_hub_download(self.source, file, revision=revision)
        if not isinstance(path, str):  # the cache records that this revision lacks the file
            raise EntryNotFoundError(f"{file} does not exist")
        self.revision = Path(path).parents[file.count("/")].name
        return Path(path)

    @contextmanager
    def _wrap_errors(self, file: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # the hub client's errors share no base class
            subject = self.source if self.is_one_file else f"{file} of {self.source}"
            remedy = f"{self._describe_hub_remedy(error)}pass a local copy with {self.flag}"
            raise ReelqaError(
                f"cannot get {subject} ({_describe_cause(error)}); {remedy}"
            ) from error

    def _describe_hub_remedy(self, error: Exception) -> str:
        """Return the start of a sentence that explains how to resolve a hub error, or ""."""
        from huggingface_hub import constants, errors

        log_in = "log in with `hf auth login` or HF_TOKEN"
        if isinstance(error, errors.GatedRepoError):
            page = f"{constants.ENDPOINT}/{self.source}"
            return f"the model is gated: accept its terms at {page} and {log_in}, or "
        if isinstance(error, errors.RepositoryNotFoundError):
            return f"check the name, {log_in} if the model is private, or "
        is_transient = _get_status_code(error) not in (HTTPStatus.FORBIDDEN, HTTPStatus.NOT_FOUND)
        is_uncached = isinstance(error, errors.LocalEntryNotFoundError)
        if is_uncached and is_transient and not constants.HF_HUB_OFFLINE:
            return "try again, set HF_HUB_OFFLINE=1 if the cache holds the whole model, or "
        return ""


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(path.read_bytes())
    except ValueError as error:
        raise ReelqaError(f"{path} is not JSON: {error}") from error
    if not isinstance(config, dict):
        raise ReelqaError(f"{path} does not contain a JSON object")
    return config


def get_checkpoint_name(directory: Path) -> str:
    """Return the hub name of a directory in the hub cache, or else the directory's path."""
    cached = re.search(r"/models--([^/]+?)--([^/]+)/snapshots/", str(directory))
    return "/".join(cached.groups()) if cached else str(directory)


def _get_status_code(error: BaseException) -> int | None:
    """Return the HTTP status of `error`, or of the error that it wraps."""
    for layer in (error, error.__cause__):
        response = getattr(layer, "response", None)
        if response is not None:
            return response.status_code
    return None


def _describe_cause(error: BaseException) -> str:
    if status_code := _get_status_code(error):
        return f"HTTP status {status_code}"
    reason = getattr(error, "strerror", None) or getattr(error, "reason", None)
    return str(reason or textwrap.shorten(str(error), 70, placeholder=" ..."))


@contextmanager
def _disable_telemetry() -> Iterator[None]:
    from huggingface_hub import constants

    previous = constants.HF_HUB_DISABLE_TELEMETRY
    constants.HF_HUB_DISABLE_TELEMETRY = True
    try:
        yield
    finally:
        constants.HF_HUB_DISABLE_TELEMETRY = previous


def _download(url: str) -> Path:
    path = get_cache_directory() / f"{hash_json(url)}-{url.rsplit('/', 1)[-1]}"
    if not path.exists():
        logger.info("Downloading %s", url)
        with urllib.request.urlopen(url, timeout=60) as response, atomic_write(path) as temporary:
            with temporary.open("wb") as file:
                shutil.copyfileobj(response, file)
            if response.length:
                raise OSError("the download is incomplete")
    return path
