"""Processor-specific fast paths, behind one switch. `switch.PATHS` lists them.

No code outside this package requires one: with the switch off, plain torch gives the same values.
"""

from typing import TYPE_CHECKING

from reelqa.accel.devices import default_device
from reelqa.accel.process import tuned_process
from reelqa.accel.switch import is_on, no_fast_paths, status
from reelqa.util.lazy_imports import create_lazy_getattr

if TYPE_CHECKING:
    from reelqa.accel.dispatch import fast_path, piece_size
    from reelqa.accel.matmul import linear, speed_up
    from reelqa.accel.tuning import tune, tune_stages

__all__ = [
    "default_device",
    "fast_path",
    "is_on",
    "linear",
    "no_fast_paths",
    "piece_size",
    "speed_up",
    "status",
    "tune",
    "tune_stages",
    "tuned_process",
]

# Imported on first use, because they import torch and the CLI and a cluster's client do not.
_LAZY_MODULES = {
    "fast_path": "reelqa.accel.dispatch",
    "linear": "reelqa.accel.matmul",
    "piece_size": "reelqa.accel.dispatch",
    "speed_up": "reelqa.accel.matmul",
    "tune": "reelqa.accel.tuning",
    "tune_stages": "reelqa.accel.tuning",
}
__getattr__ = create_lazy_getattr(__name__, _LAZY_MODULES)
