"""The settings that a worker inherits from its client, and its handling of fake GPUs."""

import json
import os
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from reelqa import ReelqaError
from reelqa.accel.switch import get_disabled_paths, no_fast_paths
from reelqa.cluster import CancelledError, ClusterOptions, WorkerFailure, launch, open_pool
from reelqa.cluster.slurm import _build_directives
from reelqa.util.errors import AbortedError
from reelqa.util.process_resources import get_thread_count
from reelqa.util.registry import Registry
from tests.support import ROOT, start_python, wait_until

SCRIPT = """
import json, os
VARIABLES_AT_IMPORT = [os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS")]

def get_settings():
    import sys
    return sys.modules["__main__"].VARIABLES_AT_IMPORT, os.environ["REELQA_THREADS"]

if __name__ == "__main__":
    from reelqa.cluster import ClusterOptions, launch, open_pool
    launch.list_visible_gpus = lambda: ["4", "7"]
    launch._count_cores = lambda: 8
    before = dict(os.environ)
    with open_pool(ClusterOptions(), 2) as pool:
        print(json.dumps(sorted(pool.run_on_all_workers(get_settings))))
    changed = {name for name, _ in set(os.environ.items()) ^ set(before.items())}
    assert changed <= {"__DASK_PARENT_PID"}, changed  # Dask's own note to itself
"""
UNGUARDED_SCRIPT = """
from reelqa.cluster import ClusterOptions, open_pool
with open_pool(ClusterOptions(workers=1), 1):
    pass
"""


def test_a_worker_has_its_gpu_and_threads_before_the_users_script_is_imported(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    variables = {**os.environ, "OMP_NUM_THREADS": "3", "PYTHONPATH": str(ROOT)}
    process = start_python(tmp_path / "script.py", env=variables)
    output = process.communicate(timeout=120)[0]
    assert process.returncode == 0, output
    assert json.loads(output) == [[["4", "3"], "4"], [["7", "3"], "4"]]


def test_a_script_without_a_main_guard_gets_a_clear_error(tmp_path):
    (tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    process = start_python(tmp_path / "script.py", env={**os.environ, "PYTHONPATH": str(ROOT)})
    last_line = process.communicate(timeout=120)[0].splitlines()[-1]
    assert "ReelqaError: the workers could not start" in last_line
    assert '__name__ == "__main__"' in last_line


@pytest.mark.parametrize(
    ("share", "openmp", "expected"), [("8", "2", 2), ("2", "8", 2), ("8", "4,2", 4), ("8", "", 8)]
)
def test_omp_num_threads_caps_the_threads(share, openmp, expected, monkeypatch):
    monkeypatch.setenv("REELQA_THREADS", share)
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    assert get_thread_count() == expected


def test_a_joined_worker_imports_from_the_clients_current_files(joined, tmp_path, monkeypatch):
    def read_worker_state():
        return Registry("part", {})["my_parts:Part"].size, sorted(get_disabled_paths())

    monkeypatch.chdir(tmp_path)
    Path("my_parts.py").write_text("class Part: size = 1")
    with no_fast_paths("lstm"), open_pool(joined, 1) as pool:
        assert pool.run_on_all_workers(read_worker_state) == [(1, ["lstm"])]
    Path("my_parts.py").write_text("class Part: size = 200")
    with open_pool(joined, 1) as pool:
        assert pool.run_on_all_workers(read_worker_state) == [(200, [])]


def make_gpu_breaking_work():
    """Return work that breaks a fake GPU on item "bad", and reports if it was already broken.

    It is a closure so that it is pickled by value, and the worker need not import this file.
    """

    def fail():
        raise RuntimeError("CUDA error: device-side assert triggered")

    def run_work(items, monitor):
        was_broken = hasattr(sys.modules.get("torch"), "broken")
        if items == ["bad"]:
            stream = SimpleNamespace(query=fail)
            cuda = SimpleNamespace(is_initialized=lambda: True, current_stream=lambda: stream)
            sys.modules["torch"] = SimpleNamespace(cuda=cuda, broken=True)
        return [(was_broken, monitor.should_return)]

    return run_work


def test_a_sticky_cuda_error_restarts_the_worker(joined):
    with open_pool(joined, 1) as pool:
        results = dict(pool.map(make_gpu_breaking_work(), ["good", "bad", "good"], singly=True))
    assert results == {0: (False, False), 1: (False, True), 2: (False, False)}


def test_a_sticky_cuda_error_stops_work_in_this_process(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", sys.modules["torch"])
    with open_pool(ClusterOptions(workers=0), 1) as pool:
        results = pool.map(make_gpu_breaking_work(), ["bad", "good"], singly=True)
        assert next(results) == (0, (False, True))
        with pytest.raises(AbortedError, match="CUDA error"):
            next(results)
    monkeypatch.undo()


def test_a_hang_is_reported_with_its_stack(joined):
    def wait_past_timeout(items, monitor):
        import time

        monitor.begin_item(0)
        time.sleep(60)

    with open_pool(joined, 1) as pool:
        ((_, lost),) = pool.map(wait_past_timeout, ["clip"], timeout_seconds=0.1)
    assert isinstance(lost, WorkerFailure)
    assert "it hung" in lost.cause
    assert "in wait_past_timeout" in lost.traceback


def test_gpus_that_torch_cannot_use_are_refused(monkeypatch):
    import torch

    def raise_driver_error():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 11040).")

    monkeypatch.setattr(launch, "_GPU_DEVICES", [ROOT])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", raise_driver_error)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    with pytest.raises(ReelqaError, match=r"driver on your system is too old.*VISIBLE_DEVICES"):
        launch.get_default_worker_count()
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert launch.list_visible_gpus() == []


@pytest.mark.parametrize(
    ("directives", "expected"),
    [
        (["account=lab"], ["--account=lab", "--gres=gpu:1"]),
        (["gres=gpu:h100:1"], ["--gres=gpu:h100:1"]),
        (["--gres=tmp:9G,gpu:a40:1"], ["--gres=tmp:9G,gpu:a40:1"]),
        (["gpus-per-node=h100:1"], ["--gpus-per-node=h100:1"]),
        (["gres=tmp:9G"], ["--gres=tmp:9G,gpu:1"]),
        (["gres-flags=enforce-binding"], ["--gres-flags=enforce-binding", "--gres=gpu:1"]),
    ],
)
def test_the_users_gpu_directive_is_preserved(directives, expected):
    assert _build_directives(ClusterOptions(slurm_directives=tuple(directives))) == expected


def test_running_on_all_workers_continues_after_every_worker_has_died(joined, tmp_path):
    def kill_worker_once(marker):
        if not marker.exists():
            marker.touch()
            os._exit(1)
        return "loaded"

    with open_pool(joined, 1) as pool:
        assert pool.run_on_all_workers(partial(kill_worker_once, tmp_path / "died")) == ["loaded"]


def test_a_task_is_cancelled_when_its_client_disconnects(joined, tmp_path):
    def wait_for_cancellation(items, monitor):
        import time

        try:
            while True:
                monitor.send_heartbeat(1)
                time.sleep(0.05)
        except CancelledError:
            (tmp_path / "cancelled").touch()
        return []

    def disconnect(indices, units):
        if units:
            pool._client.close()

    with open_pool(joined, 1) as pool, pytest.raises(AbortedError):
        list(pool.map(wait_for_cancellation, ["clip"], progress=disconnect))
    assert wait_until((tmp_path / "cancelled").exists)
