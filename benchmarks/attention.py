"""A training step of the image attention model at 16,000 dimensions, against its formulas."""

import sys
import time

import numpy as np
import torch

from benchmarks import plain_image_models
from benchmarks.memory import measure
from benchmarks.models import DEVICE, create_image_workload
from reelqa import accel
from reelqa.models import build

BATCH = 32


@accel.tuned_process()
def time_step(plain: bool) -> None:
    config, batch = create_image_workload(BATCH)
    model = build(config).to(DEVICE)
    batch = batch.to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    seconds = []
    for _ in range(4):
        start_time = time.perf_counter()
        optimizer.zero_grad()
        scores = plain_image_models.score_answers(model, batch) if plain else model(batch).scores
        loss = torch.nn.functional.cross_entropy(scores, batch.target)
        loss.backward()
        optimizer.step()
        loss.item()
        seconds.append(time.perf_counter() - start_time)
    rate = BATCH / np.median(seconds[1:])
    print(f"  {'plain' if plain else 'reelqa':<8}{rate:>8.1f} questions/s", end="")


def run(video, scratch) -> None:
    print(f"\nThe attention model's training step at batch {BATCH}")
    for plain in (False, True):
        code = f"import benchmarks.attention as a; a.time_step({plain})"
        print(f"{measure([sys.executable, '-c', code])[1] / 1e9:>8.1f} GB", flush=True)
