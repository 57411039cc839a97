"""Read the rows of delimited text, JSON, JSON Lines, workbook and Parquet files."""

import csv
import io
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from reelqa.datasets import workbooks
from reelqa.datasets.file_search import list_shards
from reelqa.datasets.rows import (
    Record,
    RowErrorCollector,
    convert_integral_float,
    normalize_field_name,
    normalize_field_names,
)
from reelqa.datasets.text_files import get_suffix, parse_json, read_bytes, read_text
from reelqa.util.errors import ReelqaError

_DELIMITED_SUFFIXES = (".csv", ".tsv")
TABLE_SUFFIXES = (
    *_DELIMITED_SUFFIXES,
    ".jsonl",
    ".ndjson",
    ".json",
    ".parquet",
    *workbooks.WORKBOOK_SUFFIXES,
)
_MAX_HEADER_LINE = 20
_MAX_HEADER_LENGTH = 10_000

_read_csv = partial(csv.reader, skipinitialspace=True)


def read_records(
    path: Path,
    fields: Sequence[str],
    encoding: str | None = None,
    errors: RowErrorCollector | None = None,
) -> Iterator[Record]:
    """Yield each row. A table's header is the first line that names all of `fields`."""
    return TableReader(path, partial(_find_missing_fields, fields), encoding).read_records(errors)


def _find_missing_fields(fields: Sequence[str], columns: tuple[str, ...]) -> list[str]:
    names = normalize_field_names(columns)
    return [field for field in fields if field not in names]


