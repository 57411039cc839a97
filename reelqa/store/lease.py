"""The lease that gives one run the right to write a feature in object storage.

The lease is one object, which changes only by conditional writes. Its holder renews it from a
thread, and another run takes it over once it has gone unchanged for its duration. Clocks decide
only when a takeover happens; conditional writes decide who can publish.
"""

import json
import logging
import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from reelqa.store.zarr_format import WORK_DIRECTORY
from reelqa.util.errors import AbortedError, LockHeldError, ReelqaError
from reelqa.util.files import generate_unique_name
from reelqa.util.object_storage import (
    Location,
    ObjectPath,
    ObjectVersion,
    StorageAccessError,
    VersionConflictError,
    get_positive_variable,
    map_concurrently,
)

logger = logging.getLogger(__name__)

LEASE_VARIABLE = "REELQA_LEASE_SECONDS"
_DEFAULT_LEASE_SECONDS = 30
_RENEWALS_PER_LEASE = 6
_POLLS_PER_LEASE = 30
_TIMESTAMP_RESOLUTION_SECONDS = 1  # of HTTP's Last-Modified
_STORE_RELATIVE_PATH = re.compile(r"\w[\w.-]*(/\w[\w.-]*)+")


class LeaseLostError(AbortedError):
    """The lease has expired, or another run has taken it over."""

    def __str__(self) -> str:
        return (
            f"the lease {self.args[0]} has expired or belongs to another run, so this run cannot "
            "publish. Finished work is kept, and the same command resumes"
        )


@dataclass(frozen=True)
class LeaseRecord:
    """The content of a lease. Directories are relative to the store."""

    owner: str = ""
    """A random name for each acquisition, or empty once the lease is released."""
    duration_seconds: float = 0.0
    sequence: int = 0
    """Counts the writes, so that each has a new ETag."""
    incoming: str = ""
    """A complete replacement that is being copied over the feature. Readers use it meanwhile."""
    removing: tuple[str, ...] = ()
    """Directories that are being deleted."""

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @classmethod
    def from_bytes(cls, content: bytes, path: Location) -> "LeaseRecord":
        with suppress(ValueError, TypeError, KeyError):
            values = json.loads(content)
            record = cls(**{**values, "removing": tuple(values["removing"])})
            directories = filter(None, [record.incoming, *record.removing])
            if all(map(_STORE_RELATIVE_PATH.fullmatch, directories)):
                return record
        raise ReelqaError(f"{path} is not a valid lease; delete it if no run is writing the store")


def get_lease_path(store: Location, name: str) -> Location:
    return store / WORK_DIRECTORY / f"{name}.lease"


def read_lease_record(store: Location, name: str) -> LeaseRecord:
    """Read a feature's lease. A local store has one only if it was copied from a bucket."""
    path = get_lease_path(store, name)
    try:
        return LeaseRecord.from_bytes(path.read_bytes(), path)
    except FileNotFoundError:
        return LeaseRecord()


class LeaseToken(NamedTuple):
    """Identifies one acquisition of a lease to the workers that write under it."""

    path: ObjectPath
    owner: str

    def require_valid(self, server_seconds: float) -> None:
        """Raise LeaseLostError unless the lease is unexpired at this time of the server's clock.

        After an outage the holder may be about to renew, so it is given one duration to do so.
        """
        start_time = time.monotonic()
        with suppress(FileNotFoundError):
            while True:
                content, info = self.path.read_with_info()
                record = LeaseRecord.from_bytes(content, self.path)
                if record.owner != self.owner:
                    break
                if not _has_expired(record, server_seconds - info.modified_seconds):
                    return
                if time.monotonic() - start_time > record.duration_seconds:
                    break
                time.sleep(record.duration_seconds / _POLLS_PER_LEASE)
        raise LeaseLostError(self.path)


