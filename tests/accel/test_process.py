"""`tuned_process` applies its settings, and restores them on exit."""

import json
import os
import subprocess
import sys

import pytest
import torch

from reelqa import accel
from tests.support import ROOT

# Runs in a new process, because glibc's placement of a block depends on earlier allocations.
ALLOCATIONS = """
import json, psutil
from reelqa import accel

def is_retained_after_free():
    before = psutil.Process().memory_info().rss
    block = b"x" * 100_000_000
    del block
    return psutil.Process().memory_info().rss - before > 50_000_000

results = [is_retained_after_free()]
start = psutil.Process().memory_info()
with accel.tuned_process():
    with accel.tuned_process():
        pass
    results.append(is_retained_after_free())
results.append(psutil.Process().memory_info().rss - start.rss > 50_000_000)
results.append(is_retained_after_free())
print(json.dumps(results))
"""


@pytest.mark.skipif(not accel.is_on("allocator"), reason="needs glibc and free address space")
@pytest.mark.parametrize("variables", [{}, {"MALLOC_TRIM_THRESHOLD_": "65536"}], ids=["", "dask"])
def test_freed_memory_is_retained_only_within_the_context(variables):
    command = [sys.executable, "-c", ALLOCATIONS]
    output = subprocess.check_output(command, cwd=ROOT, env={**os.environ, **variables})
    assert json.loads(output) == [False, True, False, False]


def test_the_thread_count_is_set_only_within_the_context(monkeypatch):
    initial_count = torch.get_num_threads()
    monkeypatch.setenv("REELQA_THREADS", str(initial_count + 2))
    monkeypatch.setenv("OMP_NUM_THREADS", str(initial_count + 1))
    with accel.tuned_process():
        assert torch.get_num_threads() == initial_count + 1
    assert torch.get_num_threads() == initial_count


def test_the_thread_count_is_unchanged_without_reelqa_threads(monkeypatch):
    monkeypatch.delenv("REELQA_THREADS", raising=False)
    monkeypatch.setattr(torch, "set_num_threads", pytest.fail)
    with accel.tuned_process():
        pass


def test_cudnn_attention_is_disabled_only_within_the_context():
    with accel.tuned_process():
        assert not torch.backends.cuda.cudnn_sdp_enabled()
    assert torch.backends.cuda.cudnn_sdp_enabled()
