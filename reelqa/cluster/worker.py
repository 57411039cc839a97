"""The worker's side of a task: client settings, cancellation, watchdog and progress reports."""

import faulthandler
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from reelqa.accel.devices import has_sticky_cuda_error
from reelqa.accel.switch import SWITCH_VARIABLE
from reelqa.cluster.client_files import enable_file_requests, is_task_abandoned, store_sources
from reelqa.cluster.journal import CrashReport, Journal, open_journal, register_attempt
from reelqa.util.errors import DEBUG_VARIABLE, AbortedError, ReelqaError
from reelqa.util.process_resources import OPENMP_VARIABLE, THREADS_VARIABLE, override_environment
from reelqa.util.registry import ComponentSources, read_loaded_sources, relocate_files

PROGRESS_REPORT = "progress"
"""The kind of the event that carries a task's `Progress`."""

TARGET_TASK_SECONDS = 60
_HEARTBEAT_SECONDS = 0.25

# The watchdog and the cores are per process, whatever the Dask worker's thread count.
_task_lock = threading.Lock()

WorkFunction = Callable[[Sequence[Any], "TaskMonitor"], list[Any]]
"""Processes a prefix of the items, non-empty unless cancelled, and returns its results."""

T = TypeVar("T")

_RESTART_EXIT_STATUS = 70
_topic_by_user_module: dict[str, str] = {}
"""Each user module that this worker has imported, and the topic of the pool that imported it."""
_cancelled_calls: set[str] = set()


class CancelledError(Exception):
    """The run is stopping. Work should publish its finished items and return."""


class Progress(NamedTuple):
    done_count: int = 0
    units: float = 0
    has_checkpoint: bool = False


@dataclass(frozen=True)
class TaskContext:
    topic: str
    """The pool's name on the scheduler, for events and metadata."""
    call_id: str
    """The call of `Pool.map` that the task belongs to."""
    name: str
    timeout_seconds: float | None
    on_worker: bool
    """Whether the task runs in a separate process, whose crash the client survives."""

    @property
    def is_cancelled(self) -> bool:
        return self.call_id in _cancelled_calls or (self.on_worker and is_task_abandoned())


def cancel_call(call_id: str) -> None:
    """Make this process's tasks of one `Pool.map` call publish their finished items and return."""
    _cancelled_calls.add(call_id)


class TaskMonitor:
    """Work calls `begin_item` and `end_item` around each item, and `send_heartbeat` whenever it
    advances.
    """

    def __init__(
        self, context: TaskContext, journal: Journal, report: Callable[[Progress], None]
    ) -> None:
        self._context = context
        self._journal = journal
        self._report = report
        self._has_checkpoint = False
        self._start_time = time.monotonic()
        self._heartbeat_time = float("-inf")
        self._done_count = 0
        self._units = 0.0

    @property
    def should_return(self) -> bool:
        """Whether work should return now, so that a kill loses about a minute at most.

        Also true after a sticky CUDA error.
        """
        return time.monotonic() - self._start_time > TARGET_TASK_SECONDS or has_sticky_cuda_error()

    def iterate_items(self, items: Sequence[T]) -> Iterator[T]:
        """Yield each item between `begin_item` and `end_item`, until the task should return."""
        for index, item in enumerate(items):
            self.begin_item(index)
            yield item
            self.end_item(index)
            if self.should_return:
                return

    def begin_item(self, index: int) -> None:
        self._journal.record_begin(index)
        self.send_heartbeat()

    def end_item(self, index: int) -> None:
        self._journal.record_end(index)
        self._done_count += 1

    def record_checkpoint(self) -> None:
        """Record that the active item has saved a checkpoint during this task."""
        self._has_checkpoint = True
        self._report_progress()

    def _report_progress(self) -> None:
        self._report(Progress(self._done_count, self._units, self._has_checkpoint))

    def send_heartbeat(self, units: float = 0) -> None:
        self._units += units
        now = time.monotonic()
        if now - self._heartbeat_time < _HEARTBEAT_SECONDS:
            return
        if self._context.is_cancelled:
            raise CancelledError
        self._heartbeat_time = now
        if timeout := self._context.timeout_seconds:
            # faulthandler's timer thread needs no GIL, so it also ends a hang in native code.
            faulthandler.dump_traceback_later(
                timeout + _HEARTBEAT_SECONDS, file=self._journal.stack_dump_fd, exit=True
            )
        self._report_progress()


def run_task(
    work: WorkFunction,
    items: Sequence[Any],
    context: TaskContext,
    report: Callable[[Progress], None],
) -> list[Any]:
    with _task_lock, open_journal() as journal:
        return work(items, TaskMonitor(context, journal, report))


