"""Each fusion operator at the paper's sizes: one context of 1,024 rows against 6 queries."""

import torch

from benchmarks.models import DEVICE, get_operator_options
from benchmarks.timing import time_side_by_side
from reelqa import accel, fusion

ROW_COUNT, QUERY_COUNT = 1024, 6


def create_inputs():
    shapes = (ROW_COUNT, QUERY_COUNT, 300), (ROW_COUNT, 1, 300)
    return [torch.randn(shape, device=DEVICE, requires_grad=True) for shape in shapes]


def create_step(name, one_query_at_a_time=False):
    operator = fusion.create(name, 300, 300, 750, **get_operator_options(name)).to(DEVICE)
    queries, context = create_inputs()

    def forward_and_backward():
        operator.zero_grad()
        chunks = queries.split(1, 1) if one_query_at_a_time else [queries]
        total = sum(operator(chunk, context).sum() for chunk in chunks)
        total.backward()
        return total.item()

    return forward_and_backward


@accel.tuned_process()
def run(video, scratch):
    for name in fusion.OPERATORS:
        plain = accel.no_fast_paths()(create_step(name, one_query_at_a_time=True))
        contenders = {"reelqa": create_step(name), "six calls, no fast paths": plain}
        time_side_by_side(f"{name}, forward and backward", "steps/s", 1, contenders, repeats=3)
