"""Save and load a run's weights, as checksummed safetensors files that are written atomically."""

import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor
from zlib_ng import zlib_ng

from reelqa.models import Model, ModelConfig, build
from reelqa.runs.run import Run
from reelqa.runs.train_options import TrainOptions
from reelqa.util.errors import ReelqaError
from reelqa.util.files import atomic_write


def save_tensors(path: Path, tensors: Mapping[str, Tensor], state: object = None) -> None:
    # Copies, because cuDNN keeps an LSTM's weights in one buffer and safetensors refuses views.
    copies = {name: tensor.detach().cpu().clone().contiguous() for name, tensor in tensors.items()}
    metadata = {"state": json.dumps(state), "checksum": _compute_checksum(copies)}
    with atomic_write(path) as temporary:
        temporary.write_bytes(safetensors.torch.save(copies, metadata))


def load_tensors(path: Path) -> tuple[dict[str, Tensor], Any]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            names = file.keys()
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in names}
    except (OSError, safetensors.SafetensorError) as error:
        raise ReelqaError(f"cannot read {path}: {error}") from error
    if "state" not in metadata:
        raise ReelqaError(f"{path} was not written by reelqa; restore the run's own file")
    has_checksum = "checksum" in metadata  # format 1 has none
    if has_checksum and metadata["checksum"] != _compute_checksum(tensors):
        raise ReelqaError(f"{path} does not match its checksum; copy or restore it again")
    return tensors, json.loads(metadata["state"])


def _compute_checksum(tensors: Mapping[str, Tensor]) -> str:
    total = 0
    for name in sorted(tensors):
        if tensors[name].numel():
            total = zlib_ng.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, total)
    return str(total)


def load_best_weights(run: Run) -> dict[str, Tensor]:
    if run.record.kind != "trained":
        raise ReelqaError(f"{run.path} is a {run.record.kind} run, and has no weights")
    if not run.best_weights.exists():
        if run.record.best:
            raise ReelqaError(f"{run.path} has lost {run.best_weights.name}; restore it")
        raise ReelqaError(f"{run.path} has not reached its first validation; resume its training")
    weights, point = load_tensors(run.best_weights)
    if run.record.status == "finished" and point != run.record.best:
        raise ReelqaError(f"{run.best_weights} is not the file that {run.path} wrote; restore it")
    return weights


def load_model(run: Run, options: TrainOptions | None = None) -> Model:
    """The run's model with its kept weights. This imports any outside code that it names.

    `options`, from `Run.get_trusted_options`, say where that code is now.
    """
    options = options or run.options
    config = ModelConfig.from_record(run.record.model)
    with torch.random.fork_rng(devices=[]):  # the initial weights are overwritten
        model = build(replace(config, model=options.model, fusion=options.fusion))
    try:
        model.load_state_dict(load_best_weights(run))
    except RuntimeError as error:
        raise ReelqaError(f"{run.best_weights} does not fit the run's model: {error}") from error
    return model.eval()
