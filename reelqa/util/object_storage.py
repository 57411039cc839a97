"""Locations in object storage (s3://, gs:// and az://), and the requests that read and write them.

obstore takes credentials and endpoints from the provider's environment variables. Its errors quote
the endpoint and the server's response, so none of their text leaves this module.
"""

import errno
import os
import re
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from fnmatch import fnmatchcase
from functools import cache, total_ordering
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from reelqa.util.errors import AbortedError, ReelqaError, require_local_path

if TYPE_CHECKING:
    from obstore import GetOptions, ObjectMeta, PutMode
    from obstore.store import ObjectStore

T = TypeVar("T")
Item = TypeVar("Item")

RETRY_VARIABLE = "REELQA_RETRY_SECONDS"
MAX_CONCURRENT_REQUESTS = 32
_DEFAULT_RETRY_SECONDS = 120
_LIBRARY_RETRY_SECONDS = 5  # obstore retries within this time, and `send_request` beyond it
_MAX_COPY_BYTES = 5 * 10**9  # S3's limit for CopyObject
_URL_PATTERN = re.compile(r"(s3|gs|az):(?:/+|$)([^/]*)(.*)", re.IGNORECASE | re.DOTALL)
_BUCKET_PATTERN = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_CONFIGURATION_VARIABLES = {
    "s3": "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_REGION and AWS_ENDPOINT_URL",
    "gs": "GOOGLE_APPLICATION_CREDENTIALS",
    "az": "AZURE_STORAGE_ACCOUNT_NAME and AZURE_STORAGE_ACCOUNT_KEY",
}
_client_lock = threading.Lock()
_client_process_ids: set[int] = set()
_reached_buckets: set[str] = set()
_unavailable_buckets: set[str] = set()
"""Buckets whose outage has outlasted the timeout, so that the run's cleanup fails quickly."""


class StorageUnavailableError(AbortedError):
    """The server did not answer a request successfully within the retry timeout."""


class StorageAccessError(ReelqaError):
    """A retry cannot help: the bucket is missing, or the credentials or request were refused."""


class ForkedProcessError(StorageAccessError):
    """The threads of obstore's runtime do not survive a fork."""


class VersionConflictError(ReelqaError):
    """The precondition of a conditional request did not hold."""


class ObjectVersion(NamedTuple):
    """S3 and Azure compare `etag`, and Google Cloud Storage compares `generation`."""

    etag: str | None
    generation: str | None


class ObjectInfo(NamedTuple):
    size: int
    modified_seconds: float
    """By the server's clock."""
    version: ObjectVersion

    @classmethod
    def from_metadata(cls, metadata: "ObjectMeta") -> "ObjectInfo":
        version = ObjectVersion(metadata["e_tag"], metadata["version"])
        return cls(metadata["size"], metadata["last_modified"].timestamp(), version)


