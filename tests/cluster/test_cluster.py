import os
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import replace
from unittest.mock import patch

import psutil
import pytest

from reelqa import ReelqaError
from reelqa.cli import run
from reelqa.cluster import ClusterOptions, open_pool
from reelqa.cluster.journal import CrashReport, collect_crash_report, open_journal
from reelqa.cluster.work_queue import WorkQueue
from reelqa.util.signals import defer_signals
from tests.cluster import faults
from tests.extract.mark_reader import extract_marks, mark_stage
from tests.support import ROOT, read_store_contents, wait_until, write_clip

FIRST_ITEM_CRASH = CrashReport(frozenset({0}))


@pytest.fixture
def clips(tmp_path):
    for name, indices in faults.CLIPS.items():
        write_clip(tmp_path / "clips" / name, indices)
    return tmp_path / "clips"


@pytest.mark.slow
def test_each_kind_of_fault_is_recovered_by_a_rerun(tmp_path):
    counts = faults.run_faults(len(faults.FAULTS), tmp_path)
    assert counts["hang, exit status 1"] == counts["crash, exit status 1"] == 1
    assert counts["clips read during the runs"] > 0


@pytest.mark.slow
def test_workers_may_join_late_and_are_checked(clips, tmp_path):
    with closing(faults.Cluster(tmp_path, workers=0)) as cluster, ThreadPoolExecutor() as threads:
        waiting = threads.submit(
            extract_marks, clips, tmp_path / "store", scheduler=cluster.address
        )
        cluster.add_worker()
        assert waiting.result().stored == 40

        stage = mark_stage()
        stage = replace(
            stage, weights=replace(stage.weights, path="/only/on/the/client", sha256="1")
        )
        with pytest.raises(ReelqaError, match=r"worker on .* cannot see /only/on/the/client"):
            extract_marks(clips, tmp_path / "other", [stage], scheduler=cluster.address)


def count_finished_if_some_are_unpublished(store, temporary_directory):
    """Only a task with an active clip is certain not to have published its finished ones."""
    published, unpublished = (
        len(read_store_contents(store)),
        0,
    )  # read first, so that none is counted twice
    with suppress(FileNotFoundError):  # tasks come and go
        for journal in temporary_directory.glob("reelqa-task-*/journal"):
            entries = journal.read_text()
            unpublished += entries.count("-") if entries.count("+") > entries.count("-") else 0
    return unpublished and published + unpublished


@pytest.mark.parametrize("how", ["Ctrl-C", "SIGTERM", "SIGKILL"])
@pytest.mark.slow
def test_a_stopped_local_run_keeps_its_work_and_leaves_no_process(
    how, clips, tmp_path, monkeypatch
):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    process = faults.start_client(clips, store := tmp_path / "store", None, "--seconds", 0.4)

    wait_until(lambda: any(store.glob("frames/part-*")))
    descendants = psutil.Process(process.pid).children(recursive=True)
    listening = [
        c
        for p in (psutil.Process(process.pid), *descendants)
        for c in p.net_connections()
        if c.status == "LISTEN"
    ]
    assert {connection.laddr.ip for connection in listening} == {"127.0.0.1"}

    finished = wait_until(lambda: count_finished_if_some_are_unpublished(store, tmp_path))
    if how == "Ctrl-C":
        os.killpg(process.pid, signal.SIGINT)
    else:
        process.send_signal(getattr(signal, how))
    output = process.communicate(timeout=30)[0]
    wait_until(lambda: not any(p.is_running() and p.status() != "zombie" for p in descendants), 15)
    if how != "SIGKILL":
        assert (process.returncode, "Traceback" in output) == (130, False), output
        assert finished <= len(read_store_contents(store)) < len(faults.CLIPS)
    assert all(rows == faults.CLIPS[clip] for clip, rows in read_store_contents(store).items())


def test_a_signal_that_in_process_work_handles_stops_the_pool(tmp_path):
    """Training installs a signal handler, which hides the signal from the pool's."""
    started = []

    def run_work(items, monitor):
        started.extend(items)
        if len(started) > 1:
            return items
        with defer_signals():
            signal.raise_signal(signal.SIGINT)
        return []

    with (
        open_pool(ClusterOptions(workers=0), 1) as pool,
        pytest.raises(KeyboardInterrupt),
    ):
        list(pool.map(run_work, ["first", "second"]))
    assert started == ["first"]


def test_a_local_cluster_admits_only_its_own_client(tmp_path):
    from distributed import Client

    with open_pool(ClusterOptions(workers=1), 1) as pool:
        address = pool._client.scheduler.address
        assert address.startswith("tls://127.0.0.1:")
        with pytest.raises(OSError, match=r"Timed out|closed"):
            Client(address.replace("tls", "tcp"), timeout=1)


