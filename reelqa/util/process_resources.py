"""Core and thread counts, and temporary overrides of the environment and garbage collector."""

import gc
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from reelqa.util.errors import ReelqaError

THREADS_VARIABLE = "REELQA_THREADS"
OPENMP_VARIABLE = "OMP_NUM_THREADS"


def get_core_count() -> int:
    """The cores that this process should use: its share, if it is one of several workers."""
    if share := os.environ.get(THREADS_VARIABLE):
        if not share.isdecimal() or int(share) < 1:
            raise ReelqaError(f"{THREADS_VARIABLE} must be a whole number above 0, not {share!r}")
        return int(share)
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def get_thread_count(cores: int | None = None) -> int:
    """torch's threads in a process with `cores`, by default this one. OMP_NUM_THREADS caps them."""
    cores = cores or get_core_count()
    omp_value = os.environ.get(OPENMP_VARIABLE, "").partition(",")[0].strip()
    if omp_value.isdecimal() and int(omp_value) > 0:  # OpenMP also ignores anything else
        return min(cores, int(omp_value))
    return cores


def is_main_process() -> bool:
    """Of the processes that torchrun or accelerate starts, only one prints and writes results."""
    return int(os.environ.get("WORLD_SIZE", 1)) == 1 or int(os.environ.get("RANK", 0)) == 0


@contextmanager
def override_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables within the block. Child processes inherit them."""
    previous = {name: os.environ.get(name) for name in variables}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name, value in previous.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def disable_gc() -> Iterator[None]:
    """Disable the cycle collector, which would repeatedly traverse many new objects."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def freeze_gc() -> Iterator[None]:
    """Exclude all existing objects, such as a dataset's questions, from cycle collection."""
    is_outermost = not gc.get_freeze_count()
    gc.freeze()
    try:
        yield
    finally:
        if is_outermost:
            gc.unfreeze()
