"""Temporary process-wide settings for compute-heavy work."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from reelqa.accel.allocator import allocate_heap_reserve
from reelqa.accel.devices import disable_cudnn_attention, disable_triton_bmm
from reelqa.accel.switch import is_on
from reelqa.util.process_resources import OPENMP_VARIABLE, THREADS_VARIABLE, get_thread_count

_tuning_lock = threading.Lock()


@contextmanager
def tuned_process() -> Iterator[None]:
    """Set torch's thread count and enable reuse of freed memory, until the context exits.

    In nested contexts, only the outermost has an effect.
    """
    with ExitStack() as stack:
        if _tuning_lock.acquire(blocking=False):
            stack.callback(_tuning_lock.release)
            if _should_set_thread_count():
                stack.enter_context(_override_thread_count(get_thread_count()))
            if is_on("allocator"):
                stack.enter_context(allocate_heap_reserve())
            stack.enter_context(disable_triton_bmm())
            stack.enter_context(disable_cudnn_attention())
        yield


def _should_set_thread_count() -> bool:
    """Without REELQA_THREADS, torch keeps its default, from OMP_NUM_THREADS or the core count."""
    if THREADS_VARIABLE not in os.environ:
        return False
    is_default_correct = os.environ.get(OPENMP_VARIABLE) == str(get_thread_count())
    return "torch" in sys.modules or not is_default_correct


@contextmanager
def _override_thread_count(count: int) -> Iterator[None]:
    import torch

    previous_count = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous_count)
