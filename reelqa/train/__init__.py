"""Train models on a store and score them. torch is imported on first use."""

from typing import TYPE_CHECKING

from reelqa.runs.train_options import TrainOptions
from reelqa.util.lazy_imports import create_lazy_getattr

if TYPE_CHECKING:
    from reelqa.evaluation.evaluate import evaluate
    from reelqa.streams.batch import collate
    from reelqa.train.torch_dataset import QuestionDataset
    from reelqa.train.trainer import train

__all__ = ["QuestionDataset", "TrainOptions", "collate", "evaluate", "train"]

_LAZY_MODULES = {
    "QuestionDataset": "reelqa.train.torch_dataset",
    "collate": "reelqa.streams.batch",
    "evaluate": "reelqa.evaluation.evaluate",
    "train": "reelqa.train.trainer",
}
__getattr__ = create_lazy_getattr(__name__, _LAZY_MODULES)
