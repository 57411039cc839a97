"""Start a cluster, or join one."""

import asyncio
import logging
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import dask
import psutil
from dask.system import CPU_COUNT
from distributed import Client, Nanny, Scheduler, Security, SpecCluster, WorkerPlugin
from distributed.system import MEMORY_LIMIT
from distributed.utils import silence_logging_cmgr

from reelqa.accel import default_device
from reelqa.cluster.options import ClusterOptions
from reelqa.util.errors import ReelqaError
from reelqa.util.process_resources import (
    OPENMP_VARIABLE,
    THREADS_VARIABLE,
    get_core_count,
    get_thread_count,
    override_environment,
)

_BYTES_PER_WORKER = 4 * 2**30
_CONNECT_TIMEOUT_SECONDS = 15
_SPAWN_POLL_SECONDS = 0.005
_GPU_DEVICES = (Path("/dev/nvidiactl"), Path("/dev/dxg"))
_DASK_CONFIG = {
    # Sampling the stack 100 times a second slows the work, and the profile is unused.
    "distributed.worker.profile.enabled": False,
    # Dask's defaults pin every library to one thread and make malloc return each freed tensor.
    "distributed.nanny.pre-spawn-environ": {
        "MALLOC_TRIM_THRESHOLD_": None,
        "MALLOC_ARENA_MAX": 1,  # only glibc's main arena reuses the memory of large tensors
        "OMP_NUM_THREADS": None,
        "MKL_NUM_THREADS": None,
        "OPENBLAS_NUM_THREADS": 1,
    },
    "distributed.worker.daemon": False,  # so that training can start its loading processes
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.system-monitor.interval": "5s",
}


class _IgnoreSigintPlugin(WorkerPlugin):
    """Ctrl-C reaches the whole process group, but workers must survive to publish their results."""

    def setup(self, worker: Any) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)


class _Nanny(Nanny):
    """Spawns its worker with its environment already set, without changing the client's.

    Dask sets a worker's variables only after re-importing the user's script. If that script
    initialises CUDA or imports torch, the GPU and thread settings would have no effect.
    """

    def __init__(self, *args: Any, spawn_lock: asyncio.Lock, **options: Any) -> None:
        super().__init__(*args, **options)
        self._spawn_lock = spawn_lock
        self.pre_spawn_env = {}  # `env` holds these too

    async def instantiate(self) -> Any:
        async with self._spawn_lock:  # all nannies share this process's environment
            with override_environment(self.env):
                started = asyncio.ensure_future(super().instantiate())
                while not (started.done() or self.is_alive()):
                    await asyncio.sleep(_SPAWN_POLL_SECONDS)
        return await started


def list_visible_gpus() -> list[str]:
    if not any(device.exists() for device in _GPU_DEVICES):
        return []  # avoids importing torch in the client
    import torch

    if default_device().type == "cpu":
        return []
    count = torch.cuda.device_count()
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is None:
        return [str(index) for index in range(count)]
    return [name for name in visible_devices.split(",") if name][:count]


def _count_cores() -> int:
    return min(get_core_count(), CPU_COUNT)  # Dask also knows a container's quota


def get_default_worker_count() -> int:
    memory = min(MEMORY_LIMIT, psutil.virtual_memory().available)
    return len(list_visible_gpus()) or max(1, min(_count_cores(), memory // _BYTES_PER_WORKER))


@contextmanager
def connect(
    options: ClusterOptions, max_workers: int
) -> Iterator[tuple[Client, Callable[[int], None] | None]]:
    """Yield a client and, for SLURM, a callback that replaces jobs given the live worker count.

    `max_workers` caps the default size of a local cluster.
    """
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(_DASK_CONFIG))
        # The pool reports each lost worker itself, with the item that it was processing.
        stack.enter_context(silence_logging_cmgr(logging.CRITICAL))
        target: Any = options.scheduler
        replenish = None
        if options.slurm_partition:
            from reelqa.cluster.slurm import start_slurm_jobs

            jobs = stack.enter_context(start_slurm_jobs(options))
            target = jobs.cluster
            replenish = jobs.replenish
        elif not options.scheduler:
            count = options.workers or min(max_workers, get_default_worker_count())
            target = stack.enter_context(_start_local_cluster(count))
        try:
            client = Client(target, set_as_default=False, timeout=_CONNECT_TIMEOUT_SECONDS)
        except (OSError, ValueError, TypeError) as error:
            raise ReelqaError(f"cannot reach a Dask scheduler at {target}: {error}") from error
        stack.callback(_close_client, client)
        yield client, replenish


def _close_client(client: Client) -> None:
    """A client that lost its scheduler is already closing itself, and a second close can fail."""
    with suppress(RuntimeError, OSError):
        client.close()


def _start_local_cluster(count: int) -> SpecCluster:
    # Any Dask client can run code, and every local user can reach loopback, so use TLS.
    security = Security.temporary()
    loopback_options = {
        "host": "127.0.0.1",
        "protocol": "tls://",
        "dashboard_address": "127.0.0.1:0",
    }
    gpus = list_visible_gpus()
    cores_per_worker = max(1, _count_cores() // count)
    spawn_lock = asyncio.Lock()
    workers = {}
    for index in range(count):
        variables = {
            THREADS_VARIABLE: str(cores_per_worker),
            OPENMP_VARIABLE: str(get_thread_count(cores_per_worker)),
        }
        if gpus:
            variables["CUDA_VISIBLE_DEVICES"] = gpus[index % len(gpus)]
        worker = {
            "nthreads": 1,
            "memory_limit": 0,  # Dask would pause the worker for memory that it cannot free
            "env": variables,
            "spawn_lock": spawn_lock,
            "plugins": (_IgnoreSigintPlugin(),),
            "silence_logs": logging.CRITICAL,
            "security": security,
        }
        workers[index] = {"cls": _Nanny, "options": {**worker, **loopback_options}}
    scheduler = {"cls": Scheduler, "options": {"security": security, "port": 0, **loopback_options}}
    try:
        return SpecCluster(workers, scheduler, security=security, silence_logs=logging.CRITICAL)
    except RuntimeError as error:
        raise ReelqaError(
            f"the workers could not start: {error.__cause__ or error}. They import the calling "
            'script, so it must do its work under `if __name__ == "__main__":`. With workers=0 '
            "(--workers 0), none is started"
        ) from error
