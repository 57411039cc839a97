"""Checks of the extractor contract. An external extractor passes them before any work."""

import hashlib
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from reelqa.decode.sound import SAMPLE_RATE, Sound
from reelqa.extract.rows import compute_batch, slice_rows, to_rows
from reelqa.features import EXTRACTORS, Extractor, Window
from reelqa.features.extractor import SOURCES
from reelqa.store import Layout, Rows
from reelqa.store.store import FEATURE_NAME_PATTERN
from reelqa.util.errors import ClipError, ReelqaError
from reelqa.util.registry import describe_failure, to_short_name

_TOLERANCE = 0.02  # of a row's norm: half precision on a GPU, with another kernel for each batch
_FINGERPRINT_VALUE_COUNT = 64


def check_extractor(extractor: str | type[Extractor], **options: Any) -> None:
    """Build an extractor and run it on synthetic input. Raise `ReelqaError` if a check fails.

    `extractor` is a class, a built-in name, FILE.py:Class or MODULE:Class.
    """
    extractor_class = EXTRACTORS[extractor] if isinstance(extractor, str) else extractor
    name = to_short_name(extractor) if isinstance(extractor, str) else extractor.__name__
    check_declarations(extractor_class, name)
    checked = extractor_class.checked(options, f"the {name} extractor")
    with wrap_extractor_errors(name, "resolve"):
        resolved = extractor_class.resolve(**checked)
    weights = Path(resolved.weights.path) if resolved.weights else None
    arguments = {**extractor_class.implied, **resolved.settings, **resolved.files}
    with wrap_extractor_errors(name, "its constructor"):
        network = extractor_class(weights, **arguments)
        network.tune()
    network.requested_outputs = extractor_class.outputs
    check_layouts(network, extractor_class.outputs, name)
    check_rows(network, name)


class ContractError(ReelqaError):
    def __init__(self, name: str, reason: str) -> None:
        super().__init__(name, reason)

    def __str__(self) -> str:
        name, reason = self.args
        return f"the {name} extractor breaks its contract: {reason}"


def check_declarations(extractor: type[Extractor], name: str) -> None:
    if not (isinstance(extractor, type) and issubclass(extractor, Extractor)):
        raise ContractError(name, "it must be a subclass of reelqa.features.Extractor")
    source, outputs = extractor.source, extractor.outputs
    if source not in SOURCES:
        raise ContractError(name, f"its source is {source!r}, not one of {', '.join(SOURCES)}")
    is_sequence = isinstance(outputs, tuple | list) and len(outputs) > 0
    if not (is_sequence and all(FEATURE_NAME_PATTERN.fullmatch(str(item)) for item in outputs)):
        raise ContractError(name, f"outputs must be a tuple of feature names, got {outputs!r}")
    if extractor.compute is Extractor.compute:
        raise ContractError(name, "it has no compute method")


def check_layouts(network: Extractor, outputs: Iterable[str], name: str) -> None:
    layouts = getattr(network, "layouts", {})
    for output in outputs:
        if not isinstance(layouts.get(output), Layout):
            raise ReelqaError(
                f"the {name} extractor gives no {output} with these weights and options: "
                f"it sets no Layout for it in self.layouts"
            )
        if layouts[output].timed == (network.source == "text"):
            raise ContractError(name, "layouts must have timed=False for text, and only for text")
    if (network.source == "windows") != isinstance(network.window, Window):
        raise ContractError(name, "it must set self.window if its source is windows, and only then")


