"""Questions, their subtitles, and the base class for a dataset of your own. Imports no torch."""

from pathlib import Path

from reelqa.datasets.conformance import check_dataset
from reelqa.datasets.dataset import Dataset, open_dataset
from reelqa.datasets.file_dataset import FileDataset
from reelqa.datasets.options import DatasetOptions
from reelqa.datasets.question import Question, Split
from reelqa.datasets.readers import DATASETS
from reelqa.util.files import PathLike

__all__ = [
    "DATASETS",
    "Dataset",
    "DatasetOptions",
    "FileDataset",
    "Question",
    "Split",
    "check_dataset",
    "load",
    "open_dataset",
    "splits",
]


def load(name: str, folder: PathLike, split: str, *, fold: int = 0) -> list[Question]:
    """Return the questions of one split. `open_dataset` takes the other options."""
    options = DatasetOptions(dataset=name, annotations=Path(folder), fold=fold)
    return open_dataset(options).load(split)


def splits(name: str, folder: PathLike) -> list[str]:
    """Return the splits that are present; at least one."""
    return open_dataset(DatasetOptions(dataset=name, annotations=Path(folder))).splits()
