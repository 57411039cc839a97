"""Your own questions, in a table or JSON file. docs/datasets.md describes the format."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import ClassVar, Literal

from reelqa.datasets import leakage
from reelqa.datasets.answers import has_duplicates, normalize_answer
from reelqa.datasets.columns import ColumnMapping, ColumnRules
from reelqa.datasets.file_dataset import FileDataset, FileNames, check_unique_ids
from reelqa.datasets.file_search import get_series_key, list_visible_entries
from reelqa.datasets.groups import find_shared_groups
from reelqa.datasets.nested_records import flatten_records
from reelqa.datasets.question import SPLITS, Question
from reelqa.datasets.question_rows import QuestionRowParser
from reelqa.datasets.records import TABLE_SUFFIXES, TableReader
from reelqa.datasets.rows import Record, RowErrorCollector
from reelqa.datasets.subtitles import SUBTITLE_SOURCE_NAMES, Subtitles
from reelqa.datasets.text_files import get_stem, get_suffix
from reelqa.util.errors import ReelqaError, format_truncated_list, require_positive

logger = logging.getLogger(__name__)

_STEMS = {
    "train": ("train", "questions"),
    "val": ("val", "valid", "validation", "dev"),
    "test": ("test",),
}
_SPLITS_BY_NAME = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(_STEMS["val"], "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_HEADER_ADVICE = "; if they have other names, give those as --columns clip=NAME question=NAME"

_Row = tuple[Record, Question]


@dataclass(kw_only=True, eq=False)
class Custom(FileDataset):
    first_index: Literal[0, 1] | None = None
    """The first choice's number, if answers are indices."""
    fps: float | None = None
    """The frame rate, if spans are frame numbers."""
    sheet: str | int | None = None
    """The name of the sheet to read, if a workbook has questions on several."""
    subtitle_language: str | None = None
    """Which of ID.en.vtt and ID.fr.vtt to read."""

    files: ClassVar[FileNames] = {
        split: tuple(stem + suffix for stem in stems for suffix in TABLE_SUFFIXES)
        for split, stems in _STEMS.items()
    }
    may_hold_out = True
    takes_columns = True
    reads_shards = True

    def __post_init__(self) -> None:
        require_positive(fps=self.fps)
        # Runs with verbatim cells predate the group column, and must keep their holdout.
        self._rules = ColumnRules(
            self.options.columns, infers_group=not self.options.verbatim_cells
        )
        self._combined_splits: dict[str, list[Question]] = {}
        self._logged_columns: set[str] = set()
        self._compared_splits: set[str] = set()

    @cached_property
    def subtitles(self) -> Subtitles:
        return Subtitles(self.folder, self.options.encoding, self.subtitle_language)

    def answer_key(self, text: str) -> str:
        return super().answer_key(text) if self.options.verbatim_cells else normalize_answer(text)

    def find_files(self) -> dict[str, Path]:
        files = self._find_named_files()
        unread = self._list_unread_tables(list(files.values()))
        combined_table = None
        if "train" in files and get_stem(files["train"]) == "questions":
            combined_table = files.pop("train")
        elif not files and len(unread) == 1 and get_suffix(unread[0].name) in TABLE_SUFFIXES:
            combined_table = unread[0]
        if combined_table:
            self._combined_splits = self._read_combined_table(combined_table)
            for split in self._combined_splits:
                if files.setdefault(split, combined_table) != combined_table:
                    raise ReelqaError(
                        f"both {files[split]} and {combined_table} hold the {split} split"
                    )
        if names := [str(p.relative_to(self.folder)) for p in unread if p not in files.values()]:
            logger.warning(
                f"Not reading {format_truncated_list(names)} in {self.folder}: splits are "
                "named train, val and test, and are CSV, TSV, JSON, Parquet or workbook files"
            )
        return {split: files[split] for split in SPLITS if split in files}

    def _find_named_files(self) -> dict[str, Path]:
        files = {}
        for split, names in self.files.items():
            paths = self.file_index.find_all_files(names)
            # Next to a file named train, one named questions is not the train split.
            paths = [path for path in paths if get_stem(path) == "train"] or paths
            if len(paths) > 1:
                raise ReelqaError(
                    f"both {paths[0]} and {paths[1]} could be the {split} split; remove one"
                )
            if paths:
                files[split] = paths[0]
            elif not self.options.verbatim_cells and (shard := self.find_shard(split)):
                files[split] = shard
        return files

    def _list_unread_tables(self, split_files: Sequence[Path]) -> list[Path]:
        """List files such as val.txt or my_test.csv, which may be intended as splits."""
        stems = {stem for stems in _STEMS.values() for stem in stems}
        used_series = {get_series_key(path) or path for path in split_files}
        directories = {self.folder, *(path.parent for path in split_files)}
        unread = []
        for path in map(Path, chain.from_iterable(map(list_visible_entries, directories))):
            is_subtitles = path.name.lower() in SUBTITLE_SOURCE_NAMES
            is_table = get_suffix(path.name) in TABLE_SUFFIXES and not is_subtitles
            has_split_name = get_stem(path) in stems and "." in path.name
            is_used = (get_series_key(path) or path) in used_series
            if (is_table or has_split_name) and not is_used:
                unread.append(path)
        return sorted(unread)

    def _read_combined_table(self, path: Path) -> dict[str, list[Question]]:
        """Divide a table by its split column. Without that column, it is the train split."""
        rows, columns = self._read_rows(path, "")
        field = columns.fields.get("split")
        if field is None:
            splits = {"train": rows} if get_stem(path) == "questions" else {}
        else:
            splits = defaultdict(list)
            with RowErrorCollector(path) as errors:
                for split, row in errors.map(lambda row: (_parse_split(row[0], field), row), rows):
                    splits[split].append(row)
        return {split: _collect_questions(path, rows) for split, rows in splits.items()}

    def read(self, split: str) -> Iterable[Question]:
        return self._combined_splits.get(split) or super().read(split)

    def read_file(self, path: Path, split: str = "") -> list[Question]:
        rows, _ = self._read_rows(path, split)
        return _collect_questions(path, rows)

    def _read_rows(self, path: Path, split: str) -> tuple[list[_Row], ColumnMapping]:
        sheet = None if self.sheet is None else str(self.sheet)
        verbatim = bool(self.options.verbatim_cells)
        encoding = self.options.encoding
        table = TableReader(
            path, self._rules.find_missing_columns, encoding, sheet, _HEADER_ADVICE, verbatim
        )
        rows: list[_Row] = []
        with RowErrorCollector(path) as errors:
            records = list(table.read_records(errors))
            if not verbatim:
                records = flatten_records(records, self._rules, errors)
            if records:  # otherwise every row is invalid, so the collector raises on exit
                columns = self._map_columns(records, split)
                _require_matching_split(records, columns, split)
                parser = QuestionRowParser(columns, self.first_index, self.fps, verbatim)
                rows = parser.parse(records, errors)
        return rows, columns

    def _map_columns(self, records: Sequence[Record], split: str) -> ColumnMapping:
        path = records[0].path
        headers = dict.fromkeys(record.columns for record in records)  # JSON rows may differ
        header = list(dict.fromkeys(column for columns in headers for column in columns))
        if missing := self._rules.find_missing_columns(header):
            raise ReelqaError(f"{path} lacks the fields {', '.join(missing)}{_HEADER_ADVICE}")
        columns = self._rules.assign_columns(header, path, needs_answers=split != "test")
        group_field = columns.fields.get("group")
        if group_field and group_field not in self._logged_columns:
            logger.info(f"Grouping the questions of {path} by the column {group_field}")
            self._logged_columns.add(group_field)
        unused = [name for name in columns.unused_headings if name not in self._logged_columns]
        if unused:
            logger.info(f"Not using these columns of {path}: {', '.join(unused)}")
            self._logged_columns.update(unused)
        return columns

    def load(self, split: str) -> list[Question]:
        questions = super().load(split)
        if split not in self._compared_splits:
            for other_split in self._list_preceding_splits(split):
                self._require_same_task(split, other_split)
                self._require_disjoint(split, other_split)
                self._log_shared_groups(split, other_split)
            self._compared_splits.add(split)
        return questions

    def notes(self, split: str) -> dict[str, int]:
        counts = super().notes(split)
        if "train" not in self._list_preceding_splits(split):
            return counts
        questions = self.own_questions(split)
        training = self.own_questions("train")
        _, on_training_clips = leakage.find_shared_clips(training, questions)
        if on_training_clips:
            counts["about clips that are also in train"] = len(on_training_clips)
        if _has_spans(questions) != _has_spans(training):
            preposition = "with" if _has_spans(questions) else "without"
            counts[f"in a table {preposition} spans, unlike train's"] = len(questions)
        return counts

    def _list_preceding_splits(self, split: str) -> list[str]:
        """List the splits before `split` that have files; none for an automatic `split`."""
        splits = self.own_splits()
        if split not in splits or self.options.folds:
            return []
        return [name for name in SPLITS[: SPLITS.index(split)] if name in splits]

    def _require_same_task(self, *splits: str) -> None:
        by_kind = {bool(self.own_questions(split)[0].choices): split for split in splits}
        if len(by_kind) > 1:
            with_choices, without_choices = (self.get_file(by_kind[x]) for x in (True, False))
            raise ReelqaError(
                f"{with_choices} has choices, and {without_choices} has none; all splits must "
                "have the same task"
            )

    def _require_disjoint(self, split: str, other_split: str) -> None:
        questions = self.own_questions(split)
        other_questions = self.own_questions(other_split)
        clip_count, candidates = leakage.find_shared_clips(questions, other_questions)
        if not clip_count:
            return
        file = self._describe_split(split)
        purpose = "is trained on" if other_split == "train" else "selects the checkpoint"
        other_file = f"{self._describe_split(other_split)}, which {purpose}"
        keys = map(leakage.compute_question_key, candidates)
        remedy = "keep each question in one split, and retrain any run that used them"
        count = leakage.check_split_overlap(questions, keys, file, other_file, remedy)
        logger.warning(
            f"{clip_count:,} clips and {count:,} of the {len(questions):,} questions in {file} "
            f"are also in {other_file}"
        )

    def _log_shared_groups(self, split: str, other_split: str) -> None:
        shared = find_shared_groups(self.own_questions(split), self.own_questions(other_split))
        if shared:
            logger.warning(
                f"{len(shared):,} groups in {self._describe_split(split)} are also in "
                f"{self._describe_split(other_split)}: {format_truncated_list(sorted(shared))}"
            )

    def _describe_split(self, split: str) -> str:
        path = self.get_file(split)
        return f"the {split} rows of {path}" if split in self._combined_splits else str(path)


