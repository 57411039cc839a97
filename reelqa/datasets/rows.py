"""A row of an annotation file with typed accessors, and the collection of row errors."""

import ast
import json
import re
import sys
import unicodedata
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeVar

from reelqa.datasets.text_files import read_json
from reelqa.util.cue_text import normalize_unicode
from reelqa.util.errors import ReelqaError

T = TypeVar("T")
U = TypeVar("U")

_MAX_ERROR_COUNT = 20
_INTEGER = re.compile(r"([+-]?[0-9]{1,30})(?:[.,]00?)?")  # spreadsheets write 2.0 or 2,00
_THOUSANDS_OR_DECIMALS = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")
_GROUPED_DIGITS = re.compile(r"([0-9]{1,3})([,. '])([0-9]{3})((?!\2)[.,][0-9]+)?")
_SECONDS = re.compile(
    r"((?:[0-9]{1,9}:){0,2}(?:[0-9]{1,20}(?:[.,][0-9]*)?|[.,][0-9]+)(?:e[+-]?[0-9]{1,2})?)"
    r"(?: ?(?:s|secs?|seconds?))?",
    re.IGNORECASE,
)


def normalize_field_name(column: str) -> str:
    """Convert a column heading or a JSON key to its key in `Record.fields`."""
    return "_".join(normalize_unicode(column).lower().split())


@lru_cache(1024)
def normalize_field_names(columns: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(normalize_field_name, columns))


def parse_integer(text: str) -> int | None:
    match = _INTEGER.fullmatch(text)
    return int(match[1]) if match else None


def convert_integral_float(cell: Any) -> Any:
    """Workbooks keep every number as a float, as pandas does in a column with gaps."""
    return int(cell) if type(cell) is float and cell.is_integer() else cell


