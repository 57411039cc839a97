"""Give a worker on another machine the client's files, verified by their checksums."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from reelqa.util.cache_directory import get_cache_directory
from reelqa.util.errors import AbortedError, ReelqaError
from reelqa.util.files import atomic_write, generate_unique_name, hash_bytes, hash_file, hash_json

if TYPE_CHECKING:
    from distributed import Client

FILE_REQUEST = "file"
"""The kind of the event by which a worker requests a file."""

_CHUNK_BYTES = 16 * 2**20
_POLL_SECONDS = 0.5

_client_topics: list[str] = []
"""The topic of each client that this worker is serving, unless that client started the worker."""
_chunk_queues: dict[str, SimpleQueue[bytes]] = {}
"""By request. An empty chunk ends the file."""


@contextmanager
def enable_file_requests(topic: str) -> Iterator[None]:
    _client_topics.append(topic)
    try:
        yield
    finally:
        _client_topics.remove(topic)


def is_remote_worker() -> bool:
    """Whether this process is a worker whose file system may differ from the client's."""
    return bool(_client_topics)


def has_files(directory: Path, checksums: Mapping[str, str]) -> bool:
    """Whether each name in `checksums` is a file in `directory` with that SHA-256."""
    try:
        return all(hash_file(directory / name) == sha256 for name, sha256 in checksums.items())
    except OSError:
        return False


def copy_client_files(directory: Path, checksums: Mapping[str, str]) -> Path:
    """Return this worker's cached copy of the files `checksums` in the client's `directory`."""
    copy = _get_copy_directory(checksums)
    for name, sha256 in checksums.items():
        if has_files(copy, {name: sha256}):
            continue
        with atomic_write(copy / name) as temporary:
            with temporary.open("wb") as file:
                file.writelines(_request_chunks(directory / name, sha256))
            if hash_file(temporary) != sha256:
                raise ReelqaError(f"{directory / name} was changed or deleted after this run began")
    return copy


def store_sources(directory: Path, sources: Mapping[str, bytes]) -> Path:
    """Return a directory in which each name has the given content: `directory`, or else a copy.

    The original is preferred, since code may read other files beside it.
    """
    copy = _get_copy_directory({name: hash_bytes(source) for name, source in sources.items()})
    for candidate in (directory, copy):
        with suppress(OSError):
            if all((candidate / name).read_bytes() == sources[name] for name in sources):
                return candidate
    for name, source in sources.items():
        with atomic_write(copy / name) as temporary:
            temporary.write_bytes(source)
    return copy


def _get_copy_directory(checksums: Mapping[str, str]) -> Path:
    return get_cache_directory() / "client-files" / hash_json(dict(checksums))


def is_task_abandoned() -> bool:
    """On a worker: whether the client of the current task has released it, or has disconnected."""
    from distributed import get_worker

    worker = get_worker()
    # When its lifetime ends, a worker's task is reassigned but the task's thread keeps running.
    if worker.status.name.startswith("clos"):
        return True
    task = worker.state.tasks.get(worker.get_current_task())
    return task is None or task.state == "cancelled"


def _request_chunks(path: Path, sha256: str) -> Iterator[bytes]:
    from distributed import get_worker

    worker = get_worker()
    request_id = generate_unique_name()
    chunks = _chunk_queues[request_id] = SimpleQueue()
    try:
        request = (FILE_REQUEST, worker.address, request_id, str(path), sha256)
        worker.log_event(_client_topics[-1], request)
        while not is_task_abandoned():
            with suppress(Empty):
                chunk = chunks.get(timeout=_POLL_SECONDS)
                if not chunk:
                    return
                yield chunk
        raise AbortedError(f"the client disconnected while it was sending {path}")
    finally:
        del _chunk_queues[request_id]


def send_file(client: "Client", worker: str, request_id: str, path: str, sha256: str) -> None:
    """On the client: answer a request. No content is sent unless the file has that `sha256`."""
    file_path = Path(path)
    try:
        if has_files(file_path.parent, {file_path.name: sha256}):
            with file_path.open("rb") as file:
                while chunk := file.read(_CHUNK_BYTES):
                    client.run(_receive_chunk, request_id, chunk, workers=[worker])
    finally:
        client.run(_receive_chunk, request_id, b"", workers=[worker])


def _receive_chunk(request_id: str, chunk: bytes) -> None:
    _chunk_queues[request_id].put(chunk)