class Lease:
    """A lease that this process has acquired. `acquire_lease` makes one."""

    def __init__(self, path: ObjectPath, record: LeaseRecord, version: ObjectVersion) -> None:
        self.token = LeaseToken(path, record.owner)
        self.record = record
        self._version = version
        self._lock = threading.RLock()

    def renew(self) -> None:
        """Raise LeaseLostError unless no other run has held the lease until now."""
        with self._lock:
            self._write_record(self.record)

    def record_intent(self, *, incoming: str = "", removing: tuple[str, ...] = ()) -> None:
        """Commit to an operation, which the next holder completes if this one does not."""
        with self._lock:
            self._write_record(replace(self.record, incoming=incoming, removing=removing))

    def release(self) -> None:
        with self._lock:
            self._write_record(replace(self.record, owner=""))

    def _write_record(self, record: LeaseRecord) -> None:
        path = self.token.path
        while True:
            record = replace(record, sequence=self.record.sequence + 1)
            with suppress(VersionConflictError):
                self._version = path.write_conditionally(record.to_bytes(), self._version)
                self.record = record
                return
            try:
                content, info = path.read_with_info()
            except FileNotFoundError:
                raise LeaseLostError(path) from None
            stored = LeaseRecord.from_bytes(content, path)
            if stored.owner != self.token.owner or info.version == self._version:
                raise LeaseLostError(path)
            # An earlier write succeeded although its request failed. Its intent must not be lost.
            if (record.incoming, record.removing) == (self.record.incoming, self.record.removing):
                record = replace(record, incoming=stored.incoming, removing=stored.removing)
            self.record = stored
            self._version = info.version

    def renew_until(self, stop: threading.Event) -> None:
        while not stop.wait(self.record.duration_seconds / _RENEWALS_PER_LEASE):
            try:
                self.renew()
            except LeaseLostError:
                return
            except ReelqaError as error:  # the run's own next request reports it, if it lasts
                logger.debug("Could not renew %s: %s", self.token.path, error)


@contextmanager
def acquire_lease(store: ObjectPath, name: str) -> Iterator[Lease]:
    """Hold the lease on a feature. Wait for a dead holder's to expire, but refuse a live one's."""
    path = get_lease_path(store, name)
    assert isinstance(path, ObjectPath)
    duration_seconds = get_positive_variable(LEASE_VARIABLE, _DEFAULT_LEASE_SECONDS)
    try:
        previous, version = _wait_for_expiry(path)
        record = replace(previous, owner=generate_unique_name(), duration_seconds=duration_seconds)
        lease = Lease(path, record, path.write_conditionally(record.to_bytes(), version))
    except VersionConflictError:
        message = f"another run is writing {name!r} in {store}; wait for it, or stop it"
        raise LockHeldError(message) from None
    _require_conditional_writes(path, previous)
    stop = threading.Event()
    heartbeat = threading.Thread(target=lease.renew_until, args=(stop,), daemon=True)
    heartbeat.start()
    try:
        yield lease
    finally:
        stop.set()
        heartbeat.join()
        with suppress(ReelqaError):  # a lease that cannot be released expires
            lease.release()


def _has_expired(record: LeaseRecord, timestamp_age_seconds: float) -> bool:
    return timestamp_age_seconds > record.duration_seconds + _TIMESTAMP_RESOLUTION_SECONDS


def _wait_for_expiry(path: ObjectPath) -> tuple[LeaseRecord, ObjectVersion | None]:
    """Return the lease once it is free. Raise VersionConflictError if its holder renews it."""
    try:
        content, info = path.read_with_info()
    except FileNotFoundError:
        return LeaseRecord(), None
    record = LeaseRecord.from_bytes(content, path)
    if not record.owner:
        return record, info.version
    age_seconds = _read_server_clock(path) - info.modified_seconds - _TIMESTAMP_RESOLUTION_SECONDS
    remaining_seconds = record.duration_seconds - max(0, age_seconds)
    if remaining_seconds > 0:
        logger.info("Waiting up to %.0f s for the lease %s to expire", remaining_seconds, path)
    deadline = time.monotonic() + remaining_seconds
    while record.owner and time.monotonic() < deadline:
        time.sleep(record.duration_seconds / _POLLS_PER_LEASE)
        current_content, info = path.read_with_info()
        record = LeaseRecord.from_bytes(current_content, path)
        if record.owner and current_content != content:
            raise VersionConflictError(f"{path} was renewed")
    return record, info.version


def _read_server_clock(lease_path: ObjectPath) -> float:
    """Write an object and return its date, since the clocks of two machines may differ."""
    probe = lease_path.with_name(f"{lease_path.stem}.clock")
    probe.write_bytes(generate_unique_name().encode())
    return probe.read_with_info()[1].modified_seconds


def _require_conditional_writes(path: ObjectPath, previous: LeaseRecord) -> None:
    """Some servers ignore preconditions. Two writes that must fail would release the lease."""
    content = replace(previous, owner="").to_bytes()

    def is_write_accepted(expected: ObjectVersion | None) -> bool:
        try:
            path.write_conditionally(content, expected)
        except VersionConflictError:
            return False
        return True

    if any(map_concurrently(is_write_accepted, [None, ObjectVersion(f'"{"0" * 32}"', "1")])):
        raise StorageAccessError(
            f"the server of {path.with_key('')} ignores conditional writes (If-Match and "
            "If-None-Match), so two runs could corrupt a feature; use a server that supports them"
        )