@total_ordering
class ObjectPath:
    """An object or a prefix in a bucket. Methods that `Path` also has behave as they do there.

    It is deliberately no `os.PathLike`, so that code that needs a local file raises TypeError.
    """

    def __init__(self, scheme: str, bucket: str, key: str = "") -> None:
        self.scheme = scheme
        self.bucket = bucket
        self.key = "/".join(filter(None, key.split("/")))

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".removesuffix("/")

    def __repr__(self) -> str:
        return f"ObjectPath({self.scheme!r}, {self.bucket!r}, {self.key!r})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ObjectPath) and str(self) == str(other)

    def __lt__(self, other: "ObjectPath") -> bool:
        return str(self) < str(other)

    def __hash__(self) -> int:
        return hash(str(self))

    def __truediv__(self, name: str | PurePosixPath) -> "ObjectPath":
        return self.with_key(f"{self.key}/{name}")

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    @property
    def stem(self) -> str:
        return PurePosixPath(self.name).stem

    @property
    def suffix(self) -> str:
        return PurePosixPath(self.name).suffix

    @property
    def parent(self) -> "ObjectPath":
        return self.with_key(self.key.rpartition("/")[0])

    @property
    def parents(self) -> list["ObjectPath"]:
        return [self.parent, *self.parent.parents] if self.key else []

    def with_key(self, key: str) -> "ObjectPath":
        return ObjectPath(self.scheme, self.bucket, key)

    def with_name(self, name: str) -> "ObjectPath":
        return self.parent / name

    def absolute(self) -> "ObjectPath":
        return self

    def resolve(self) -> "ObjectPath":
        return self

    def exists(self) -> bool:
        return self.is_dir() or self.is_file()

    def is_file(self) -> bool:
        return self.find_info() is not None

    def is_dir(self) -> bool:
        """Whether any object has this prefix."""
        return self.send_request(
            lambda client: any(client.list(self.key or None, chunk_size=1)),
        )

    def iterdir(self) -> Iterator["ObjectPath"]:
        directories, objects = self.list_children()
        return iter(sorted({*directories, *objects}))

    def glob(self, pattern: str) -> Iterator["ObjectPath"]:
        """Match one component of `pattern` at each level. `**` is not supported."""
        first, _, rest = pattern.partition("/")
        for child in self.iterdir():
            if fnmatchcase(child.name, first):
                yield from child.glob(rest) if rest else [child]

    def list_children(self) -> tuple[list["ObjectPath"], dict["ObjectPath", ObjectInfo]]:
        """Return the prefixes and the objects directly under this prefix, from every page."""
        listing = self.send_request(lambda client: client.list_with_delimiter(self.key or None))
        directories = [self.with_key(prefix) for prefix in listing["common_prefixes"]]
        return directories, self._to_objects(listing["objects"])

    def list_objects(self) -> dict["ObjectPath", ObjectInfo]:
        """Return the objects at any depth under this prefix, from every page."""
        listing = self.send_request(lambda client: client.list(self.key or None).collect())
        return self._to_objects(listing)

    def _to_objects(self, listing: Iterable["ObjectMeta"]) -> dict["ObjectPath", ObjectInfo]:
        objects = {self.with_key(item["path"]): ObjectInfo.from_metadata(item) for item in listing}
        # Consoles and some copy tools create an empty object for each directory.
        directories = {self, *(path.parent for path in objects)}
        return {path: info for path, info in objects.items() if path not in directories}

    def find_info(self) -> ObjectInfo | None:
        """Return the object's size, date and version, or None if there is no such object."""
        if not self.key:
            return None
        try:
            return ObjectInfo.from_metadata(self.send_request(lambda client: client.head(self.key)))
        except FileNotFoundError:
            return None

    def read_bytes(self) -> bytes:
        return self.read_with_info()[0]

    def read_with_info(self) -> tuple[bytes, ObjectInfo]:
        def get_object(client: "ObjectStore") -> tuple[bytes, ObjectInfo]:
            result = client.get(self.key)
            info = ObjectInfo.from_metadata(result.meta)
            return bytes(result.bytes()), info

        return self.send_request(get_object)

    def read_range(self, start: int, stop: int, *, etag: str | None = None) -> memoryview:
        """Return bytes [start, stop), or fewer if the object ends before `stop`.

        Raise VersionConflictError if `etag` is given and the object has another.
        """

        def get_range(client: "ObjectStore") -> memoryview:
            options: GetOptions = {"range": (start, stop)}
            if etag:
                options["if_match"] = etag
            return memoryview(client.get(self.key, options=options).bytes())

        try:
            return self.send_request(get_range) if stop > start else memoryview(b"")
        except EOFError:
            return memoryview(b"")

    def write_bytes(self, content: bytes) -> None:
        self.send_request(lambda client: client.put(self.key, content))

    def write_conditionally(self, content: bytes, expected: ObjectVersion | None) -> ObjectVersion:
        """Replace the version `expected`, or with None create the object. Return the new version.

        Raise VersionConflictError if the object has another version and other content.
        """
        mode: PutMode = "create"
        if expected:
            mode = {"e_tag": expected.etag or "", "version": expected.generation or ""}
        try:
            result = self.send_request(lambda client: client.put(self.key, content, mode=mode))
        except VersionConflictError:
            # A request whose response was lost is retried, and then conflicts with its own write.
            with suppress(FileNotFoundError):
                actual_content, info = self.read_with_info()
                if actual_content == content:
                    return info.version
            raise
        return ObjectVersion(result["e_tag"], result["version"])

    def upload_file(self, source: Path) -> None:
        self.send_request(lambda client: client.put(self.key, source))

    def copy_to(self, target: "ObjectPath", size: int) -> None:
        """Copy this object of `size` bytes within its bucket, on the server if S3 allows it."""
        if size <= _MAX_COPY_BYTES:
            self.send_request(lambda client: client.copy(self.key, target.key))
        else:
            self.send_request(lambda client: client.put(target.key, iter(client.get(self.key))))

    def delete_object(self) -> None:
        """Delete the object, if it exists."""
        with suppress(FileNotFoundError):
            self.send_request(lambda client: client.delete(self.key))

    def require_bucket(self) -> None:
        """Raise within seconds if the bucket is missing, refuses access or cannot be reached."""
        if self.bucket in _reached_buckets:  # then a failure is an outage, and is retried in full
            return
        self.send_request(
            lambda client: next(iter(client.list(self.key or None, chunk_size=1)), None),
            retry_seconds=0,
        )
        _reached_buckets.add(self.bucket)

    def send_request(
        self, request: Callable[["ObjectStore"], T], retry_seconds: float | None = None
    ) -> T:
        """Call `request` with the bucket's client, retry transient errors and translate the rest.

        obstore retries status 408, 429 and 5xx and failed connections. It does not retry an
        interrupted listing or conditional write, so `request` must be safe to repeat.
        """
        from obstore.exceptions import BaseError

        if _client_process_ids - {os.getpid()}:
            raise ForkedProcessError(
                f"cannot request {self} from a forked process, where obstore would deadlock; start "
                "processes with spawn, as in DataLoader(..., multiprocessing_context='spawn')"
            )
        _client_process_ids.add(os.getpid())
        start_time = time.monotonic()
        while True:
            try:
                result = request(_get_client(self.scheme, self.bucket))
            except (BaseError, FileNotFoundError, NotImplementedError) as error:
                translated = _translate_error(error, self)
            else:
                _unavailable_buckets.discard(self.bucket)
                return result
            # Raised outside the handler, so that no traceback has the original error.
            if isinstance(translated, StorageAccessError):
                close_clients()  # the next request reads the environment again
            if not isinstance(translated, StorageUnavailableError):
                raise translated
            timeout = get_retry_seconds() if retry_seconds is None else retry_seconds
            if self.bucket in _unavailable_buckets or time.monotonic() - start_time >= timeout:
                _unavailable_buckets.add(self.bucket)
                raise translated
            time.sleep(min(0.5, timeout / 10))


