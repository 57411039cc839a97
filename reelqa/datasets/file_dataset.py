"""The base class of datasets that store each split in a file with a known name."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import ClassVar

from reelqa.datasets.dataset import Dataset
from reelqa.datasets.file_search import SHARD_SPLIT_NAMES, FileIndex
from reelqa.datasets.question import Question
from reelqa.datasets.records import read_records
from reelqa.datasets.rows import Record, RowErrorCollector
from reelqa.util.errors import ReelqaError

FileNames = Mapping[str, tuple[str, ...]]
"""For each split, the names that its file may have."""


class FileDataset(Dataset):
    """A dataset in `files`. Write `parse` for a file of rows, or `read_file` for any other."""

    files: ClassVar[FileNames]
    fields: ClassVar[tuple[str, ...]] = ()
    """The required columns in lower case. They distinguish the header from a title above it."""
    reads_shards: ClassVar[bool] = False
    """Whether a split with none of its `files` may be a release from the Hugging Face Hub."""
    may_hold_out = False

    def parse(self, record: Record) -> Question:
        raise NotImplementedError(f"{type(self).__name__} must define parse(self, record)")

    def read_file(self, path: Path, split: str = "") -> Iterable[Question]:
        """Return the questions of `split` in one file, or all its questions by default."""
        with RowErrorCollector(path) as errors:
            records = read_records(path, self.fields, self.options.encoding, errors)
            rows = errors.map(lambda record: (record, self.parse(record)), records)
            return list(check_unique_ids(rows, errors))

    def records(self, path: Path, fields: Sequence[str] = ()) -> Iterator[Record]:
        """Yield the rows of any file of the dataset."""
        return read_records(path, fields, self.options.encoding)

    def find_files(self) -> dict[str, Path]:
        """Return the file of each split that is present."""
        find_file = cache(self.file_index.find_file)  # splits may share a file, and its warnings
        paths = {
            split: find_file(names) or self.find_shard(split) for split, names in self.files.items()
        }
        return {split: path for split, path in paths.items() if path}

    def find_shard(self, split: str) -> Path | None:
        """Return the first shard of `split`. Shards without `fields` belong to another task."""
        paths = self.file_index.find_shards(SHARD_SPLIT_NAMES[split]) if self.reads_shards else []
        paths = [path for path in paths if self._has_fields(path)]
        if len(paths) > 1:
            raise ReelqaError(
                f"both {paths[0]} and {paths[1]} could be the {split} split; point --annotations "
                "at the directory of one"
            )
        return paths[0] if paths else None

    def _has_fields(self, path: Path) -> bool:
        return not self.fields or next(self.records(path)).fields.keys() >= set(self.fields)

    def get_file(self, split: str) -> Path:
        if split not in self._split_files:
            raise self.create_missing_split_error(split)
        return self._split_files[split]

    def own_splits(self) -> Sequence[str]:
        return list(self._split_files)

    def read(self, split: str) -> Iterable[Question]:
        return self.read_file(self.get_file(split), split)

    def create_missing_split_error(self, split: str) -> ReelqaError:
        if split == "val" and self.may_hold_out:
            split = "train"
        if split not in self.files:
            return ReelqaError(f"{self.name} has no {split} split; it has {', '.join(self.files)}")
        names = " or ".join(self.files[split][:3])
        return ReelqaError(
            f"{self.folder} contains no {names} for the {split} split of {self.name}; "
            "point --annotations at the directory that does"
        )

    @cached_property
    def file_index(self) -> FileIndex:
        return FileIndex(self.folder)

    @cached_property
    def _split_files(self) -> dict[str, Path]:
        files = self.find_files()
        if len(files) < len(self.files):
            self.file_index.log_unreadable_directories()
        return files


def check_unique_ids(
    rows: Iterable[tuple[Record, Question]], errors: RowErrorCollector
) -> Iterator[Question]:
    """Yield the questions of `rows`, and add an error for each repeated id."""
    first_records: dict[str, Record] = {}
    for record, question in rows:
        first = first_records.setdefault(question.id, record)
        if question.id and first is not record:
            shard = "" if first.path == record.path else f" of {first.path.name}"
            cause = f"the id {question.id} is also on {first.location}{shard}"
            errors.add(ReelqaError(f"{record.path}, {record.location}: {cause}"))
        yield question
