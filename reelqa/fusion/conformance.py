"""The contract between operators and models, as a check that users can run on an operator."""

import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from reelqa.fusion.registry import OPERATORS, Constructor, Widths, build_operator, describe_operator
from reelqa.util.errors import ReelqaError
from reelqa.util.registry import describe_failure

_UNEQUAL_WIDTHS = (120, 240, 360)  # divisible by most counts of heads or chunks
_EQUAL_WIDTHS = (120, 120, 360)
_ROW_COUNT = 5
_BATCH_SHAPES = [((4, 3), (4, 3)), ((4, 3), (4, 1)), ((4, 1), (4, 3)), ((1, 1), (1, 3))]
_TOLERANCE = 1e-2  # relative to the output's norm; a signed root amplifies rounding


class _ContractError(Exception):
    """Describes the observed behaviour that violates the contract."""


def check_operator(
    operator: str | Constructor, widths: Widths | None = None, /, **options: Any
) -> None:
    """Raise a `ReelqaError` that names the first requirement which `operator` violates.

    `operator` is a name or a class, and `widths` is (x_dim, y_dim, out_dim). The check runs a few
    rows on the CPU, and preserves the state of the random generators.
    """
    if isinstance(operator, str):
        label = describe_operator(operator)
        operator = OPERATORS[operator]
    else:
        label = describe_operator(getattr(operator, "__name__", repr(operator)))
    build = partial(build_operator, operator, label, options=options)
    with _restore_random_state_on_exit(), torch.inference_mode(False), torch.enable_grad():
        harness = _OperatorHarness(build, widths)
        for requirement, check in _CHECKS.items():
            try:
                check(harness)
            except Exception as error:  # the user's code can raise anything
                observed = error if isinstance(error, _ContractError) else describe_failure(error)
                raise ReelqaError(f"{label} must {requirement}, but {observed}") from error


@contextmanager
def _restore_random_state_on_exit() -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)  # torch.manual_seed would also seed the GPUs
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


class _OperatorHarness:
    """One operator under test."""

    def __init__(self, build: Callable[[Widths], nn.Module], widths: Widths | None) -> None:
        self.build_operator = build
        self.widths = widths or _UNEQUAL_WIDTHS
        try:
            self.operator = build(self.widths)
        except ReelqaError:
            if widths:
                raise
            self.widths = _EQUAL_WIDTHS  # the video models only use equal widths
            self.operator = build(self.widths)

    def make_inputs(
        self,
        x_batch_shape: tuple[int, ...] = (_ROW_COUNT,),
        y_batch_shape: tuple[int, ...] = (_ROW_COUNT,),
    ) -> tuple[Tensor, Tensor]:
        x_dim, y_dim, _ = self.widths
        return torch.randn(*x_batch_shape, x_dim), torch.randn(*y_batch_shape, y_dim)

    @torch.no_grad()
    def evaluate(self, x: Tensor, y: Tensor) -> Tensor:
        out = self.operator.eval()(x, y)
        if not isinstance(out, Tensor):
            raise _ContractError(f"it returned a {type(out).__name__}, not a tensor")
        expected = (*torch.broadcast_shapes(x.shape[:-1], y.shape[:-1]), self.widths[2])
        if out.shape != expected:
            raise _ContractError(
                f"inputs of {tuple(x.shape)} and {tuple(y.shape)} gave {tuple(out.shape)}, "
                f"not {expected}"
            )
        if not out.isfinite().all():
            raise _ContractError("it returned NaN or infinity")
        return out


def _is_different(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).norm() > _TOLERANCE * second.norm())


def _check_shapes(harness: _OperatorHarness) -> None:
    harness.evaluate(*harness.make_inputs())
    harness.evaluate(*harness.make_inputs((1,), (1,)))


def _check_inputs_unchanged(harness: _OperatorHarness) -> None:
    x, y = harness.make_inputs()
    input_x, input_y = x.clone(), y.clone()
    harness.evaluate(input_x, input_y)
    if not (torch.equal(input_x, x) and torch.equal(input_y, y)):
        raise _ContractError("it wrote to one in place")


def _check_determinism(harness: _OperatorHarness) -> None:
    x, y = harness.make_inputs()
    if _is_different(harness.evaluate(x, y), harness.evaluate(x, y)):
        raise _ContractError("two calls differed; does its dropout follow self.training?")


def _check_row_independence(harness: _OperatorHarness) -> None:
    x, y = harness.make_inputs()
    single_rows = [harness.evaluate(*row) for row in zip(x.split(1), y.split(1), strict=True)]
    if _is_different(harness.evaluate(x, y), torch.cat(single_rows)):
        raise _ContractError("a row gave another result alone than in a batch")


def _check_broadcasting(harness: _OperatorHarness) -> None:
    for x_batch_shape, y_batch_shape in _BATCH_SHAPES:
        x, y = harness.make_inputs(x_batch_shape, y_batch_shape)
        batch_shape = torch.broadcast_shapes(x_batch_shape, y_batch_shape)
        x_rows = x.expand(*batch_shape, -1).flatten(0, -2)
        y_rows = y.expand(*batch_shape, -1).flatten(0, -2)
        if _is_different(harness.evaluate(x, y).flatten(0, -2), harness.evaluate(x_rows, y_rows)):
            raise _ContractError(
                f"inputs of {tuple(x.shape)} and {tuple(y.shape)} gave another result than the "
                "same rows in a flat batch"
            )


def _check_state_dict(harness: _OperatorHarness) -> None:
    x, y = harness.make_inputs()
    reloaded = harness.build_operator(harness.widths).eval()
    reloaded.load_state_dict(harness.operator.state_dict())
    if _is_different(reloaded(x, y), harness.evaluate(x, y)):
        raise _ContractError(
            "a reloaded copy gave another result; keep layers in an nn.ModuleList, and fixed "
            "random tensors with register_buffer"
        )


def _check_gradients(harness: _OperatorHarness) -> None:
    x, y = harness.make_inputs()
    other_x, other_y = harness.make_inputs()
    baseline = harness.evaluate(x, y)
    affects_output = {
        "x": _is_different(harness.evaluate(other_x, y), baseline),
        "y": _is_different(harness.evaluate(x, other_y), baseline),
    }
    out = harness.operator.train()(x.requires_grad_(), y.requires_grad_())
    out.backward(torch.randn_like(out))
    for name, tensor in [("x", x), ("y", y), *harness.operator.named_parameters()]:
        if tensor.grad is None and affects_output.get(name):
            raise _ContractError(f"none reached {name}; is it detached?")
        if tensor.grad is not None and not tensor.grad.isfinite().all():
            raise _ContractError(f"that of {name} holds NaN or infinity")


_CHECKS: dict[str, Callable[[_OperatorHarness], None]] = {
    "map (..., x_dim) and (..., y_dim) to finite values of shape (..., out_dim)": _check_shapes,
    "leave its inputs unchanged": _check_inputs_unchanged,
    "give the same result each time in evaluation mode": _check_determinism,
    "keep rows independent of each other": _check_row_independence,
    "broadcast the leading axes of its inputs": _check_broadcasting,
    "keep all of its state in state_dict()": _check_state_dict,
    "give finite gradients": _check_gradients,
}