def test_an_unreachable_scheduler_is_named(clips, tmp_path, monkeypatch):
    monkeypatch.setattr("reelqa.cluster.launch._CONNECT_TIMEOUT_SECONDS", 1)
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(ReelqaError, match=f"cannot reach a Dask scheduler at {address}"):
            extract_marks(clips, tmp_path / "store", scheduler=address)


def test_a_journal_reports_the_items_that_had_not_ended():
    with open_journal() as journal:
        for position in (0, 1, 12):
            journal.record_begin(position)
        journal.record_end(0)
        assert collect_crash_report(str(journal.directory)).active_positions == {1, 12}


def test_an_item_fails_only_after_crashing_workers_in_isolation():
    queue = WorkQueue(12, singly=False, timeout_seconds=5)
    queue.record_completion(queue.pop_task(1), 1, 0.1)
    assert queue.record_crash(task := queue.pop_task(1), CrashReport(frozenset({1, 2}))) == {}
    assert (task, len(queue)) == ([1, 2, 3, 4, 5, 6, 7, 8], 11)
    assert sorted([queue.pop_task(1), queue.pop_task(1)]) == [[2], [3]]
    assert queue.record_crash([3], FIRST_ITEM_CRASH) == {}
    assert list(queue.record_crash(queue.pop_task(1), FIRST_ITEM_CRASH)) == [3]


def test_every_item_is_isolated_if_the_journal_is_lost_with_its_host():
    queue = WorkQueue(7, singly=False, timeout_seconds=5)
    queue.record_completion(queue.pop_task(1), 1, 0.1)
    assert queue.record_crash(queue.pop_task(1), CrashReport()) == {}
    assert sorted(queue.pop_task(1) for _ in range(3)) == [[1], [2], [3]]


def test_an_item_that_saves_its_progress_may_outlast_any_number_of_workers():
    queue = WorkQueue(1, singly=True, timeout_seconds=None)

    def count_failures(has_checkpoint):
        return len(queue.record_crash(queue.pop_task(1), FIRST_ITEM_CRASH, has_checkpoint))

    assert not any(count_failures(has_checkpoint=True) for _ in range(10))
    assert [count_failures(has_checkpoint=False) for _ in range(3)] == [0, 0, 1]


@pytest.fixture
def on_slurm(clips, tmp_path, monkeypatch):
    """Extract through fake SLURM commands. A job is a process group listed in `jobs`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setattr("reelqa.cluster.slurm._POLL_SECONDS", 0)
    (tmp_path / "jobs").touch()

    def extract(sbatch):
        scancel = 'for job in $(cat jobs); do kill -KILL -- "-$job"; done'
        for name, script in {"sbatch": sbatch, "squeue": "cat jobs", "scancel": scancel}.items():
            (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
            (tmp_path / name).chmod(0o755)
        slurm = {"slurm_partition": "any", "slurm_interface": "lo", "slurm_cores": 1}
        return extract_marks(clips, "store", workers=1, **slurm)

    return extract


@pytest.mark.slow
def test_a_slurm_job_that_ends_before_it_connects_is_replaced(on_slurm, tmp_path):
    on_slurm(
        "cat >job.sh; if [ ! -e tried ]; then touch tried; exit; fi\n"
        "set -m; bash job.sh &>job.log </dev/null & echo $! >>jobs"
    )
    assert read_store_contents(tmp_path / "store") == faults.CLIPS


@pytest.mark.slow
def test_slurm_jobs_that_never_start_are_reported(on_slurm):
    with pytest.raises(ReelqaError, match="sbatch failed: invalid partition"):
        on_slurm("echo invalid partition >&2; exit 1")
    with pytest.raises(ReelqaError, match="jobs keep ending before their workers connect"):
        on_slurm("cat >/dev/null")


def test_sigterm_while_jobs_queue_cancels_them(on_slurm, tmp_path):
    def run_extraction() -> None:
        on_slurm("cat >/dev/null; set -m; sleep 600 &>/dev/null & echo $! >>jobs")

    def send_sigterm(message):
        signal.raise_signal(signal.SIGTERM)

    with patch("reelqa.cluster.pool.logger.info", send_sigterm):
        assert run(run_extraction, []) == 130
    job = int((tmp_path / "jobs").read_text())
    with suppress(psutil.NoSuchProcess):
        wait_until(lambda: psutil.Process(job).status() == "zombie")


def test_clip_names_never_become_paths(tmp_path):
    write_clip(tmp_path / "clips/a/b/zarr.json..", [1])
    extract_marks(tmp_path / "clips/a/b/../../a", store := tmp_path / "store", relative_names=True)
    assert read_store_contents(store) == {"b/zarr.json..": [1]}
    assert not list(store.rglob("b"))
