"""The client's side of a pool: submit tasks, collect their results, and stop cleanly."""

import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError as FutureCancelled
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

from reelqa.accel.devices import has_sticky_cuda_error
from reelqa.cluster.client_files import FILE_REQUEST, send_file
from reelqa.cluster.journal import CrashReport
from reelqa.cluster.options import ClusterOptions
from reelqa.cluster.work_queue import WorkQueue
from reelqa.cluster.worker import (
    ClientSettings,
    Progress,
    TaskContext,
    WorkFunction,
    cancel_call,
    make_cuda_error,
    run_task,
    run_worker_task,
)
from reelqa.util.errors import AbortedError, ReelqaError
from reelqa.util.files import generate_unique_name
from reelqa.util.signals import StopRequest, defer_signals

if TYPE_CHECKING:
    from distributed import Client

logger = logging.getLogger(__name__)

T = TypeVar("T")
ProgressCallback = Callable[[list[int], float], None]
"""Receives the finished item indices and the work units of the tasks that are still running."""

_POLL_SECONDS = 0.5
_WORKER_COUNT_INTERVAL_SECONDS = 2
_DRAIN_SECONDS = 10
_MAX_STARTUP_FAILURES_PER_WORKER = 10
_FILE_SENDER_COUNT = 4


@dataclass
class _Task:
    indices: list[int]
    start_time: float
    future: Any = None
    progress: Progress | None = None
    """The latest report. None until the task has begun an item."""


@dataclass
class _MapCall:
    """The state of one call of `Pool.map`."""

    work: WorkFunction
    items: Sequence[Any]
    context_template: TaskContext
    queue: WorkQueue
    progress: ProgressCallback | None
    finished_tasks: SimpleQueue[str] = field(default_factory=SimpleQueue)
    startup_failure_count: int = 0
    """Consecutive workers that died before starting an item."""
    is_cancelled: bool = False


