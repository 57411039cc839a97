"""Make glibc reuse the pages of freed tensors, which would otherwise page-fault on every step.

`mallopt` could do so, but its settings can be neither read nor restored. glibc requests memory only
when no free block fits, and releases only the top of its heap. A large free block below an
allocated one therefore has the same effect, until the upper block is freed. The free block is only
address space: a page uses memory once a tensor has written to it.
"""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from reelqa.accel.switch import UnsupportedPlatformError

_BLOCK_BYTES = 31 * 2**20  # glibc never serves 32 MiB or more from its heap
_MAX_RESERVED_BYTES = 32 * 2**30
_OVERCOMMIT_PATH = Path("/proc/sys/vm/overcommit_memory")
_STRICT_OVERCOMMIT = "2"
_ENVIRON_PATH = Path("/proc/self/environ")
_STATIC_THRESHOLD_VARIABLES = {
    b"MALLOC_TRIM_THRESHOLD_",
    b"MALLOC_MMAP_THRESHOLD_",
    b"MALLOC_TOP_PAD_",
}
_M_MMAP_THRESHOLD = -3
_DEFAULT_BYTES = 128 * 2**10  # glibc's initial mmap threshold


def check() -> None:
    if platform.libc_ver()[0] != "glibc":
        raise UnsupportedPlatformError("it needs glibc")
    if _OVERCOMMIT_PATH.exists() and _OVERCOMMIT_PATH.read_text().strip() == _STRICT_OVERCOMMIT:
        raise UnsupportedPlatformError("vm.overcommit_memory is 2 (strict accounting)")


@contextmanager
def allocate_heap_reserve() -> Iterator[None]:
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    libc.free.argtypes = [ctypes.c_void_p]
    libc.malloc_trim(0)  # release memory freed before this context
    block_count = _compute_reserved_bytes() // _BLOCK_BYTES
    with _raise_mmap_threshold(libc):
        blocks = [libc.malloc(_BLOCK_BYTES) for _ in range(block_count)]
    top_block = max(filter(None, blocks), default=None)
    for block in blocks:
        if block != top_block:
            libc.free(block)
    try:
        yield
    finally:
        libc.free(top_block)
        libc.malloc_trim(0)


@contextmanager
def _raise_mmap_threshold(libc: ctypes.CDLL) -> Iterator[None]:
    """Raise the size above which glibc uses mmap, so that reserved blocks come from the heap."""
    initial_environment = _read_initial_environment()
    if not _STATIC_THRESHOLD_VARIABLES & initial_environment.keys():
        libc.free(libc.malloc(_BLOCK_BYTES))  # freeing a mapped block raises the threshold
        yield
        return
    # These variables, which Dask sets, make the threshold static and known, so it can be restored.
    libc.mallopt(_M_MMAP_THRESHOLD, _BLOCK_BYTES + 2**19)
    try:
        yield
    finally:
        threshold = initial_environment.get(b"MALLOC_MMAP_THRESHOLD_", b"")
        libc.mallopt(_M_MMAP_THRESHOLD, int(threshold) if threshold.isdigit() else _DEFAULT_BYTES)


def _read_initial_environment() -> dict[bytes, bytes]:
    """Return the environment that glibc read at startup, which may differ from `os.environ`."""
    entries = _ENVIRON_PATH.read_bytes().split(b"\0") if _ENVIRON_PATH.exists() else []
    return {name: value for name, _, value in (entry.partition(b"=") for entry in entries)}


def _compute_reserved_bytes() -> int:
    import resource

    import psutil

    # Linux refuses to fork a process whose heap is larger than the machine's memory.
    limits = [psutil.virtual_memory().total]
    for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
        limit, _ = resource.getrlimit(kind)
        if limit != resource.RLIM_INFINITY:
            limits.append(limit - psutil.Process().memory_info().vms)
    return min(_MAX_RESERVED_BYTES, min(limits) // 2)
