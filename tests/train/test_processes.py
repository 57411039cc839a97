import shutil
import socket
import sys
from contextlib import closing
from dataclasses import replace
from itertools import chain
from multiprocessing import active_children
from types import SimpleNamespace

import pytest
import torch

from reelqa import ReelqaError
from reelqa.inference.trained.loader import BatchLoader
from reelqa.runs.run import Run
from reelqa.train import train
from tests.support import assert_same_weights, build_arguments, create_resolved_inputs, start_python

LIST_THREADS_AT_EXIT = """
import atexit, pathlib, sys, reelqa.cli
tasks = pathlib.Path("/proc/self/task")
atexit.register(lambda: print("threads:", [name.read_text() for name in tasks.glob("*/comm")]))
sys.exit(reelqa.cli.main(sys.argv[1:]))
"""


def run_in_two_processes(arguments, *launch_flags):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["--multi_gpu", "--num_processes", 2, "--main_process_port", port, *launch_flags]
    command = ["--no_python", sys.executable, "-c", LIST_THREADS_AT_EXIT, *arguments]
    process = start_python("-m", "accelerate.commands.launch", *launch, *command)
    output = process.communicate()[0]
    assert process.returncode == 0, output
    assert output.count("threads:") == 2
    assert "gloo_runloop" not in output  # one that outlives Python aborts a run in fifty
    return output


@pytest.mark.slow
def test_two_processes_train_a_model_with_unused_weights_in_the_requested_precision(
    tiny, tmp_path, without_gpu
):
    options = replace(tiny, model="hme", precision="fp32")
    arguments = [*build_arguments(options, out := tmp_path / "run"), "--blind"]
    run_in_two_processes(arguments, "--mixed_precision", "bf16")
    assert Run.open(out).record.hardware["precision"] == "fp32"
    run_in_two_processes([*build_arguments(options, plain := tmp_path / "plain"), "--blind"])
    assert_same_weights(Run.open(out).checkpoint, Run.open(plain).checkpoint, 1e-6)


@pytest.mark.slow
def test_accumulation_and_two_processes_take_the_same_steps(tiny, tmp_path, without_gpu):
    # No dropout on this stream, and a last batch of one question, which one process must sit out.
    options = replace(tiny, streams=("concepts",), batch_size=29, epochs=3)
    whole = train(options, tmp_path / "whole")
    assert_same_weights(
        whole.best_weights,
        train(replace(options, accumulate=3), tmp_path / "accumulated").best_weights,
        1e-6,
    )

    arguments = build_arguments(replace(options, streams=(), accumulate=2), two := tmp_path / "two")
    run_in_two_processes([*arguments, "--streams", "concepts"])
    assert Run.open(two).record.hardware["processes"] == 2
    assert_same_weights(whole.checkpoint, Run.open(two).checkpoint, 1e-6)
    assert Run.open(two).read_json("results-val") == whole.read_json("results-val")


KEYS = [([index], None) for index in range(30)]


@pytest.fixture
def started_loader(tiny):
    """A loader, its two running workers, and an unfinished pass that has yielded two batches."""
    inputs = create_resolved_inputs(tiny)
    loaded = inputs.load_split("train")
    examples = inputs.build_examples(loaded, inputs.build_lexicon(loaded.questions))
    unrelated = set(active_children())
    with closing(BatchLoader(examples, torch.device("cpu"), worker_count=2)) as loader:
        batches = loader.iter_batches(KEYS)
        first_batches = [next(batches), next(batches)]  # one from each worker
        workers = set(active_children()) - unrelated
        assert len(workers) == 2
        yield SimpleNamespace(
            loader=loader,
            workers=workers,
            batches=chain(first_batches, batches),
            answers=[question.answer for question in loaded.questions],
        )


def test_workers_survive_sigterm(started_loader):
    for worker in started_loader.workers:
        worker.terminate()
    assert [batch.target.item() for batch in started_loader.batches] == started_loader.answers


def test_workers_persist_across_passes(started_loader):
    list(started_loader.batches)
    children = set(active_children())
    batches = started_loader.loader.iter_batches(KEYS[::-1])
    assert [batch.target.item() for batch in batches] == started_loader.answers[::-1]
    assert set(active_children()) == children >= started_loader.workers


def test_close_stops_the_workers_after_their_error(started_loader, tiny):
    list(started_loader.batches)
    shutil.rmtree(next(tiny.store.glob("frames/part-*")))
    with pytest.raises(ReelqaError, match=r"^\S+ is missing.*'train0'") as raised:
        list(started_loader.loader.iter_batches(KEYS))
    started_loader.loader.close()
    assert raised.tb  # the traceback must not keep the workers alive
    assert not any(worker.is_alive() for worker in started_loader.workers)


def test_sigterm_stops_leaked_workers_after_close(started_loader):
    leaked_iterator = started_loader.loader._worker_results
    started_loader.loader.close()
    for worker in started_loader.workers:
        worker.terminate()
        worker.join(30)
        assert worker.exitcode == 0
    del leaked_iterator
