"""Check that a model satisfies the contract on which training and evaluation rely."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from reelqa.models import MODELS
from reelqa.models.base import Model, Result
from reelqa.models.config import DataSummary, ModelConfig
from reelqa.models.factory import build
from reelqa.streams.batch import AnswerClasses, Batch, Example, InputSequence, Sequences, collate
from reelqa.streams.kinds import SUBTITLES, Stream
from reelqa.tasks import TASKS
from reelqa.util.errors import ReelqaError
from reelqa.util.registry import wrap_plugin_errors

_WORDS = 20
_CLASS_COUNT = 4
_SYNTHETIC_STREAMS = {
    SUBTITLES: Stream("cues"),
    "concepts": Stream("labels"),
    "frames": Stream("rows", 7),
    "regions": Stream("items", 6),
    "motion": Stream("rows", 5),
    "grid": Stream("grid", 9, cells=4),
}


def check_model(name: str, **options: Any) -> None:
    """Run a model, such as "my_model.py:MyModel", on synthetic questions of each of its tasks.

    Raises `ReelqaError` with the first violation. `options` are values for the model's `Options`.
    """
    model_class = MODELS[name]
    names = model_class.default_streams(_SYNTHETIC_STREAMS, options)
    streams = {name: _SYNTHETIC_STREAMS[name] for name in names}
    for task in model_class.tasks:
        data = DataSummary(family="", task=task, questions=100, clips=10, streams=streams)
        config = ModelConfig(
            model=name,
            options={**model_class.default_options(data), **options},
            fusion=model_class.plain_fusions[0] if model_class.plain_fusions else "mlb",
            streams=streams,
            task=task,
            classes=_CLASS_COUNT if task == "word" else 0,
            vocabulary_size=_WORDS,
        )
        rng = np.random.default_rng(0)
        examples = [
            _create_synthetic_example(config, model_class, length, rng) for length in (2, 5, 3)
        ]
        with torch.random.fork_rng(devices=[]):
            model = build(config)
            model.prepare([collate(examples).to("cpu")], _create_synthetic_classes(config, rng))
            require_contract(model, examples)


def require_contract(model: Model, examples: Sequence[Example]) -> None:
    """Run a model forward and backward on `examples`, without changing its weights."""
    with wrap_plugin_errors(f"the model {model.config.model} fails on a batch"):
        violation = _find_violation(model.eval(), examples)
    if violation:
        raise ReelqaError(f"the model {model.config.model} breaks its contract: {violation}")


def _find_violation(model: Model, examples: Sequence[Example]) -> str | None:
    device = next(model.parameters(), torch.empty(0)).device
    batch = collate(examples).to(device)
    result = model(batch)
    if not isinstance(result, Result):
        return f"forward must return a reelqa.models.Result, not a {type(result).__name__}"
    expected = _get_score_shape(model.config, batch)
    for name, scores in {"scores": result.scores, **result.votes}.items():
        if tuple(scores.shape) != expected:
            return f"its {name} have the shape {tuple(scores.shape)}, and should have {expected}"
    if not result.scores.isfinite().all():
        return "its scores are not finite"

    losses = model.losses(result, batch)
    if tuple(losses.shape) != (len(batch),):
        return f"losses must give one value for each question, not the shape {tuple(losses.shape)}"
    if not losses.requires_grad:
        return "no gradient reaches its weights from its loss"
    parameters = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(losses.sum(), parameters, allow_unused=True)
    if not all(gradient.isfinite().all() for gradient in gradients if gradient is not None):
        return "its gradients are not finite"

    with torch.no_grad():
        for index, example in enumerate(examples):
            single_scores = model(collate([example]).to(device)).scores.flatten()
            batched_scores = result.scores[index].flatten()[: len(single_scores)]
            if not torch.allclose(single_scores, batched_scores, rtol=1e-2, atol=1e-3):
                return (
                    "in evaluation mode, a question's scores depend on the others in its batch "
                    "or on chance; mask the padding, and disable dropout in evaluation mode"
                )
    return None


def _get_score_shape(config: ModelConfig, batch: Batch) -> tuple[int, ...]:
    task = TASKS[config.task]
    if not task.ranks:
        return (len(batch),)
    if task.selects_region:
        regions = next(name for name, stream in config.streams.items() if stream.kind == "items")
        return len(batch), int(batch.contexts[regions].lengths.max())
    if batch.choices:
        return len(batch), len(batch.choices.lengths) // len(batch)
    return len(batch), config.classes


def _create_synthetic_example(
    config: ModelConfig, model_class: type[Model], length: int, rng: np.random.Generator
) -> Example:
    """`length` is the number of words, of rows and of choices."""
    contexts = {}
    for name, stream in config.streams.items():
        rows = 1 if model_class.stills_only and stream.kind != "items" else length
        vectors = rng.normal(size=(rows * stream.cells, stream.width))
        times = np.arange(rows, dtype=np.float32).repeat(stream.cells)
        sequence = InputSequence(vectors, None if stream.kind == "items" else times)
        contexts[name] = _create_synthetic_text(length, rng) if stream.is_text else sequence
    example = Example(_create_synthetic_text(length, rng), [], contexts, target=1)
    if config.task == "choice":
        return replace(example, choices=[_create_synthetic_text(1 + n, rng) for n in range(length)])
    return example


def _create_synthetic_text(length: int, rng: np.random.Generator) -> InputSequence:
    return InputSequence(rng.integers(3, _WORDS, size=length))


def _create_synthetic_classes(config: ModelConfig, rng: np.random.Generator) -> AnswerClasses:
    if not config.classes:
        return AnswerClasses()
    words = Sequences.from_input_sequences(
        [_create_synthetic_text(2, rng) for _ in range(config.classes)]
    )
    return AnswerClasses([f"answer {index}" for index in range(config.classes)], words)
