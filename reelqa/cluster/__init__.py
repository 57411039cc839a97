"""Start or join a Dask cluster and run work on it, surviving workers that hang or die."""

from reelqa.cluster.options import ClusterOptions
from reelqa.cluster.pool import Pool, open_pool
from reelqa.cluster.work_queue import WorkerFailure
from reelqa.cluster.worker import (
    CancelledError,
    TaskMonitor,
    WorkFunction,
    make_inaccessible_path_error,
)

__all__ = [
    "CancelledError",
    "ClusterOptions",
    "Pool",
    "TaskMonitor",
    "WorkFunction",
    "WorkerFailure",
    "make_inaccessible_path_error",
    "open_pool",
]
