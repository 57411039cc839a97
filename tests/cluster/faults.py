"""Inject faults into extractions at seeded random times, and check that a rerun recovers.

    python -m tests.cluster.faults --faults 100 --folder DIR

On a file system under 256 MB, such as a small tmpfs, the disk is really filled. Elsewhere a limit
on file size simulates that.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

from reelqa import ReelqaError, open_store
from reelqa.store.verify import verify_store
from tests.cluster.fault_client import run_client
from tests.extract.mark_reader import CRASH, HANG
from tests.support import read_store_contents, start_python, wait_until, write_clip

FAULTS = (
    "kill worker",
    "kill client",
    "full disk",
    "hang",
    "crash",
    "two runs",
    "terminate",
    "kill scheduler",  # last, so that one round of faults needs one cluster
)
CLIPS = {f"clip{n}": [(7 * n + row) % 1000 for row in range(1 + n % 9)] for n in range(40)}
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


class Cluster:
    """A real `dask scheduler` and `dask worker` processes, on loopback."""

    def __init__(self, directory, workers=2):
        self.file = directory / f"scheduler-{time.monotonic_ns()}.json"
        loopback_flags = [
            "--host",
            "127.0.0.1",
            "--dashboard-address",
            "127.0.0.1:0",
            "--no-dashboard",
        ]
        self.scheduler = start_python(
            "-m",
            "dask",
            "scheduler",
            "--port",
            0,
            "--scheduler-file",
            self.file,
            *loopback_flags,
            **QUIET,
        )
        wait_until(lambda: self.file.exists() and self.file.read_text().endswith("}"))
        self.address = json.loads(self.file.read_text())["address"]
        self.flags = [self.address, "--nthreads", 1, "--memory-limit", 0, *loopback_flags]
        self.nannies = []
        for _ in range(workers):
            self.add_worker()

    def add_worker(self, **options):
        environment = {
            **os.environ,
            "REELQA_THREADS": "1",
            "PYTHONPATH": str(Path(__file__).parents[2]),
        }
        self.nannies.append(
            start_python("-m", "dask", "worker", *self.flags, env=environment, **QUIET | options)
        )

    def list_workers(self):
        children = [
            child for nanny in self.nannies for child in psutil.Process(nanny.pid).children()
        ]
        workers = []
        for child in children:
            with suppress(psutil.Error):
                workers += [child] if "spawn_main" in " ".join(child.cmdline()) else []
        return workers

    def close(self):
        for process in (self.scheduler, *self.nannies):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


def start_client(clips, store, cluster=None, *flags):
    cluster_arguments = ["--scheduler", cluster.address] if cluster else []
    paths = ["--clips", clips, "--store", store]
    return start_python("-m", "tests.cluster.fault_client", *paths, *cluster_arguments, *flags)


class Reader(threading.Thread):
    """Reads the store repeatedly. Every visible clip must be complete."""

    def __init__(self, store):
        super().__init__()
        self.store, self.done, self.problems, self.clips_read = store, threading.Event(), [], 0

    def run(self):
        while not self.done.wait(0.2):
            if (self.store / "frames/zarr.json").exists():
                try:
                    stored_clips = read_store_contents(self.store)
                    self.clips_read += len(stored_clips)
                    self.problems += [
                        clip for clip, rows in stored_clips.items() if rows != CLIPS[clip]
                    ]
                except (ReelqaError, OSError) as error:
                    self.problems.append(error)


def fill_disk(directory, processes):
    if shutil.disk_usage(directory).total < 2**28:
        with suppress(OSError), (directory / "ballast").open("wb", buffering=0) as file:
            while True:
                file.write(bytes(2**16))
        return (directory / "ballast").unlink

    def set_file_size_limit(size):
        for process in processes:
            with suppress(psutil.Error):
                process.rlimit(psutil.RLIMIT_FSIZE, (size, psutil.RLIM_INFINITY))

    set_file_size_limit(200)
    return lambda: set_file_size_limit(psutil.RLIM_INFINITY)


def run_with_fault(fault, rng, directory, cluster):
    """Run once with the fault. Return the exit status."""
    clips, store, victim = directory / "clips", directory / "store", rng.choice(list(CLIPS))
    if fault in ("hang", "crash"):
        write_clip(clips / victim, [*CLIPS[victim][:-1], HANG if fault == "hang" else CRASH])
    process, undo = start_client(clips, store, cluster), None
    concurrent_clients = [start_client(clips, store, cluster)] if fault == "two runs" else []
    wait_until(lambda: (store / "_work").exists() or process.poll() is not None)
    if fault not in ("hang", "crash", "two runs"):
        time.sleep(rng.uniform(0, 1.8))
    if fault == "kill worker":
        for worker in rng.sample(
            workers := cluster.list_workers(), min(len(workers), rng.randint(1, 2))
        ):
            worker.kill()
    elif fault == "kill scheduler":
        cluster.scheduler.kill()
    elif fault in ("kill client", "terminate"):
        process.send_signal(signal.SIGKILL if fault == "kill client" else signal.SIGTERM)
    elif fault == "full disk":
        undo = fill_disk(directory, [psutil.Process(process.pid), *cluster.list_workers()])
    for started in (process, *concurrent_clients):
        output = started.communicate(timeout=120)[0]
        assert "Traceback" not in output, output
    if fault in ("hang", "crash"):
        assert f"{victim}: it{' hung' if fault == 'hang' else 's worker died'}" in output, output
        assert read_store_contents(store).keys() == CLIPS.keys() - {victim}
        write_clip(clips / victim, CLIPS[victim])
    assert fault != "kill worker" or process.returncode == 0, output
    if undo:
        undo()
    return process.returncode


def run_faults(count, directory, seed=0):
    for name, indices in CLIPS.items():
        write_clip(directory / "clips" / name, indices)
    cluster, counts, store = None, Counter(), directory / "store"
    try:
        for number in range(count):
            fault, rng = FAULTS[number % len(FAULTS)], random.Random(f"{seed} {number}")
            cluster = cluster or Cluster(directory)
            shutil.rmtree(store, ignore_errors=True)
            (reader := Reader(store)).start()
            try:
                status = run_with_fault(fault, rng, directory, cluster)
                if fault == "kill scheduler":
                    cluster.close()
                    cluster = None
                scheduler = cluster and cluster.address
                has_failures = run_client(directory / "clips", store, scheduler, workers=0)
            finally:
                reader.done.set()
                reader.join()
            assert not has_failures, (number, fault)
            assert not reader.problems, (number, fault, reader.problems)
            assert read_store_contents(store) == read_store_contents(store, "copy") == CLIPS, (
                number,
                fault,
            )
            assert not any(
                findings.corrupt_clips for findings in verify_store(open_store(store))
            ), (
                number,
                fault,
            )
            counts[f"{fault}, exit status {status}"] += 1
            counts["clips read during the runs"] += reader.clips_read
    finally:
        if cluster:
            cluster.close()
    return counts


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=100)
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    counts = run_faults(arguments.faults, arguments.folder.absolute(), arguments.seed)
    print(*(f"{count:>7,}  {label}" for label, count in sorted(counts.items())), sep="\n")
