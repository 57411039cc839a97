"""Compute an iterator's items ahead of their consumer, on threads."""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from queue import Full, Queue
from threading import Event, Thread
from typing import Any, TypeVar

T = TypeVar("T")


def map_with_prefetch(
    function: Callable[[Any], T], items: Iterable[Any], threads: int, ahead: int = 0
) -> Generator[T, None, None]:
    """Like `Executor.map`, but with at most `ahead` pending results; by default two a thread."""
    pool = ThreadPoolExecutor(threads)
    futures: deque[Future[T]] = deque()
    try:
        for item in items:
            futures.append(pool.submit(function, item))
            if len(futures) > (ahead or 2 * threads):
                yield futures.popleft().result()
        while futures:
            yield futures.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class PrefetchIterator:
    """Runs an iterator on its own thread, a bounded number of items ahead."""

    def __init__(self, items: Iterator[Any], depth: int) -> None:
        self._queue: Queue[tuple[Any, BaseException | None]] = Queue(depth)
        self._closed = Event()
        self._thread = Thread(target=self._fill_queue, args=(items,), daemon=True)
        self._thread.start()

    def _fill_queue(self, items: Iterator[Any]) -> None:
        try:
            for item in items:
                if not self._put(item, None):
                    return
            raise StopIteration
        except BaseException as error:
            self._put(None, error)

    def _put(self, item: Any, error: BaseException | None) -> bool:
        while not self._closed.is_set():
            try:
                self._queue.put((item, error), timeout=0.1)
                return True
            except Full:
                continue
        return False

    def __iter__(self) -> "PrefetchIterator":
        return self

    def __next__(self) -> Any:
        item, error = self._queue.get()
        if error:
            raise error
        return item

    def close(self) -> None:
        self._closed.set()
