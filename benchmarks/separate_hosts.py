"""Extract clips from a bucket to a store in it, on simulated machines that share no disk.

    python -m benchmarks.separate_hosts --clips VIDEOS --annotations QUESTIONS

It needs root, iproute2, util-linux and SeaweedFS, and the weights in the Hugging Face cache. The
client, the S3 server and a bridge run in a new network namespace, which has no route out. The
scheduler and each worker have network and mount namespaces of their own, in which the client's
files are hidden. Every namespace ends with its processes.
"""

import csv
import os
import shlex
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import tyro
from distributed import Client
from huggingface_hub.constants import HF_HUB_CACHE

from benchmarks import s3_server
from reelqa import open_store
from reelqa.util.object_storage import map_concurrently

ISOLATED_VARIABLE = "REELQA_BENCHMARK_ISOLATED"
SUBNET = "10.77.0"
SCHEDULER = f"tcp://{SUBNET}.2:8786"
WEIGHTS = "timm/resnet18.a1_in1k"
SPLIT_SHARES = {"train": 0.7, "val": 0.1, "test": 0.2}
DASK = [sys.executable, "-m", "dask"]
NO_DASHBOARD = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]


def run_ip(arguments: str) -> None:
    subprocess.run(["ip", *arguments.split()], check=True)


@contextmanager
def start_host(
    number: int, command: Sequence[str], home: Path, hidden: Sequence[Path], has_weights: bool
) -> Iterator[Path]:
    """Run `command` at SUBNET.`number`, and yield that host's `home` as this process sees it."""
    cached_weights = Path(HF_HUB_CACHE, f"models--{WEIGHTS.replace('/', '--')}")
    steps = [
        "echo ready",
        "read -r _",  # until the interface exists
        "ip link set lo up",
        f"ip address add {SUBNET}.{number}/24 dev eth0",
        "ip link set eth0 up",
        shlex.join(["mount", "-t", "tmpfs", "tmpfs", str(home)]),
        shlex.join(["mkdir", f"{home}/hub"]),
        shlex.join(["cp", "-aL", str(cached_weights), f"{home}/hub"]) if has_weights else "true",
        *(shlex.join(["mount", "-t", "tmpfs", "tmpfs", str(path)]) for path in hidden),
        shlex.join(["cd", str(home)]),
        shlex.join(["exec", *command]),
    ]
    variables = dict.fromkeys(("HOME", "TMPDIR", "XDG_CACHE_HOME"), str(home))
    variables |= {"HF_HUB_CACHE": f"{home}/hub", "PYTHONPATH": str(Path(__file__).parents[1])}
    with (home / f"host{number}.log").open("w") as log:
        process = subprocess.Popen(
            ["unshare", "--net", "--mount", "sh", "-c", " && ".join(steps)],
            env=os.environ | variables,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        )
    try:
        process.stdout.readline()
        run_ip(f"link add host{number} type veth peer name eth0 netns {process.pid}")
        run_ip(f"link set host{number} master bridge0 up")
        process.stdin.write(b"\n")
        process.stdin.flush()
        yield Path(f"/proc/{process.pid}/root{home}")
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def select_questions(annotations: Path, clip_count: int, output_directory: Path) -> list[str]:
    """Write each split's questions about its share of `clip_count` clips, and return the clips."""
    output_directory.mkdir()
    selected = []
    for split, share in SPLIT_SHARES.items():
        with (annotations / f"{split}.csv").open(newline="") as file:
            rows = list(csv.DictReader(file))
        clips = sorted({row["clip"] for row in rows})[: round(share * clip_count)]
        with (output_directory / f"{split}.csv").open("w", newline="") as file:
            writer = csv.DictWriter(file, rows[0])
            writer.writeheader()
            writer.writerows(row for row in rows if row["clip"] in clips)
        selected += clips
    return selected


def run_reelqa(*arguments: object) -> None:
    words = list(map(str, arguments))
    print(f"$ reelqa {shlex.join(words)}", flush=True)
    start_time = time.monotonic()
    subprocess.run([sys.executable, "-m", "reelqa", *words], check=True)
    print(f"({time.monotonic() - start_time:.0f} s)", flush=True)


