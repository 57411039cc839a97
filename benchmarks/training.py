"""`reelqa train` against bare steps on the same batches; each operator's time and memory."""

import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.first_step import write_many_questions
from benchmarks.memory import measure
from benchmarks.models import DEVICE, create_steps, create_tvqa_workload
from reelqa import accel, fusion
from reelqa.inference.trained.distributed import DistributedContext
from reelqa.inference.trained.inputs import Inputs, Lexicon
from reelqa.inference.trained.weights import load_model
from reelqa.runs.run import Run
from reelqa.streams.batching import create_shuffled_batches
from reelqa.train.checkpoints import TrainingState
from reelqa.train.config import TrainingPlan


def time_command(directory: Path) -> None:
    write_many_questions(directory, clips=60, questions=420, rows=230, width=2048)
    flags = ["--annotations", directory, "--store", directory / "store", "--out", directory / "run"]
    command = [
        sys.executable,
        "-m",
        "reelqa",
        "train",
        "--dataset",
        "tvqa",
        "--epochs",
        "1",
        *flags,
    ]
    subprocess.run(command, check=True, capture_output=True)
    run = Run.open(directory / "run")
    inputs, devices = Inputs(run.options), DistributedContext("auto")
    examples = inputs.build_examples(
        inputs.load_split("train"), Lexicon(**run.read_json("lexicon"))
    )
    plan = create_shuffled_batches(examples.estimate_lengths(), run.options.batch_size, (0, 0))
    batches = [examples[indices, 0].to(DEVICE) for indices in plan]
    state = TrainingState(
        load_model(run).train(), TrainingPlan.from_options(run.options), devices, len(plan)
    )
    start_time = time.perf_counter()
    with accel.tuned_process():
        for batch in batches:
            with devices.autocast():
                loss = state.model.losses(state.model(batch), batch).mean()
            state.scaler.scale(loss).backward()
            state.update(measure_gradient=False)
    loss.item()
    step_rate, command_rate = (
        len(examples) / (time.perf_counter() - start_time),
        run.record.questions_per_second,
    )
    print(
        f"reelqa train: {command_rate:.1f} questions/s; "
        f"bare steps: {step_rate:.1f}; {command_rate / step_rate:.0%}"
    )


def time_operator(name: str) -> None:
    train, _ = create_steps(*create_tvqa_workload(name))
    train()
    start_time = time.perf_counter()
    train()
    on_gpu = (
        f", GPU {torch.cuda.max_memory_allocated() / 1e9:.1f} GB" if DEVICE.type == "cuda" else ""
    )
    print(
        f"  {name:<12}{32 / (time.perf_counter() - start_time):>8.1f} questions/s{on_gpu}", end=""
    )


def run(video: Path, scratch: Path) -> None:
    time_command(scratch / "training")
    print("The TVQA model's training step at batch 32")
    for name in ("concat", "dcca", *fusion.OPERATORS):
        code = f"import benchmarks.training as t; t.time_operator('{name}')"
        print(f"{measure([sys.executable, '-c', code])[1] / 1e9:>8.1f} GB", flush=True)
