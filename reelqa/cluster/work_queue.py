"""Batching of items into tasks, and attribution of worker crashes to items."""

import math
from collections import Counter, deque

from reelqa.cluster.journal import CrashReport
from reelqa.cluster.worker import TARGET_TASK_SECONDS
from reelqa.util.errors import Failure

_MAX_CRASHES = 3  # pre-emption also kills workers, so one crash does not implicate an item
_MAX_TASK_SIZE = 2000


class WorkerFailure(Failure):
    """The result of an item that hung or repeatedly crashed its worker.

    Its traceback holds the stacks of the worker's threads, if the worker could dump them.
    """


class WorkQueue:
    """A queue of item indices. Tasks start at one item and grow to TARGET_TASK_SECONDS of work."""

    def __init__(self, item_count: int, singly: bool, timeout_seconds: float | None) -> None:
        self._timeout_seconds = timeout_seconds
        self._pending = deque(range(item_count))
        self._isolated: deque[int] = deque()
        self._crash_counts: Counter[int] = Counter()
        self._task_size = 1
        self._max_task_size = 1 if singly else _MAX_TASK_SIZE

    def __len__(self) -> int:
        return len(self._pending) + len(self._isolated)

    def pop_task(self, worker_count: int) -> list[int]:
        if self._isolated:
            return [self._isolated.popleft()]
        # Shrinking tasks near the end let several workers finish together.
        size = min(self._task_size, math.ceil(len(self._pending) / (2 * worker_count - 1)))
        return [self._pending.popleft() for _ in range(size)]

    def record_completion(self, indices: list[int], done_count: int, seconds: float) -> None:
        self._pending.extendleft(reversed(indices[done_count:]))
        target_size = int(done_count * TARGET_TASK_SECONDS / max(seconds, 1e-3))
        growth_limit = 8 * max(self._task_size, done_count)
        self._task_size = max(1, min(target_size, growth_limit, self._max_task_size))

    def record_crash(
        self, indices: list[int], crash: CrashReport, has_checkpoint: bool = False
    ) -> dict[int, WorkerFailure]:
        """Requeue a crashed task, and return the failures. Its active items are retried singly."""
        active = set(indices)
        if crash.active_positions is not None:
            active = {indices[position] for position in crash.active_positions}
        self._pending.extendleft(index for index in reversed(indices) if index not in active)
        failures = {}
        for index in active:
            self._crash_counts[index] += 1
            if has_checkpoint:  # a training run can outlast many SLURM jobs
                self._crash_counts[index] = 0
            if len(active) == 1 and crash.has_timed_out:
                cause = f"it hung: no progress for {self._timeout_seconds:g} s"
                failures[index] = WorkerFailure(f"{cause} (--timeout-seconds)", crash.stack_dump)
            elif len(indices) == 1 and self._crash_counts[index] >= _MAX_CRASHES:
                cause = f"its worker died {_MAX_CRASHES} times: a crash, or too little memory"
                failures[index] = WorkerFailure(cause, crash.stack_dump)
            else:
                self._isolated.append(index)
        return failures