def run_worker_task(
    work: WorkFunction, items: Sequence[Any], context: TaskContext
) -> list[Any] | CrashReport:
    """Return the results or, if Dask is retrying a task whose worker was lost, the report."""
    from distributed import get_worker

    worker = get_worker()

    def report(progress: Progress) -> None:
        worker.log_event(context.topic, (PROGRESS_REPORT, context.name, *progress))

    with _task_lock, open_journal() as journal, ExitStack() as stack:
        if crash := register_attempt(worker, [context.topic, context.name], journal):
            return crash
        if not faulthandler.is_enabled():
            faulthandler.enable(journal.stack_dump_fd)
            stack.callback(faulthandler.disable)
        if context.timeout_seconds:
            stack.callback(faulthandler.cancel_dump_traceback_later)
        return work(items, TaskMonitor(context, journal, report))


def make_inaccessible_path_error(path: Path | str) -> ReelqaError:
    return ReelqaError(
        f"the worker on {os.uname().nodename} cannot see {path}; every worker needs it under that "
        "path. Clips and stores may instead be in object storage, as s3://BUCKET/PREFIX"
    )


@dataclass(frozen=True)
class ClientSettings:
    """The client's state, which each task carries to its worker."""

    topic: str
    process: tuple[str, int]
    working_directory: Path
    """Added to `sys.path`, so that MODULE:Class resolves as it does in the client."""
    variables: Mapping[str, str]
    manages_workers: bool
    is_local: bool
    """Whether the workers are on the client's machine."""
    components: Mapping[str, ComponentSources]
    """The outside components that the client has loaded, by file or module name."""

    @classmethod
    def capture(cls, topic: str, manages_workers: bool, is_local: bool) -> "ClientSettings":
        names = [name for name in (SWITCH_VARIABLE, DEBUG_VARIABLE) if name in os.environ]
        variables = {name: os.environ[name] for name in names}
        components = {} if is_local else read_loaded_sources()
        process = _get_process_identity()
        return cls(topic, process, Path.cwd(), variables, manages_workers, is_local, components)

    def run(self, function: Callable[[], T]) -> T:
        """Call `function` on a worker, with the client's environment variables and code."""
        if has_sticky_cuda_error():
            if self.process == _get_process_identity():
                raise make_cuda_error()
            os._exit(_RESTART_EXIT_STATUS)  # the nanny restarts the worker, and Dask retries
        files = {}
        import_directories = []
        for location, sources in self.components.items():
            directory = store_sources(*sources)
            if location.endswith(".py"):
                files[location] = directory / Path(location).name
            else:
                import_directories.append(directory)
        with (
            override_environment({**self.variables, **self._get_thread_variables()}),
            nullcontext() if self.is_local else enable_file_requests(self.topic),
            relocate_files(files),
            self._enable_user_imports([*import_directories, self.working_directory]),
        ):
            return function()

    def _get_thread_variables(self) -> dict[str, str]:
        """`dask worker` sets OMP_NUM_THREADS=1 itself, which must not limit REELQA_THREADS."""
        if self.manages_workers or os.environ.get(OPENMP_VARIABLE) != "1":
            return {}
        return {OPENMP_VARIABLE: os.environ.get(THREADS_VARIABLE, "1")}

    @contextmanager
    def _enable_user_imports(self, directories: Sequence[Path]) -> Iterator[None]:
        for name, topic in list(_topic_by_user_module.items()):
            if topic != self.topic:  # the file may have changed since an earlier command
                sys.modules.pop(name, None)
                del _topic_by_user_module[name]
        initial_modules = set(sys.modules)
        added_paths = [
            path for path in dict.fromkeys(map(str, directories)) if path not in sys.path
        ]
        sys.path += added_paths
        try:
            yield
        finally:
            for path in added_paths:
                sys.path.remove(path)
            for name in set(sys.modules) - initial_modules:
                if any(_is_module_of(directory, name) for directory in directories):
                    _topic_by_user_module[name] = self.topic


def _is_module_of(directory: Path, name: str) -> bool:
    """Whether the module `name` is in `directory`, and not in a library below it."""
    package = name.partition(".")[0]
    file = getattr(sys.modules.get(name), "__dict__", {}).get("__file__")
    if package == "reelqa" or not file:
        return False
    is_top_level_file = Path(file) == directory / f"{package}.py"
    return is_top_level_file or Path(file).is_relative_to(directory / package)


def make_cuda_error() -> AbortedError:
    return AbortedError(
        "a CUDA error has left the GPU unusable in this process; run the command again, and "
        "without --workers 0 so that a worker can be restarted"
    )


def _get_process_identity() -> tuple[str, int]:
    return os.uname().nodename, os.getpid()
