"""The interface between the training loop and one kind of model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Sequence

from torch import Tensor, nn

from reelqa.evaluation.leakage import QuestionKeys
from reelqa.inference.base import Predictor, SplitPlan
from reelqa.runs.results import SplitResult
from reelqa.runs.run import Run
from reelqa.streams.examples import BatchKey

ForwardPass = Callable[[], Tensor]
"""Runs the model on some questions, and returns the sum of their losses."""


class TrainingModule(ABC):
    """A run's data, model, loss and predictor.

    The constructor resolves and validates the run, and writes nothing to its directory.
    """

    run: Run
    """With the record as it would be written now."""
    question_count: int
    """The number of training questions."""
    validation: SplitPlan
    predictor: Predictor
    """Set by `create_model`."""

    def solve(self) -> float | None:
        """Fit a model that takes no gradient steps, and return its loss. None for other models."""
        return None

    @abstractmethod
    def compute_question_keys(self) -> QuestionKeys:
        """Identify the training and validation questions."""

    @abstractmethod
    def create_model(self) -> nn.Module:
        """Return the module whose weights are optimized and saved. A checkpoint replaces them."""

    @abstractmethod
    def create_batches(self, batch_size: int, seed: Sequence[int]) -> list[list[int]]:
        """Partition the question indices into ceil(question_count / batch_size) batches."""

    @abstractmethod
    def split_batch(self, indices: list[int], shard_count: int) -> list[list[int]]:
        """Partition a batch evenly. Only shards after the first len(indices) are empty."""

    @abstractmethod
    def iter_forward_passes(
        self, wrapped_model: nn.Module, keys: Sequence[BatchKey]
    ) -> Generator[Sequence[ForwardPass], None, None]:
        """For each key, yield the passes that together cover its questions."""

    @abstractmethod
    def validate(self, model: nn.Module | None) -> SplitResult:
        """Score `model` on the validation split, or the run's kept weights if it is None."""

    @abstractmethod
    def write_metadata(self) -> None:
        """Update the record, and write the run's other files. Only the main process calls it."""

    @abstractmethod
    def describe_model(self) -> str:
        """The start of the summary that is logged before training."""

    def close(self) -> None:  # noqa: B027
        """Release any loading processes."""
