"""Time contenders in turn, so that drift in the machine's speed touches all alike."""

import statistics
import time
from collections.abc import Callable, Mapping

MIN_SECONDS = 1.0
"""A GPU's steps take milliseconds, and a few of them would give a noisy median."""


def time_side_by_side(
    title: str,
    unit: str,
    amount: float,
    contenders: Mapping[str, Callable[[], object]],
    repeats: int = 5,
    warm_up: bool = True,
) -> dict[str, float]:
    """Print and return each contender's median rate. The first one is reelqa."""
    seconds: dict[str, list[float]] = {name: [] for name in contenders}
    if warm_up:
        for run in contenders.values():
            run()
    round_count = 0
    while round_count < repeats or sum(map(sum, seconds.values())) < MIN_SECONDS:
        for name, run in contenders.items():
            start_time = time.perf_counter()
            run()
            seconds[name].append(time.perf_counter() - start_time)
        round_count += 1
    rates = {name: amount / statistics.median(times) for name, times in seconds.items()}
    reference_rate = next(iter(rates.values()))
    print(f"\n{title}")
    for position, (name, rate) in enumerate(rates.items()):
        ratio = f"   reelqa is {reference_rate / rate:.2f}x" if position else ""
        print(f"  {name:<34}{rate:>12,.{0 if rate > 999 else 2}f} {unit}{ratio}", flush=True)
    return rates
