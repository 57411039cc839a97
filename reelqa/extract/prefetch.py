"""Read clips ahead on threads, within a memory budget, while the networks compute."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from typing import Any

ReadFunction = Callable[[Callable[[], None]], Generator[Any, None, None]]
"""Yields a clip's items. It calls its argument as a heartbeat between items."""


class _AbandonedError(Exception):
    """The consumer has stopped reading this clip."""


@dataclass(eq=False)
class PrefetchTask:
    read: ReadFunction
    items: deque[tuple[Any, int]] = field(default_factory=deque)
    is_awaited: bool = False
    is_finished: bool = False
    is_abandoned: bool = False
    error: BaseException | None = None


class ClipPrefetcher:
    """Clips must be consumed in the order in which they were submitted.

    With no threads, each is read only when it is consumed.
    """

    def __init__(self, threads: int, max_bytes: int) -> None:
        self._pool = ThreadPoolExecutor(threads) if threads else None
        self._free_bytes = max_bytes
        self._condition = threading.Condition()
        self._is_closed = False

    def submit_read(self, read: ReadFunction) -> PrefetchTask:
        task = PrefetchTask(read)
        if self._pool:
            self._pool.submit(self._run_task, task)
        return task

    def iterate_items(
        self, task: PrefetchTask, heartbeat: Callable[[], None]
    ) -> Generator[Any, None, None]:
        """The clip's items. `heartbeat` is called on this thread as long as its reader advances."""
        if self._pool is None:
            yield from task.read(heartbeat)
            return
        try:
            while entry := self._take_entry(task):
                heartbeat()
                if entry[0] is not None:
                    yield entry[0]
        finally:
            with self._condition:
                task.is_abandoned = True
                self._free_bytes += sum(size for _, size in task.items)
                task.items.clear()
                self._condition.notify_all()

    def close(self) -> None:
        with self._condition:
            self._is_closed = True
            self._condition.notify_all()
        if self._pool:
            self._pool.shutdown(wait=False, cancel_futures=True)

    def _take_entry(self, task: PrefetchTask) -> tuple[Any, int] | None:
        with self._condition:
            task.is_awaited = True
            self._condition.notify_all()
            self._condition.wait_for(lambda: task.items or task.is_finished)
            if task.items:
                entry = task.items.popleft()
                self._free_bytes += entry[1]
                return entry
        if task.error:
            raise task.error
        return None

    def _run_task(self, task: PrefetchTask) -> None:
        try:
            items = task.read(lambda: self._put(task, None))
            with suppress(_AbandonedError), closing(items):
                for item in items:
                    self._put(task, item)
        except BaseException as error:  # raised again on the consumer's thread
            task.error = error
        with self._condition:
            task.is_finished = True
            self._condition.notify_all()

    def _put(self, task: PrefetchTask, item: Any) -> None:
        """Enqueue `item`. None is a heartbeat, dropped unless the consumer is blocked."""
        size = _estimate_bytes(item)
        with self._condition:
            while True:
                if self._is_closed or task.is_abandoned:
                    raise _AbandonedError
                is_consumer_blocked = task.is_awaited and not task.items
                if item is None and not is_consumer_blocked:
                    return
                if is_consumer_blocked or size <= self._free_bytes:
                    break
                self._condition.wait()
            task.items.append((item, size))
            self._free_bytes -= size
            self._condition.notify_all()


def _estimate_bytes(item: Any) -> int:
    if isinstance(item, Mapping):
        return sum(map(_estimate_bytes, item.values()))
    if isinstance(item, tuple | list):
        return sum(map(_estimate_bytes, item))
    if hasattr(item, "getbands"):  # a Pillow image
        return 4 * item.width * item.height
    return getattr(item, "nbytes", 100)
