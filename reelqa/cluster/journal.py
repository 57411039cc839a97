"""A task's journal on its worker's own disk, and the report that it gives after a crash.

The worker's nanny outlives a crash, so Dask's retry of the task reads the journal through it.
"""

import os
import pickle
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from reelqa.util.errors import add_path_to_os_error

if TYPE_CHECKING:
    from distributed import Worker

_ENTRIES_FILE = "journal"
_STACK_DUMP_FILE = "stack"
_NANNY_TIMEOUT_SECONDS = 30


@dataclass(frozen=True)
class CrashReport:
    """The state of a task when its worker was lost."""

    active_positions: frozenset[int] | None = None
    """The items that had begun and not ended. None if the journal was lost with its host."""
    stack_dump: str = ""
    """Each thread's stack at the time that the worker hung or crashed."""

    @property
    def has_timed_out(self) -> bool:
        return self.stack_dump.startswith("Timeout")


@dataclass(frozen=True)
class Journal:
    directory: Path
    entries_fd: int
    stack_dump_fd: int

    def record_begin(self, position: int) -> None:
        self._append_entry(f"+{position}")

    def record_end(self, position: int) -> None:
        self._append_entry(f"-{position}")

    def _append_entry(self, entry: str) -> None:
        with add_path_to_os_error(self.directory / _ENTRIES_FILE):
            os.write(self.entries_fd, f"{entry} ".encode())


@contextmanager
def open_journal() -> Iterator[Journal]:
    """Create a journal in the temporary directory. Only a killed process leaves it behind."""
    with ExitStack() as stack:
        directory = Path(tempfile.mkdtemp(prefix="reelqa-task-"))
        stack.callback(shutil.rmtree, directory, ignore_errors=True)
        entries = stack.enter_context((directory / _ENTRIES_FILE).open("ab"))
        stack_dump = stack.enter_context((directory / _STACK_DUMP_FILE).open("ab"))
        yield Journal(directory, entries.fileno(), stack_dump.fileno())


def collect_crash_report(directory: str) -> CrashReport:
    """Read and delete the journal in `directory`."""
    try:
        entries = Path(directory, _ENTRIES_FILE).read_text()
        stack_dump = Path(directory, _STACK_DUMP_FILE).read_text(errors="replace")
    except FileNotFoundError:  # the task had ended, and only its result was lost
        return CrashReport(frozenset())
    shutil.rmtree(directory, ignore_errors=True)
    begun = frozenset(map(int, re.findall(r"\+(\d+) ", entries)))
    ended = frozenset(map(int, re.findall(r"-(\d+) ", entries)))
    return CrashReport(begun - ended, stack_dump)


def register_attempt(worker: "Worker", key: list[str], journal: Journal) -> CrashReport | None:
    """Record the journal's location under `key` on the scheduler, and return None.

    If an earlier attempt at the task has done so, return the report of that attempt instead.
    """
    from distributed.utils import sync

    return sync(worker.loop, _register_attempt, worker, key, journal)


async def _register_attempt(
    worker: "Worker", key: list[str], journal: Journal
) -> CrashReport | None:
    import asyncio

    previous_attempt = await worker.scheduler.get_metadata(keys=key, default=None)
    if previous_attempt is None:
        await worker.scheduler.set_metadata(keys=key, value=[worker.nanny, str(journal.directory)])
        return None
    nanny_address, directory = previous_attempt
    if nanny_address is None:
        return CrashReport()
    call = {"function": pickle.dumps(collect_crash_report), "args": pickle.dumps((directory,))}
    try:
        reply = await asyncio.wait_for(
            worker.rpc(nanny_address).run(**call), _NANNY_TIMEOUT_SECONDS
        )
    except OSError:  # the host or the job is gone
        return CrashReport()
    return reply["result"]