Location = Path | ObjectPath
"""A local path, or a URL in object storage."""


def parse_location(value: str | os.PathLike[str] | ObjectPath) -> Location:
    """Return an ObjectPath for a URL, also one that `Path` has shortened to s3:/bucket/key."""
    if isinstance(value, ObjectPath):
        return value
    match = _URL_PATTERN.fullmatch(os.fspath(value))
    if not match:
        require_local_path(value)
        return Path(value)
    scheme, bucket, key = match.groups()
    scheme = scheme.lower()
    if not _BUCKET_PATTERN.fullmatch(bucket) or re.search(r"\?\w[\w-]*=", key):
        # The URL is not quoted, because it may hold a secret.
        raise ReelqaError(
            f"a URL must be {scheme}://BUCKET/KEY, with no credentials, port or query; those come "
            f"from {_CONFIGURATION_VARIABLES[scheme]}"
        )
    if {".", ".."} & set(key.split("/")) or re.search(r"[\x00-\x1f\x7f\ud800-\udfff]", key):
        raise ReelqaError(f"{value!r} has a control character, or a component that is . or ..")
    return ObjectPath(scheme, bucket, key)


def map_concurrently(function: Callable[[Item], T], items: Iterable[Item]) -> list[T]:
    """Like `map`, but on threads, so that the latencies of the requests overlap."""
    with ThreadPoolExecutor(MAX_CONCURRENT_REQUESTS) as executor:
        return list(executor.map(function, items))


