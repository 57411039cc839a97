"""Run a test with the fast paths on, and again with them off."""

from contextlib import contextmanager
from unittest.mock import patch

import pytest
import torch

from reelqa import accel
from reelqa.accel import matmul, switch


@contextmanager
def force_fast_paths():
    """Force oneDNN's products on, whatever the processor and the matrix size."""
    forced = {"_PREFER_ONEDNN": torch.backends.mkldnn.is_available(), "_MIN_MULTIPLICATIONS": 1}
    already_preferred = matmul._PREFER_ONEDNN
    if not already_preferred:
        switch._run_check.cache_clear()
    try:
        with patch.multiple(matmul, **forced):
            yield
    finally:
        if not already_preferred:
            switch._run_check.cache_clear()


@pytest.fixture(params=["fast", "plain"])
def either_path(request):
    with force_fast_paths() if request.param == "fast" else accel.no_fast_paths():
        yield request.param
