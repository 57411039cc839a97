"""Prefetch batches on a thread or in worker processes."""

import ctypes
import multiprocessing
import os
import signal
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from reelqa.streams.batch import Batch
from reelqa.streams.examples import BatchKey, Examples
from reelqa.streams.read_ahead import ReadAheadSampler
from reelqa.util.errors import ReelqaError
from reelqa.util.object_storage import ForkedProcessError
from reelqa.util.prefetch import map_with_prefetch

_PREFETCH_DEPTH = 4
_MAX_BATCHES_WITHOUT_WORKERS = 16


@dataclass
class _ErrorsAsValues(Dataset[Batch | ReelqaError]):
    """torch would re-raise a worker's error with its traceback as the message."""

    examples: Examples

    def __getitem__(self, key: BatchKey) -> Batch | ReelqaError:
        try:
            return self.examples[key]
        except ReelqaError as error:
            # dask makes tracebacks picklable, and an unpickled one would keep the workers alive.
            return type(error)(*error.args) if get_worker_info() else error


def _install_signal_handlers(is_closed: ctypes.c_bool, worker_index: int) -> None:
    """SLURM and `timeout` signal every process, and the trainer needs its workers until it saves.

    Once the loader is closed, SIGTERM takes effect: Python sends it to remaining workers at exit.
    """

    def exit_if_closed(*_: object) -> None:
        if is_closed.value:
            os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, exit_if_closed)


class BatchLoader:
    """A GPU needs worker processes to stay busy; on a CPU, a thread hides the disk's latency.

    Workers take seconds to start, so they persist across passes over the examples until `close`.
    """

    def __init__(self, examples: Examples, device: torch.device, worker_count: int) -> None:
        self._dataset = _ErrorsAsValues(examples)
        self._device = device
        # A process started by `dask worker` is a daemon, which may not have children.
        self._worker_count = 0 if multiprocessing.current_process().daemon else worker_count
        self._keys: list[BatchKey] = []  # the persistent loader's sampler, updated in place
        self._is_closed = ctypes.c_bool()
        self._persistent_loader: DataLoader | None = None
        self._worker_results: Iterator[Batch | ReelqaError] = iter(())

    def iter_batches(self, keys: Sequence[BatchKey]) -> Generator[Batch, None, None]:
        """Yield the batches of `keys`, on the device."""
        if not self._worker_count or len(keys) <= _MAX_BATCHES_WITHOUT_WORKERS:
            results = iter(self._create_data_loader(keys, worker_count=0))
            # Closing joins the thread. One left inside torch at exit would abort the process.
            prefetched = map_with_prefetch(lambda _: next(results), keys, 1, _PREFETCH_DEPTH)
            with closing(prefetched):
                yield from map(self._to_device, prefetched)
            return
        self._keys[:] = keys
        if self._persistent_loader is None:
            self._is_closed = multiprocessing.RawValue(ctypes.c_bool)
            self._persistent_loader = self._create_data_loader(self._keys, self._worker_count)
        # Not a local variable, which a traceback would keep alive after `close`.
        self._worker_results = iter(self._persistent_loader)
        for key in keys:
            result = next(self._worker_results)
            if isinstance(result, ForkedProcessError):  # a remote block was not in the cache
                result = self._dataset[key]
            yield self._to_device(result)

    def _to_device(self, result: Batch | ReelqaError) -> Batch:
        if isinstance(result, ReelqaError):
            raise result
        return result.to(self._device)

    def _create_data_loader(self, keys: Sequence[BatchKey], worker_count: int) -> DataLoader:
        return DataLoader(
            self._dataset,
            batch_size=None,
            sampler=ReadAheadSampler(self._dataset.examples, keys),
            num_workers=worker_count,
            persistent_workers=worker_count > 0,
            pin_memory=self._device.type == "cuda",
            worker_init_fn=partial(_install_signal_handlers, self._is_closed),
            generator=torch.Generator(),  # does not advance the generator that dropout uses
        )

    def close(self) -> None:
        """DataLoader stops its workers when the last reference to its iterator is dropped."""
        self._is_closed.value = True
        self._persistent_loader = None
        self._worker_results = iter(())
