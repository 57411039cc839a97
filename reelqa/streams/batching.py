"""Group questions of similar length into batches."""

from collections.abc import Sequence

import numpy as np

_BATCHES_PER_POOL = 50  # lengths are sorted within a pool, so batches are uniform but still random


def create_shuffled_batches(lengths: np.ndarray, size: int, seed: Sequence[int]) -> list[list[int]]:
    """Partition the indices of `lengths` into batches, in an order that `seed` determines."""
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(lengths))
    pool_size = size * _BATCHES_PER_POOL
    batches = []
    for start in range(0, len(order), pool_size):
        indices = order[start : start + pool_size]
        batches += [
            indices[batch].tolist() for batch in create_sorted_batches(lengths[indices], size)
        ]
    return [batches[index] for index in rng.permutation(len(batches))]


def create_sorted_batches(lengths: np.ndarray, size: int) -> list[list[int]]:
    order = np.argsort(lengths, kind="stable").tolist()
    return [order[start : start + size] for start in range(0, len(order), size)]
