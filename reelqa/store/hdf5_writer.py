"""Write an HDF5 file so that a full disk raises OSError.

After a failed write, the HDF5 library cannot close its objects and crashes the process. So it
never sees the failure: it writes through a file object that records the error, and the error is
raised between two calls into the library.
"""

import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import h5py
import numpy as np
from numpy.typing import ArrayLike, DTypeLike


class _DeferredErrorFile(io.FileIO):
    """From the first failure on, writes stay in memory, where HDF5 can read them back."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "w+")
        self._error: OSError | None = None
        self._unwritten: list[tuple[int, bytes]] = []

    def raise_deferred_error(self) -> None:
        if self._error:
            raise self._error

    def write(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = memoryview(buffer)
        remaining = data
        try:
            while remaining and not self._error:
                remaining = remaining[super().write(remaining) :]
        except OSError as error:
            self._error = error.with_traceback(None)  # the traceback refers to HDF5's buffer
        if remaining:
            self._unwritten.append((self.tell(), bytes(remaining)))
            self.seek(len(remaining), os.SEEK_CUR)
        return len(data)

    def truncate(self, size: int | None = None) -> int:
        try:
            return super().truncate(size)
        except OSError as error:
            self._error = self._error or error
            return size or 0

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        target = memoryview(buffer).cast("B")
        start = self.tell()
        stop = start + len(target)
        target[:] = self.read(len(target)).ljust(len(target), b"\0")
        for offset, data in self._unwritten:
            low, high = max(start, offset), min(stop, offset + len(data))
            if low < high:
                target[low - start : high - start] = data[low - offset : high - offset]
        return len(target)


class Hdf5Writer:
    """`create_hdf5` makes one. A key may contain slashes, and its groups are created."""

    def __init__(self, file: h5py.File, output: _DeferredErrorFile) -> None:
        self._file = file
        self._output = output

    def write_array(self, key: str, values: ArrayLike, dtype: DTypeLike | None = None) -> None:
        self._file.create_dataset(key, data=values, dtype=dtype)
        self._output.raise_deferred_error()

    def write_blocks(
        self, key: str, shape: tuple[int, ...], dtype: DTypeLike, blocks: Iterable[np.ndarray]
    ) -> None:
        """`blocks` are consecutive slices of the dataset along its first axis."""
        dataset = self._file.create_dataset(key, shape, dtype)
        start = 0
        for block in blocks:
            dataset[start : start + len(block)] = block
            start += len(block)
            self._output.raise_deferred_error()

    def write_attribute(self, group: str, name: str, value: str) -> None:
        self._file.require_group(group).attrs[name] = value


@contextmanager
def create_hdf5(path: Path) -> Iterator[Hdf5Writer]:
    with _DeferredErrorFile(path) as output:
        with h5py.File(output, "w") as file:
            yield Hdf5Writer(file, output)
        output.raise_deferred_error()