def get_positive_variable(name: str, default: float) -> float:
    """Return the number in the environment variable `name`, or `default` if it is not set."""
    text = os.environ.get(name) or str(default)
    with suppress(ValueError):
        if 0 < float(text) < float("inf"):
            return float(text)
    raise ReelqaError(f"{name} must be a number above 0, got {text!r}")


def get_retry_seconds() -> float:
    return get_positive_variable(RETRY_VARIABLE, _DEFAULT_RETRY_SECONDS)


def close_clients() -> None:
    """Discard the cached clients, so that changed environment variables take effect."""
    _open_client.cache_clear()
    _reached_buckets.clear()
    _unavailable_buckets.clear()


def _get_client(scheme: str, bucket: str) -> "ObjectStore":
    with _client_lock:  # concurrent first requests would each load the system's certificates
        return _open_client(scheme, bucket)


@cache
def _open_client(scheme: str, bucket: str) -> "ObjectStore":
    from obstore.exceptions import BaseError
    from obstore.store import from_url

    retry_timeout = timedelta(seconds=min(get_retry_seconds(), _LIBRARY_RETRY_SECONDS))
    with suppress(BaseError, ValueError):
        return from_url(
            f"{scheme}://{bucket}",
            # Plain HTTP is used only for an endpoint that the user has set to http://. The default
            # timeout of 30 s includes the body, so it would fail a large object on a slow link.
            client_options={"allow_http": True, "timeout": "1h", "read_timeout": "60s"},
            retry_config={
                "max_retries": 100,
                "retry_timeout": retry_timeout,
                "backoff": {
                    "init_backoff": retry_timeout / 50,
                    "max_backoff": retry_timeout / 2,
                    "base": 2,
                },
            },
        )
    raise StorageAccessError(
        f"cannot configure a client for {scheme}://{bucket}; check "
        f"{_CONFIGURATION_VARIABLES[scheme]}"
    )


def _translate_error(error: Exception, path: ObjectPath) -> Exception:
    """Keep only the HTTP status and the provider's error code."""
    from obstore import exceptions

    message = str(error)
    status_match = re.search(r"status code: (\d{3})", message)
    code_match = re.search(r"<Code>(\w+)</Code>", message)
    status = int(status_match[1]) if status_match else 0
    code = code_match[1] if code_match else ""
    response = f"HTTP {status} {code}".strip()
    advice = f"check {_CONFIGURATION_VARIABLES[path.scheme]}"

    is_failed_listing = status == 404 and isinstance(error, exceptions.GenericError)
    if is_failed_listing or code in ("NoSuchBucket", "ContainerNotFound"):
        return StorageAccessError(f"the bucket {path.with_key('')} does not exist")
    if isinstance(error, FileNotFoundError):
        return FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
    if isinstance(error, exceptions.PreconditionError | exceptions.AlreadyExistsError):
        return VersionConflictError(f"{path} was changed by another writer")
    if status == 416:
        return EOFError(f"the range starts after the end of {path}")
    if isinstance(error, NotImplementedError) or status == 501:
        return StorageAccessError(
            f"the server of {path} does not implement a request that reelqa needs, such as a "
            "conditional write (If-Match and If-None-Match)"
        )
    if status in (401, 403) or "Token" in code:
        return StorageAccessError(f"the credentials for {path} were refused ({response}); {advice}")
    if isinstance(error, exceptions.InvalidPathError):
        return StorageAccessError(f"{path} has a key with an empty or invalid component")
    if "incorrectly configured region" in message:
        return StorageAccessError(f"the bucket of {path} is in another region; {advice}")
    if 300 <= status < 500 and status not in (408, 429) and code != "RequestTimeout":
        return StorageAccessError(f"the request for {path} was refused ({response}); {advice}")
    if re.search("/latest/api/token|/computeMetadata/|/metadata/identity/", message):
        return StorageUnavailableError(f"found no credentials for {path}; {advice}")
    return StorageUnavailableError(
        f"{path} is unavailable ({response if status else 'no response'}). Finished work is kept, "
        "and the same command resumes"
    )