class Pool:
    """Runs work on a Dask cluster or, without a client, in this process."""

    def __init__(
        self,
        client: "Client | None",
        options: ClusterOptions,
        replenish: Callable[[int], None] | None = None,
    ) -> None:
        self._client = client
        self._replenish = replenish
        self._tasks: dict[str, _Task] = {}
        self._topic = f"reelqa-{generate_unique_name()}"
        is_local = not (options.scheduler or options.slurm_partition)
        self._settings = ClientSettings.capture(self._topic, not options.scheduler, is_local)
        self._file_senders = ThreadPoolExecutor(_FILE_SENDER_COUNT)
        self._worker_count = 1
        self._worker_count_time = float("-inf")
        if client:
            client.subscribe_topic(self._topic, lambda event: self._handle_event(*event[1]))

    def close(self) -> None:
        self._file_senders.shutdown(wait=False, cancel_futures=True)
        if self._client and self._client.status == "running":
            with suppress(OSError):  # the scheduler outlives the run, so free its tasks' records
                self._client.set_metadata([self._topic], None)

    def _handle_event(self, kind: str, *values: Any) -> None:
        """Runs on the Dask client's event loop, so it must not block."""
        if kind == FILE_REQUEST:
            assert self._client
            self._file_senders.submit(send_file, self._client, *values)
        elif task := self._tasks.get(values[0]):
            task.progress = Progress(*values[1:])

    def list_workers(self) -> list[str]:
        if self._client is None:
            return ["this process"]
        with self._translate_dask_errors():
            workers = list(self._client.nthreads())
        if self._replenish:
            self._replenish(len(workers))
        return workers

    def run_on_all_workers(self, function: Callable[[], T]) -> list[T]:
        """Run `function` once on each worker. Wait until at least one has joined."""
        if self._client is None:
            return [function()]
        workers = self.list_workers()
        if not workers:
            logger.info("Waiting for a worker to join")
        while not workers:
            time.sleep(_POLL_SECONDS)
            workers = self.list_workers()
        remote = partial(self._settings.run, function)
        submit = partial(self._client.submit, remote, pure=False)
        with self._translate_dask_errors():
            futures = {
                worker: submit(workers=[worker], allow_other_workers=True) for worker in workers
            }
            pinned = set(workers)
            while not _poll_futures(futures.values()):
                # If all workers die, Dask does not reassign a pinned task to their replacements.
                for dead_worker in pinned - set(self.list_workers()):
                    pinned.remove(dead_worker)
                    futures[dead_worker] = submit()
            return self._client.gather(list(futures.values()))

    def map(
        self,
        work: WorkFunction,
        items: Sequence[Any],
        *,
        timeout_seconds: float | None = None,
        singly: bool = False,
        progress: ProgressCallback | None = None,
    ) -> Iterator[tuple[int, Any]]:
        """Yield (index, result) as items finish. A hung or crashing item gives `WorkerFailure`.

        A task can run twice, so `work` must be safe to repeat. Ctrl-C and SIGTERM let the
        workers publish what they have finished, then raise `KeyboardInterrupt`.
        """
        on_worker = self._client is not None
        timeout_seconds = timeout_seconds if on_worker else None
        call_id = generate_unique_name()
        template = TaskContext(self._topic, call_id, "", timeout_seconds, on_worker)
        queue = WorkQueue(len(items), singly, timeout_seconds)
        call = _MapCall(work, items, template, queue, progress)
        with defer_signals(partial(cancel_call, call_id)) as stop:
            try:
                while (call.queue or self._tasks) and not self._has_stopped(stop):
                    if stop.received_at:
                        self._cancel_tasks(call)
                    self._refresh_worker_count()
                    while (
                        call.queue
                        and len(self._tasks) < self._worker_count
                        and not stop.received_at
                    ):
                        self._submit_task(call)
                    self._report_progress(call)
                    try:
                        task = self._tasks.pop(call.finished_tasks.get(timeout=_POLL_SECONDS))
                    except Empty:
                        continue
                    yield from self._collect_results(call, task, stopping=bool(stop.received_at))
            finally:
                self._cancel_tasks(call)
                self._drain(call.finished_tasks, stop.received_at or time.monotonic())
        if stop.received_at:
            raise KeyboardInterrupt

    def _has_stopped(self, stop: StopRequest) -> bool:
        if not stop.received_at:
            return False
        return not self._tasks or time.monotonic() > stop.received_at + _DRAIN_SECONDS

    def _cancel_tasks(self, call: _MapCall) -> None:
        """Notify the workers from a thread, since one that hangs in native code never replies."""
        if self._client and self._tasks and not call.is_cancelled:
            arguments = (self._client, call.context_template.call_id)
            threading.Thread(target=_broadcast_cancellation, args=arguments, daemon=True).start()
        call.is_cancelled = True

    def _refresh_worker_count(self) -> None:
        if time.monotonic() - self._worker_count_time > _WORKER_COUNT_INTERVAL_SECONDS:
            self._worker_count = max(1, len(self.list_workers()))
            self._worker_count_time = time.monotonic()

    def _submit_task(self, call: _MapCall) -> None:
        name = generate_unique_name()
        context = replace(call.context_template, name=name)
        task = _Task(call.queue.pop_task(self._worker_count), time.monotonic())
        self._tasks[name] = task
        items = [call.items[index] for index in task.indices]
        if self._client:
            remote = partial(
                self._settings.run, partial(run_worker_task, call.work, items, context)
            )
            with self._translate_dask_errors():
                task.future = self._client.submit(remote, key=f"reelqa-{name}", pure=False)
        else:
            task.future = self._run_in_process(
                call, task, partial(run_task, call.work, items, context)
            )
        task.future.add_done_callback(lambda _: call.finished_tasks.put(name))

    def _run_in_process(self, call: _MapCall, task: _Task, run: Callable[..., Any]) -> Future[Any]:
        def report(progress: Progress) -> None:
            task.progress = progress
            self._report_progress(call)

        if has_sticky_cuda_error():
            raise make_cuda_error()
        results = run(report)
        if not results:  # cancelled, possibly by a signal that only the work's handler received
            raise KeyboardInterrupt
        future = Future[Any]()
        future.set_result(results)
        return future

    def _collect_results(
        self, call: _MapCall, task: _Task, stopping: bool
    ) -> list[tuple[int, Any]]:
        """Return an ended task's (index, result) pairs, and requeue its unfinished items."""
        results = self._fetch_results(task)
        if not isinstance(results, CrashReport):
            call.startup_failure_count = 0
            seconds = time.monotonic() - task.start_time
            call.queue.record_completion(task.indices, len(results), seconds)
            return list(zip(task.indices, results, strict=False))
        if stopping:
            return []
        crash = results
        if crash.active_positions is None and task.progress is None:
            crash = CrashReport(frozenset())
        if crash.active_positions == frozenset():
            call.startup_failure_count += 1
        if call.startup_failure_count > _MAX_STARTUP_FAILURES_PER_WORKER * self._worker_count:
            raise AbortedError("workers keep dying before they start; too little memory?")
        has_checkpoint = bool(task.progress and task.progress.has_checkpoint)
        return list(call.queue.record_crash(task.indices, crash, has_checkpoint).items())

    def _report_progress(self, call: _MapCall) -> None:
        if not call.progress:
            return
        done_indices = []
        units = 0.0
        for task in self._tasks.values():
            if progress := task.progress:
                done_indices += task.indices[: progress.done_count]
                units += progress.units
        call.progress(done_indices, units)

    def _fetch_results(self, task: _Task) -> list[Any] | CrashReport:
        if self._client is None:
            return task.future.result()
        from distributed import KilledWorker

        with self._translate_dask_errors():
            try:
                return task.future.result()
            except KilledWorker:
                return CrashReport()

    def _drain(self, finished: SimpleQueue[str], stop_time: float) -> None:
        """Wait up to _DRAIN_SECONDS after `stop_time` for running tasks to publish."""
        while self._client and self._tasks and time.monotonic() < stop_time + _DRAIN_SECONDS:
            with suppress(Empty):
                self._tasks.pop(finished.get(timeout=_POLL_SECONDS), None)
        self._tasks.clear()

    @contextmanager
    def _translate_dask_errors(self) -> Iterator[None]:
        from distributed import KilledWorker
        from distributed.comm import CommClosedError

        assert self._client
        try:
            yield
        except KilledWorker as error:
            raise ReelqaError(
                "workers die while they load the networks; too little memory?"
            ) from error
        except ModuleNotFoundError as error:
            raise ReelqaError(f"a worker lacks a package that it needs: {error}") from error
        except Exception as error:
            is_disconnected = isinstance(error, FutureCancelled | CommClosedError)
            if is_disconnected or self._client.status != "running":
                raise AbortedError("the Dask scheduler is gone; run the command again") from error
            raise


def _poll_futures(futures: Iterable[Any]) -> bool:
    """Return whether all `futures` are done, waiting up to _POLL_SECONDS for each."""
    try:
        for future in futures:
            future.exception(timeout=_POLL_SECONDS)
    except TimeoutError:
        return False
    return True


def _broadcast_cancellation(client: "Client", call_id: str) -> None:
    # The client may have disconnected by now, which cancels its tasks as well.
    with suppress(OSError, RuntimeError, FutureCancelled):
        client.run(cancel_call, call_id, on_error="ignore")


@contextmanager
def open_pool(options: ClusterOptions, max_workers: int) -> Iterator[Pool]:
    """`max_workers` caps the default size of a local cluster."""
    if options.workers == 0:
        yield Pool(None, options)
        return
    from reelqa.cluster.launch import connect

    with (
        connect(options, max_workers) as (client, replenish),
        closing(Pool(client, options, replenish)) as pool,
    ):
        yield pool
