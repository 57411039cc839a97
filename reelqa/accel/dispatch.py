"""Dispatch between a fast path and its reference implementation, and compare their results."""

import importlib
from collections.abc import Callable, Sequence
from functools import wraps
from typing import ParamSpec, TypeVar

import torch
from torch import Tensor

from reelqa.accel.switch import PATHS, MismatchError, is_on

P = ParamSpec("P")
T = TypeVar("T")


def fast_path(path: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Decorate a reference implementation that the fast path named `path` can replace.

    The path's module defines `supports` and `run`, which take the reference's arguments.
    """
    module = importlib.import_module(f"reelqa.accel.{PATHS[path]}")

    def decorate(reference: Callable[P, T]) -> Callable[P, T]:
        @wraps(reference)
        def dispatch(*args: P.args, **kwargs: P.kwargs) -> T:
            if torch.compiler.is_compiling():  # the compiler optimises the reference better
                return reference(*args, **kwargs)
            if module.supports(*args, **kwargs) and is_on(path):
                return module.run(*args, **kwargs)
            return reference(*args, **kwargs)

        return dispatch

    return decorate


def make_check_tensor(*shape: int) -> Tensor:
    """Return seeded normal values, without advancing the global random state."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def require_close(actual: Tensor, expected: Tensor) -> None:
    if actual.shape != expected.shape or not (actual - expected).norm() <= 1e-3 * expected.norm():
        raise MismatchError("its result differs from that of plain torch")


def require_same_gradients(actual: Tensor, expected: Tensor, inputs: Sequence[Tensor]) -> None:
    """Compare two outputs, and their gradients with respect to `inputs`."""
    require_close(actual, expected)
    direction = make_check_tensor(*expected.shape)
    actual_gradients = torch.autograd.grad((actual * direction).sum(), inputs)
    expected_gradients = torch.autograd.grad((expected * direction).sum(), inputs)
    for pair in zip(actual_gradients, expected_gradients, strict=True):
        require_close(*pair)


def piece_size(x: Tensor, *, cached: int, otherwise: int) -> int:
    """Return the slice size for work on `x`: `cached` on a CPU, else `otherwise`.

    On a CPU, large intermediates are faster to compute in slices that fit the cache.
    """
    if x.is_cpu and not torch.compiler.is_compiling() and is_on("cache_pieces"):
        return cached
    return otherwise
