"""Training and evaluation steps, against the same models with the fast paths off."""

import numpy as np
import torch

from benchmarks.timing import time_side_by_side
from reelqa import accel, fusion
from reelqa.inference.trained.distributed import DistributedContext
from reelqa.models import ModelConfig, build
from reelqa.streams.batch import Batch, Sequences
from reelqa.streams.kinds import Stream
from reelqa.util.process_resources import disable_gc

VOCABULARY_SIZE = 20_000
DEVICE = accel.default_device()


def _make_tokens(lengths):
    return Sequences(torch.randint(3, VOCABULARY_SIZE, (int(lengths.sum()),)), lengths)


def _make_rows(lengths, width):
    return Sequences(torch.nn.functional.normalize(torch.rand(int(lengths.sum()), width)), lengths)


def create_tvqa_workload(name="concat", batch_size=32, model="tvqa", seed=0):
    """Log-normal lengths (sigma 0.5) with TVQA's means, in random order and not bucketed."""
    rng = np.random.default_rng(seed)

    def draw_lengths(mean, count=batch_size):
        return rng.lognormal(np.log(mean) - 0.125, 0.5, count).round().clip(1, 300).astype(int)

    contexts = {
        "subtitles": _make_tokens(draw_lengths(70)),
        "concepts": _make_tokens(draw_lengths(110)),
    }
    contexts["frames"] = _make_rows(draw_lengths(33), 2048)
    streams = {
        "subtitles": Stream("cues"),
        "concepts": Stream("labels"),
        "frames": Stream("rows", 2048),
    }
    if model == "dual-stream":
        del contexts["concepts"]
    answers = torch.randint(5, (batch_size,))
    batch = Batch(
        _make_tokens(draw_lengths(15)),
        _make_tokens(draw_lengths(7, 5 * batch_size)),
        contexts,
        answers,
    )
    config = ModelConfig(
        model=model,
        fusion=name,
        fusion_options=get_operator_options(name),
        streams={stream: streams[stream] for stream in contexts},
        vocabulary_size=VOCABULARY_SIZE,
    )
    return config, batch


def create_hme_workload(name="concat", batch_size=32):
    """Five candidates of 13 tokens (10 of them the question's), 35 frames, H = 512."""
    widths = {"frames": 2048, "motion": 4096}
    contexts = {
        stream: _make_rows(np.full(batch_size, 35), width) for stream, width in widths.items()
    }
    texts = _make_tokens(np.full(batch_size, 10)), _make_tokens(np.full(5 * batch_size, 3))
    config = ModelConfig(
        model="hme",
        fusion=name,
        fusion_options=get_operator_options(name),
        streams={stream: Stream("rows", width) for stream, width in widths.items()},
        vocabulary_size=VOCABULARY_SIZE,
        options={"width": 512, "slots": 35},
    )
    return config, Batch(*texts, contexts, torch.randint(5, (batch_size,)))


def create_image_workload(batch_size=32):
    """MCB at 16,000 dimensions, with two glimpses over a grid of 14 by 14."""
    config = ModelConfig(
        model="image-qa",
        options={"width": 1024, "glimpses": 2},
        fusion="mcb",
        fusion_options={"hidden_dim": 16_000},
        streams={"grid": Stream("grid", 2048, cells=196)},
        task="word",
        classes=3000,
        vocabulary_size=VOCABULARY_SIZE,
    )
    questions = _make_tokens(np.random.default_rng(0).integers(4, 11, batch_size))
    grid = {"grid": _make_rows(np.full(batch_size, 196), 2048)}
    return config, Batch(questions, None, grid, torch.randint(3000, (batch_size,)))


def get_operator_options(name):
    return fusion.paper_options(name) if name in fusion.OPERATORS else {}


def create_steps(config, batch):
    """Return one training step, with Adam's update, and one evaluation step."""
    model = build(config).to(DEVICE)
    batch = batch.to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 3e-4, fused=True)
    devices = DistributedContext("auto")
    scaler = devices.create_loss_scaler()

    @disable_gc()
    def train():
        optimizer.zero_grad()
        with devices.autocast():
            loss = model.train().losses(model(batch), batch).mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item()

    def evaluate():
        with torch.inference_mode():
            return model.eval()(batch).scores.cpu()

    return train, evaluate


@accel.tuned_process()
def run(video, scratch):
    workloads = {
        "TVQA": create_tvqa_workload(),
        "TVQA with MLB": create_tvqa_workload("mlb"),
        "HME": create_hme_workload(),
    }
    for title, (config, batch) in workloads.items():
        for kind, step in zip(("training", "evaluation"), create_steps(config, batch), strict=True):
            contenders = {"reelqa": step, "without the fast paths": accel.no_fast_paths()(step)}
            time_side_by_side(f"{title}, {kind}", "questions/s", len(batch), contenders, repeats=2)
