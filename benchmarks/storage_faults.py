"""Seeded faults in `reelqa extract` from a bucket to a store in it, on a scheduler and two workers.

    python -m benchmarks.storage_faults [--faults 50] [--seed 0]

Each fault strikes at a random request of the run. The same command is then run again, and the store
must equal a local run's, both in the bucket and downloaded. Every other round of faults strikes a
run that replaces an existing feature. It needs SeaweedFS, as `s3_server.py` describes.
"""

import argparse
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from collections import Counter
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from benchmarks.footage import write_synthetic_video
from benchmarks.s3_server import BUCKET, Proxy, SeaweedServer, set_endpoint
from reelqa import open_store
from reelqa.cli import main
from reelqa.store.verify import verify_store
from reelqa.util.object_storage import Location, ObjectPath
from tests.cluster.faults import Cluster
from tests.object_storage import download_directory, upload_directory
from tests.support import wait_until

FAULTS = (
    "killed worker",
    "killed client",
    "restarted server",
    "second writer",
    "stalled client",
    "stalled workers",
    "outage",
    "throttle",
    "drop",
    "lose-response",
)
CLIP_COUNT = 8
LEASE_SECONDS = 5
RETRY_SECONDS = 20
TIMEOUT_SECONDS = 400
EXTRACTOR = Path(__file__).parents[1] / "examples/colour_extractor.py:Colours"
FEATURE = "colours"

_CONTEXT = multiprocessing.get_context("forkserver")


def run_command(arguments: list[str], log: Path) -> None:
    with log.open("ab") as file:
        os.dup2(file.fileno(), sys.stdout.fileno())
        os.dup2(file.fileno(), sys.stderr.fileno())
    sys.exit(main(arguments))


def build_arguments(clips: Location, store: Location, *flags: str) -> list[str]:
    return ["extract", str(clips), "--store", str(store), "--features", str(EXTRACTOR), *flags]


def read_contents(store: Location) -> dict[str, list[bytes]]:
    feature = open_store(store)[FEATURE]
    return {
        clip: [array.tobytes() for array in feature.rows(clip).values()] for clip in feature.clips()
    }


def wait_for_exit(client: multiprocessing.Process) -> int:
    client.join(TIMEOUT_SECONDS)
    assert client.exitcode is not None, "the client hangs"
    return client.exitcode


@dataclass
class Trial:
    server: SeaweedServer
    proxy: Proxy
    cluster: Cluster
    store: ObjectPath
    is_replacement: bool
    log: Path

    def start_client(self) -> multiprocessing.Process:
        flags = ["--scheduler", self.cluster.address]
        flags += ["--replace-feature", FEATURE] if self.is_replacement else []
        arguments = build_arguments(BUCKET / "clips", self.store, *flags)
        client = _CONTEXT.Process(target=run_command, args=(arguments, self.log), daemon=True)
        client.start()
        return client

    def run_with_fault(self, fault: str, request_number: int, rng: random.Random) -> list[int]:
        """Return the exit status of each client."""
        proxy = self.proxy
        proxy.counts.clear()
        client = self.start_client()
        wait_until(
            lambda: proxy.counts.total() >= request_number or not client.is_alive(), TIMEOUT_SECONDS
        )
        assert client.is_alive(), f"the run ended before request {request_number}"
        clients = [client]
        if fault == "killed worker":
            rng.choice(self.cluster.list_workers()).kill()
        elif fault == "killed client":
            client.kill()
        elif fault == "restarted server":
            self.server.kill()
            self.server.start()
        elif fault == "second writer":
            clients.append(self.start_client())
        elif fault == "stalled client":
            os.kill(client.pid, signal.SIGSTOP)
            clients.append(self.start_client())
            wait_for_exit(clients[-1])
            os.kill(client.pid, signal.SIGCONT)
        elif fault == "stalled workers":  # they resume while a later run holds the lease
            workers = self.cluster.list_workers()
            for worker in workers:
                worker.suspend()
            client.kill()
            clients.append(self.start_client())
            time.sleep(LEASE_SECONDS + 3)
            for worker in workers:
                worker.resume()
        else:
            proxy.random = rng
            proxy.fault, proxy.fault_rate = ("drop", 1) if fault == "outage" else (fault, 0.15)
        statuses = [wait_for_exit(each) for each in clients]
        proxy.fault_rate = 0
        return statuses

    def require_contents(self, expected: dict[str, list[bytes]]) -> None:
        copy = download_directory(self.store, self.log.with_suffix(".zarr"))
        for store in (self.store, copy):
            assert read_contents(store) == expected, f"{store} differs"
            results = verify_store(store)
            assert [result.is_valid for result in results] == [True], results
        assert "Traceback" not in self.log.read_text()