def parse_cell(value: Any) -> Any:
    """Parse a list or dict that a cell contains as JSON or a Python literal; keep other values."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "(", "{"))):
        return value
    with suppress(ValueError, RecursionError):
        return json.loads(value)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.literal_eval(value.strip())
    return value


def _remove_thousands_separator(text: str) -> str:
    """Convert 1,200.5 to 1200.5, and 1 200,5 to 1200,5."""
    match = _GROUPED_DIGITS.fullmatch(text)
    return match.expand(r"\1\3\4") if match else text


@dataclass(frozen=True)
class UnreadableCell:
    """A workbook cell with no usable value. It is an error only in a column that is read."""

    cause: str

    @classmethod
    def from_error(cls, error_text: str) -> "UnreadableCell":
        return cls(f"the cell holds the spreadsheet error {error_text}")


@dataclass(slots=True)
class Record:
    path: Path
    location: str
    index: int
    """The record's index in its file, from 0."""
    fields: dict[str, Any]
    """The values, by `normalize_field_name` of their columns."""
    columns: tuple[str, ...]
    """The column headings, as the file spells them."""

    @classmethod
    def from_object(cls, item: Any, path: Path, location: str, index: int = 0) -> "Record":
        if not isinstance(item, dict):
            raise ReelqaError(f"{path}, {location}: expected an object, found {item!r:.60}")
        columns = tuple(item)
        names = normalize_field_names(columns)
        fields = item if names == columns else dict(zip(names, item.values(), strict=True))
        if len(fields) < len(item):
            raise ReelqaError(f"{path}, {location}: two of its keys differ only in case or spacing")
        return cls(path, location, index, fields, columns)

    @classmethod
    def from_file(cls, path: Path, encoding: str | None = None) -> "Record":
        """Read a JSON file that contains one object."""
        return cls.from_object(read_json(path, encoding), path, "top level")

    def iter_children(self, field: str) -> Iterator["Record"]:
        for index, item in enumerate(self._get_list(field)):
            location = f"{self.location}, {field} item {index + 1}".removeprefix("top level, ")
            yield Record.from_object(item, self.path, location, index)

    def get_texts_by_key(self, field: str, key: str) -> tuple[str, ...]:
        """Return `key` of each object in a list. The texts repeat often, so they are interned."""
        try:
            return tuple(sys.intern(item[key]) for item in self.value(field))
        except (KeyError, TypeError):
            raise self.error(field, f"expected a list of objects with a text {key!r}") from None

    def get_heading(self, field: str) -> str:
        spellings = dict(zip(normalize_field_names(self.columns), self.columns, strict=True))
        return spellings.get(field, field).strip()

    def error(self, field: str, cause: str) -> ReelqaError:
        return ReelqaError(
            f"{self.path}, {self.location}, field {self.get_heading(field)!r}: {cause}"
        )

    def has(self, field: str) -> bool:
        value = self.fields.get(field)
        if type(value) is str:
            return bool(value.strip())
        return value is not None and value == value  # pandas writes an empty cell as NaN

    def value(self, field: str) -> Any:
        if not self.has(field):
            raise self.error(field, "it is empty" if field in self.fields else "it is missing")
        if isinstance(self.fields[field], UnreadableCell):
            raise self.error(field, self.fields[field].cause)
        return self.fields[field]

    def text(self, field: str, *, blank: bool = False) -> str:
        value = self.fields.get(field)
        if type(value) is str:
            text = value.strip()
            if text or blank:
                return text if text.isascii() else normalize_unicode(text)
        return self.to_text(field, self.value(field))

    def optional_text(self, field: str) -> str:
        """Like `text`, but return "" if the field is empty or missing."""
        if type(self.fields.get(field)) is str or self.has(field):
            return self.text(field, blank=True)
        return ""

    def to_text(self, field: str, value: Any) -> str:
        if not isinstance(value, str | int | float | Decimal | date | time | timedelta):
            raise self.error(field, f"expected text, found {value!r:.60}")
        if value != value:
            raise self.error(field, "expected text, found NaN")
        return normalize_unicode(str(value).strip())

    def get_texts(self, field: str) -> tuple[str, ...]:
        return tuple(self.to_text(field, value) for value in self._get_list(field))

    def _get_list(self, field: str) -> list[Any]:
        values = self.value(field)
        if not isinstance(values, list):
            raise self.error(field, f"expected a list, found {values!r:.60}")
        return values

    def integer(self, field: str, below: int | None = None) -> int:
        value = self.fields.get(field)
        number = value if type(value) is int else parse_integer(self.text(field))
        if number is None:
            raise self.error(field, f"expected a whole number, found {value!r:.60}")
        if number < 0 or (below is not None and number >= below):
            allowed = "0 or more" if below is None else f"0 to {below - 1}"
            raise self.error(field, f"expected {allowed}, found {number}")
        return number

    def seconds(self, field: str) -> float:
        return self.to_seconds(field, self.value(field))

    def to_seconds(self, field: str, value: Any) -> float:
        """Parse a number with a decimal point or comma, or a clock time such as 1:02.5."""
        text = value.strip() if type(value) is str else self.to_text(field, value)
        if "," in text and _THOUSANDS_OR_DECIMALS.fullmatch(text):
            raise self.error(field, f"in {text}, the comma may mark thousands or decimals")
        if not text.isascii():
            text = unicodedata.normalize("NFKC", text)  # full-width digits and narrow spaces
        match = _SECONDS.fullmatch(text) or _SECONDS.fullmatch(_remove_thousands_separator(text))
        if not match:
            raise self.error(field, f"expected seconds or h:mm:ss, found {text!r:.60}")
        number = match[1].replace(",", ".")
        if ":" not in number:
            return float(number)
        parts = reversed(number.split(":"))
        return sum(float(part) * 60**power for power, part in enumerate(parts))


class RowErrorCollector:
    """A context manager that collects a file's row errors, and raises them together on exit."""

    def __init__(self, path: Path, max_count: int = _MAX_ERROR_COUNT) -> None:
        self._path = path
        self._max_count = max_count
        self.messages: list[str] = []

    def add(self, error: ReelqaError) -> None:
        if len(self.messages) + 1 == self._max_count:
            raise error
        self.messages.append(str(error))

    def map(self, function: Callable[[T], U], rows: Iterable[T]) -> Iterator[U]:
        """Yield `function` of each row, and collect the errors of the rows that it rejects."""
        for row in rows:
            try:
                yield function(row)
            except ReelqaError as error:
                self.add(error)

    def __enter__(self) -> "RowErrorCollector":
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if not self.messages or not isinstance(error, ReelqaError | None):
            return
        messages = [*self.messages, str(error)] if error else self.messages
        if len(messages) == 1:
            raise ReelqaError(messages[0])
        count = f"{len(messages)} or more" if error else len(messages)
        lines = [message.removeprefix(f"{self._path}, ") for message in messages]
        lines.sort(key=_parse_row_number)
        raise ReelqaError("\n  ".join([f"{self._path} has {count} bad rows:", *lines])) from None


def _parse_row_number(fault: str) -> int:
    match = re.match(r"\w+ ([0-9]+)", fault)
    return int(match[1]) if match else sys.maxsize