def _has_spans(questions: Sequence[Question]) -> bool:
    return any(question.span for question in questions)


def _collect_questions(path: Path, rows: Sequence[_Row]) -> list[Question]:
    """Return the questions of one split, whose ids must be unique."""
    with RowErrorCollector(path) as errors:
        questions = list(check_unique_ids(rows, errors))
    duplicated = [record.location for record, question in rows if has_duplicates(question.choices)]
    if duplicated:
        logger.warning(f"{path} has duplicate choices on {format_truncated_list(duplicated)}")
    unanswered = [record.location for record, question in rows if question.answer is None]
    if 0 < len(unanswered) < len(rows):
        logger.warning(f"{path} has no answer on {format_truncated_list(unanswered)}")
    return questions


def _parse_split(record: Record, field: str) -> str:
    name = record.text(field).lower()
    if name not in _SPLITS_BY_NAME:
        raise record.error(field, f"expected train, val or test, found {name!r}")
    return _SPLITS_BY_NAME[name]


def _require_matching_split(records: Sequence[Record], columns: ColumnMapping, split: str) -> None:
    field = columns.fields.get("split")
    if field is None or not split:
        return
    for record in records:
        row_split = record.optional_text(field).lower()
        if not row_split.startswith(_STEMS[split]):
            advice = "name a table that holds several splits `questions`, as in questions.csv"
            raise record.error(field, f"{row_split!r} is in the {split} split's file; {advice}")