@dataclass(frozen=True)
class TableReader:
    path: Path
    find_missing_columns: Callable[[tuple[str, ...]], list[str]]
    """Returns the required columns that a line lacks. Lines above the header are skipped."""
    encoding: str | None = None
    sheet: str | None = None
    """The sheet to read, if several sheets of a workbook have the header."""
    header_advice: str = ""
    verbatim: bool = False
    """Whether to read a workbook's stored values, and not what its cells show."""

    def read_records(self, errors: RowErrorCollector | None = None) -> Iterator[Record]:
        """Add unreadable rows to `errors`; without it, raise the first error."""
        if errors is None:
            errors = RowErrorCollector(self.path, max_count=1)
        first_index = 0
        for shard in list_shards(self.path):
            next_index = first_index
            for record in replace(self, path=shard)._read_shard(errors):
                record.index += first_index
                next_index = record.index + 1
                yield record
            first_index = next_index

    def _read_shard(self, errors: RowErrorCollector) -> Iterator[Record]:
        suffix = get_suffix(self.path.name)
        if suffix in _DELIMITED_SUFFIXES:
            records = self._read_delimited(errors)
        elif suffix in workbooks.WORKBOOK_SUFFIXES:
            records = self._read_workbook(errors)
        elif suffix == ".parquet":
            records = self._convert_objects(self._read_parquet_rows(), errors)
        else:
            records = self._convert_objects(self._read_json_rows(errors), errors)
        first = next(records, None)
        if first is not None:
            yield first
            yield from records
        elif not errors.messages:
            raise ReelqaError(f"{self.path} contains no rows")

    def _read_delimited(self, errors: RowErrorCollector) -> Iterator[Record]:
        lines = io.StringIO(read_text(self.path, self.encoding))
        candidates = []
        for number, line in enumerate(islice(lines, _MAX_HEADER_LINE), 1):
            for delimiter in "\t,;|":
                reader = _read_csv([line[:_MAX_HEADER_LENGTH]], delimiter=delimiter)
                columns = tuple(next(reader, ()))
                if not self.find_missing_columns(columns):
                    rows = self._split_lines(lines, delimiter, number)
                    return self._convert_cell_rows(f"line {number}", columns, rows, errors)
                candidates.append(columns)
        raise self._create_header_error(candidates)

    def _split_lines(
        self, lines: Iterable[str], delimiter: str, header_line: int
    ) -> Iterator[tuple[str, list[str]]]:
        reader = _read_csv(lines, delimiter=delimiter, strict=True)
        line = header_line + 1
        try:
            for cells in reader:
                yield f"line {line}", cells
                line = header_line + reader.line_num + 1
        except csv.Error as error:
            raise ReelqaError(f"{self.path}, line {line}: badly quoted ({error})") from None

    def _read_workbook(self, errors: RowErrorCollector) -> Iterator[Record]:
        tables = {}
        candidates = []
        for name, rows in workbooks.read_sheets(self.path, self.sheet, self.verbatim).items():
            for number, cells in enumerate(rows[:_MAX_HEADER_LINE], 1):
                columns = tuple(map(str, cells))
                if not self.find_missing_columns(columns):
                    tables[name] = (number, columns, rows[number:])
                    break
                candidates.append(columns)
        if not tables:
            raise self._create_header_error(candidates)
        if len(tables) > 1:
            raise ReelqaError(
                f"{self.path} has questions on the sheets {', '.join(tables)}; keep one in each "
                "file, or choose with --dataset-options sheet=NAME"
            )
        [(header_row, columns, body)] = tables.values()
        located_rows = (
            (f"row {number}", cells) for number, cells in enumerate(body, header_row + 1)
        )
        return self._convert_cell_rows(f"row {header_row}", columns, located_rows, errors)

    def _create_header_error(self, candidates: Sequence[tuple[str, ...]]) -> ReelqaError:
        nearest = min(
            candidates,
            key=lambda line: (len(self.find_missing_columns(line)), -len(line)),
            default=(),
        )
        missing = ", ".join(self.find_missing_columns(nearest))
        message = f"{self.path} has no header line with the columns {missing}"
        return ReelqaError(message + self.header_advice)

    def _convert_cell_rows(
        self,
        header_location: str,
        columns: tuple[str, ...],
        rows: Iterable[tuple[str, list[Any]]],
        errors: RowErrorCollector,
    ) -> Iterator[Record]:
        names = normalize_field_names(columns)
        for name in filter(None, names):
            if names.count(name) > 1:
                raise ReelqaError(
                    f"{self.path}, {header_location}: the column {name!r} appears twice"
                )
        width = max((position for position, name in enumerate(names, 1) if name), default=0)
        index = 0
        for location, cells in rows:
            if _is_blank(cells) or _is_repeated_header(cells, names, width):
                continue
            if len(cells) < width or (len(cells) > width and not _is_blank(cells[width:])):
                counts = f"{len(cells)} fields where the header has {width}"
                advice = "check its quotes, and that every column has a heading"
                errors.add(ReelqaError(f"{self.path}, {location}: {counts}; {advice}"))
                continue
            yield Record(self.path, location, index, dict(zip(names, cells, strict=False)), columns)
            index += 1

    def _read_parquet_rows(self) -> Iterator[tuple[str, Any]]:
        import pyarrow
        import pyarrow.parquet

        try:
            file = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(read_bytes(self.path)))
            # The Hub embeds each video or image as a struct of its path and its bytes.
            leaves = [file.schema.column(index).path for index in range(len(file.schema))]
            columns = [leaf for leaf in leaves if not leaf.endswith(".bytes")]
            has_media = len(columns) < len(leaves)
            rows = file.read(columns if has_media else None, use_threads=False).to_pylist()
        except (pyarrow.ArrowException, OSError) as error:
            raise ReelqaError(f"{self.path} is not a readable Parquet file: {error}") from None
        for number, row in enumerate(rows, 1):
            cells = {column: convert_integral_float(cell) for column, cell in row.items()}
            yield f"row {number}", cells

    def _read_json_rows(self, errors: RowErrorCollector) -> Iterator[tuple[str, Any]]:
        text = read_text(self.path, self.encoding)
        items = self._parse_json_list(text)
        if items is not None:
            return ((f"item {number}", item) for number, item in enumerate(items, 1))

        def parse_line(numbered_line: tuple[int, str]) -> tuple[str, Any]:
            number, line = numbered_line
            return f"line {number}", parse_json(line, self.path, number)

        lines = enumerate(text.split("\n"), 1)
        return errors.map(parse_line, ((number, line) for number, line in lines if line.strip()))

    def _parse_json_list(self, text: str) -> list[Any] | None:
        """Parse a list of rows, bare or as in {"questions": [...]}; None for JSON Lines."""
        start = text.lstrip()
        if start.startswith("["):
            return list(parse_json(text, self.path))
        first_line, _, rest = start.partition("\n")
        if not start or (_is_json(first_line) and (rest.strip() or not self._is_json_file)):
            return None
        if not self._is_json_file and first_line.strip() != "{":
            return None
        document = parse_json(text, self.path)
        values = document.values() if isinstance(document, dict) else ()
        if values and all(isinstance(value, dict) for value in values) and self._is_keyed(document):
            return [{"key": key, **value} for key, value in document.items()]
        lists = [v for v in values if isinstance(v, list) and v and isinstance(v[0], dict)]
        return (
            lists[0] if len(lists) == 1 and self._is_wrapper(document, lists[0][0]) else [document]
        )

    def _is_wrapper(self, document: dict[str, Any], first_row: dict[str, Any]) -> bool:
        """Whether `document` is not itself a row, and has no field that its list's rows lack."""
        scalar_columns = [key for key, value in document.items() if not isinstance(value, list)]
        missing_in_row = self.find_missing_columns(tuple(first_row))
        adds_field = self.find_missing_columns((*scalar_columns, *first_row)) != missing_in_row
        return bool(self.find_missing_columns(tuple(document))) and not adds_field

    def _is_keyed(self, document: dict[str, dict[str, Any]]) -> bool:
        """Whether `document` maps ids to rows, as opposed to being one row of structs."""
        shared_keys = set.intersection(*map(set, document.values()))
        return bool(shared_keys and self.find_missing_columns(tuple(document)))

    @property
    def _is_json_file(self) -> bool:
        return get_suffix(self.path.name) == ".json"

    def _convert_objects(
        self, rows: Iterable[tuple[str, Any]], errors: RowErrorCollector
    ) -> Iterator[Record]:
        for index, (location, item) in enumerate(rows):
            try:
                yield Record.from_object(item, self.path, location, index)
            except ReelqaError as error:
                errors.add(error)


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True


def _is_blank(cells: Sequence[Any]) -> bool:
    for cell in cells:  # noqa: SIM110 - a generator for each row would double the time
        if str(cell).strip():
            return False
    return True


def _is_repeated_header(cells: Sequence[Any], names: tuple[str, ...], width: int) -> bool:
    """Concatenated files repeat the header. The last cell is compared first, for speed."""
    if not 0 < width <= len(cells):
        return False
    if normalize_field_name(str(cells[width - 1])) != names[width - 1]:
        return False
    headings = (str(cell).lstrip("\N{BYTE ORDER MARK}") for cell in cells[:width])
    return tuple(map(normalize_field_name, headings)) == names[:width]