def compare_stores(actual_location: str, expected_location: Path) -> None:
    actual = open_store(actual_location)["frames"]
    expected = open_store(expected_location)["frames"]
    clips = sorted(expected.clips())
    assert sorted(actual.clips()) == clips
    for clip in clips:
        assert actual.entry(clip).content == expected.entry(clip).content, clip
        assert np.array_equal(actual.times(clip), expected.times(clip)), clip
    actual_rows = np.concatenate([actual.values(clip) for clip in clips])
    expected_rows = np.concatenate([expected.values(clip) for clip in clips])
    print(
        f"{len(clips)} clips; {(actual_rows == expected_rows).all(axis=1).sum()} of "
        f"{len(expected_rows)} rows are bit-identical to the local run's; "
        f"{(actual_rows != expected_rows).sum()} of {expected_rows.size:,} values differ, by at "
        f"most {np.abs(actual_rows - expected_rows).max():.2g}",
        flush=True,
    )
    # A row depends on its batch by rounding, which can flip the last bit of a float16.
    np.testing.assert_allclose(actual_rows, expected_rows, rtol=2**-10, atol=1e-5)


def main(clips: Path, annotations: Path, clip_count: int = 200, frame_count: int = 2) -> None:
    """Compare the store with a local run's, and train a model from it.

    Args:
        clips: A directory of CLIP.mp4 files.
        annotations: A directory with train.csv, val.csv and test.csv, which have a `clip` column.
    """
    run_ip("link set lo up")
    run_ip("link add bridge0 type bridge")
    run_ip(f"address add {SUBNET}.1/24 dev bridge0")
    run_ip("link set bridge0 up")
    s3_server.HOST = f"{SUBNET}.1"
    os.environ.update(HF_HUB_OFFLINE="1", REELQA_THREADS="1", OMP_NUM_THREADS="1")
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ["TMPDIR"] = str(home)
        names = select_questions(annotations, clip_count, home / "questions")
        files = [clips.absolute() / f"{name}.mp4" for name in names]
        (home / "clips.txt").write_text("\n".join(map(str, files)))
        stack.enter_context(s3_server.SeaweedServer(home / "s3"))
        prefix = s3_server.BUCKET / "clips"
        store = str(s3_server.BUCKET / "features.zarr")
        map_concurrently(lambda file: (prefix / file.name).upload_file(file), files)

        hidden = [clips.absolute(), Path(HF_HUB_CACHE)]
        scheduler = [*DASK, "scheduler", "--host", SCHEDULER, *NO_DASHBOARD]
        worker = [*DASK, "worker", SCHEDULER, "--nthreads=1", "--memory-limit=0", *NO_DASHBOARD]
        stack.enter_context(start_host(2, scheduler, home, hidden, has_weights=False))
        worker_homes = [
            stack.enter_context(start_host(number, worker, home, hidden, has_weights=number == 3))
            for number in (3, 4)
        ]
        with Client(SCHEDULER, timeout=120) as client:
            client.wait_for_workers(len(worker_homes), timeout=120)
            flags = ["--recipe=light", "--features=frames", f"--frames-weights={WEIGHTS}"]
            flags.append(f"--frame-count={frame_count}")
            for _ in ("first run", "rerun"):
                run_reelqa("extract", prefix, "--store", store, *flags, "--scheduler", SCHEDULER)
            task_counts = client.run(lambda dask_worker: dask_worker.state.executed_count)
        for worker_home, address in zip(worker_homes, sorted(task_counts), strict=True):
            source = "the client" if any(worker_home.glob("reelqa/client-files")) else "its cache"
            print(f"{address} ran {task_counts[address]} tasks, with weights from {source}")

        run_reelqa(
            "extract", f"@{home}/clips.txt", "--store", home / "local", *flags, "--workers=0"
        )
        compare_stores(store, home / "local")
        data = ["--dataset=custom", "--annotations", home / "questions", "--store", store]
        run_reelqa("train", *data, "--epochs=2", "--width=64", "--out", home / "run")


if __name__ == "__main__":
    if ISOLATED_VARIABLE not in os.environ:
        os.environ[ISOLATED_VARIABLE] = "1"
        os.execvp("unshare", ["unshare", "--net", *sys.orig_argv])
    tyro.cli(main)