def check_rows(network: Extractor, name: str) -> dict[str, Rows]:
    """Return probe rows, which must fit their layout, be finite and not depend on the batch."""
    try:
        with wrap_extractor_errors(name, "prepare"):
            inputs = create_probe_inputs(network)
        with wrap_extractor_errors(name, "compute"):
            batched = _compute_last_rows(network, inputs)
            unbatched = _compute_last_rows(network, inputs[-1:])
    except ClipError:
        return {}  # it may reject synthetic input, like any clip
    for output, rows in batched.items():
        for array, values in rows.items():
            if not np.isfinite(values).all():
                raise ContractError(name, f"the {array} of {output} are not finite")
            if not are_close(values, unbatched[output][array]):
                raise ContractError(
                    name,
                    f"a row of {output} changes with its batch, or from call to call "
                    "(is a network in training mode?)",
                )
    return unbatched


@contextmanager
def wrap_extractor_errors(name: str, method_name: str) -> Iterator[None]:
    try:
        yield
    except ClipError:
        raise
    except Exception as error:  # the user's code can raise anything
        cause = str(error) if isinstance(error, ReelqaError) else describe_failure(error)
        raise ReelqaError(f"the {name} extractor failed in {method_name}: {cause}") from error


def create_probe_inputs(network: Extractor) -> list[Any]:
    rng = np.random.default_rng(0)
    if network.source == "text":
        return ["dog", "cat"] if network.reads == "words" else ["Who opens the door?", "A cat"]
    if network.source == "sound":  # which is never batched
        noise = rng.normal(0, 0.05, 2 * SAMPLE_RATE).astype(np.float32)
        return [network.prepare(Sound(0, noise))]
    images = [rng.integers(high, size=(96, 128, 3), dtype=np.uint8) for high in (100, 256)]
    frames = [network.prepare(image) for image in images]
    if window := network.window:
        length = len(range(0, window.before + window.after, window.stride))
        return [[frame] * length for frame in frames]
    return frames


def _compute_last_rows(network: Extractor, inputs: Sequence[Any]) -> dict[str, Rows]:
    """The rows of the last input, for each output."""
    inputs = inputs[-network.batch_rows :]
    computed = compute_batch(network, inputs)
    last_rows = {}
    for output in network.requested_outputs:
        layout = network.layouts[output]
        if network.source == "text":
            if len(computed[output]) != len(inputs):
                raise ReelqaError(f"{output} must hold one (rows, width) array for each text")
            last = computed[output][-1]
            last_rows[output] = to_rows({output: last}, output, layout, range(len(last)))
            continue
        rows = to_rows(computed, output, layout, [0] * len(inputs))
        if network.source != "sound":
            rows = slice_rows(rows, layout, len(inputs) - 1, len(inputs))
        last_rows[output] = rows
    return last_rows


def are_close(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape:
        return False
    difference = np.linalg.norm(first.astype(float) - second.astype(float))
    return bool(difference <= _TOLERANCE * np.linalg.norm(first.astype(float)))


def compute_fingerprint(network: Extractor, probe_rows: Mapping[str, Rows]) -> dict[str, Any]:
    """The hash of the network's torch modules, and a sample of its rows for synthetic input.

    An external extractor may load undeclared files or keep random weights, which its source hash
    and checkpoint do not cover.
    """
    samples = {}
    for output, rows in probe_rows.items():
        values = rows["values"].ravel()
        step = max(1, len(values) // _FINGERPRINT_VALUE_COUNT)
        samples[output] = values[::step].astype(float).tolist()
    return {"modules": _hash_modules(network), "rows": samples}


def is_same_fingerprint(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Rows are compared with a tolerance, since they differ slightly between processors."""
    shared = first["rows"].keys() & second["rows"].keys()
    pairs = [(np.array(first["rows"][name]), np.array(second["rows"][name])) for name in shared]
    return first["modules"] == second["modules"] and all(are_close(*pair) for pair in pairs)


def _hash_modules(network: Extractor) -> str:
    digest = hashlib.sha256()
    torch = sys.modules.get("torch")
    modules = [x for x in vars(network).values() if torch and isinstance(x, torch.nn.Module)]
    for module in modules:
        for parameter in module.parameters():
            digest.update(parameter.detach().cpu().float().numpy().tobytes())
    return digest.hexdigest()[:16]