def run_faults(numbers: range, seed: int, directory: Path) -> Counter[str]:
    clips = directory / "clips"
    clips.mkdir()
    for index in range(CLIP_COUNT):
        write_synthetic_video(clips / f"{index}.mp4", 2, size=(96, 64), fps=10, seed=index)
    assert not main(build_arguments(clips, directory / "expected", "--workers", "0"))
    assert not main(build_arguments(clips, directory / "old", "--workers", "0", "--fps", "1"))
    expected = read_contents(directory / "expected")
    outcomes = Counter[str]()
    with SeaweedServer(directory / "server") as server, Proxy(server.port, 0.005) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        set_endpoint(proxy.port)
        upload_directory(clips, BUCKET / "clips")
        with closing(Cluster(directory)) as cluster:

            def create_trial(name: str, is_replacement: bool) -> Trial:
                if is_replacement:
                    upload_directory(directory / "old", BUCKET / name)
                wait_until(lambda: len(cluster.list_workers()) == 2, TIMEOUT_SECONDS)
                log = directory / f"{name}.log"
                return Trial(server, proxy, cluster, BUCKET / name, is_replacement, log)

            request_counts = {}
            for is_replacement in (False, True):
                trial = create_trial(f"clean-{is_replacement}", is_replacement)
                proxy.counts.clear()
                assert wait_for_exit(trial.start_client()) == 0, trial.log.read_text()
                request_counts[is_replacement] = proxy.counts.total()

            for number in numbers:
                round_index, fault_index = divmod(number, len(FAULTS))
                fault = FAULTS[fault_index]
                rng = random.Random(f"{seed} {number}")
                trial = create_trial(f"store-{number}", is_replacement=round_index % 2 == 1)
                request_number = rng.randint(1, int(0.9 * request_counts[trial.is_replacement]))
                print(f"{number}: {fault} at request {request_number}", end=": ", flush=True)
                try:
                    statuses = trial.run_with_fault(fault, request_number, rng)
                    print(f"exit statuses {statuses}", flush=True)
                    if fault in ("killed worker", "throttle", "drop", "lose-response"):
                        assert statuses == [0], "the run did not survive"
                    assert fault != "outage" or statuses == [1]
                    assert wait_for_exit(trial.start_client()) == 0, "the second run failed"
                    trial.require_contents(expected)
                except AssertionError:
                    print(trial.log.read_text())
                    raise
                outcomes[f"{fault}, exit statuses {statuses}"] += 1
    return outcomes


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=50)
    parser.add_argument("--first", type=int, default=0, help="the number of the first fault")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    # Each client is forked from a server that has these modules, which saves seconds.
    modules = ["tests.cluster.faults", "reelqa.cli.extract", "reelqa.cluster.launch", "tyro"]
    _CONTEXT.set_forkserver_preload([*modules, "zarr", "obstore"])
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(
            REELQA_LEASE_SECONDS=str(LEASE_SECONDS),
            REELQA_RETRY_SECONDS=str(RETRY_SECONDS),
            REELQA_CACHE_DIR=f"{scratch}/cache",
            OMP_NUM_THREADS="1",
            # An idle Dask process would otherwise take a twentieth of a core.
            DASK_DISTRIBUTED__WORKER__PROFILE__ENABLED="False",
            DASK_DISTRIBUTED__ADMIN__TICK__INTERVAL="500ms",
            DASK_DISTRIBUTED__ADMIN__SYSTEM_MONITOR__INTERVAL="10s",
        )
        counts = run_faults(range(options.first, options.faults), options.seed, Path(scratch))
    print(*(f"{count:>4}  {label}" for label, count in sorted(counts.items())), sep="\n")
    print(f"All {counts.total()} faults ended in a store equal to the local one.")
