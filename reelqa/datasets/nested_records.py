"""Flatten JSON and Parquet records into rows with one question each and dotted column names."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, TypeGuard

from reelqa.datasets.columns import ColumnRules
from reelqa.datasets.rows import Record, RowErrorCollector, normalize_field_name, parse_cell

_Row = dict[str, Any]

_CONTAINER_TYPES = frozenset({dict, list})
_USER_ROLES = ("human", "user")
_ASSISTANT_ROLES = ("gpt", "assistant", "model", "bot")
_MEDIA_PLACEHOLDER = re.compile(r"\s*<(?:video|image)>\s*")
_MEDIA_KEYS = ("video", "image", "path", "url")
_MEDIA_LISTS = {"videos": "video", "images": "image"}


def flatten_records(
    records: Sequence[Record], rules: ColumnRules, errors: RowErrorCollector
) -> list[Record]:
    """Rows that come from one record keep its `index`."""
    row_lists = errors.map(lambda record: _flatten_record(record, rules), records)
    return _drop_null_structs([row for rows in row_lists for row in rows])


def _flatten_record(record: Record, rules: ColumnRules) -> list[Record]:
    is_nested = not _CONTAINER_TYPES.isdisjoint(map(type, record.fields.values()))
    if not is_nested and not rules.dotted_paths:
        return [record]
    item = {
        column: record.fields[normalize_field_name(column)]
        for column in record.columns
        if column.strip()
    }
    rows = list(_expand_questions(_flatten_structs(item, rules), rules, record))
    flattened = []
    for number, row in enumerate(rows, 1):
        location = f"{record.location}, question {number}" if len(rows) > 1 else record.location
        row = _resolve_paths(row, rules.dotted_paths)
        flattened.append(Record.from_object(row, record.path, location, record.index))
    return flattened


def _flatten_structs(item: _Row, rules: ColumnRules, prefix: str = "") -> _Row:
    row = {}
    for key, value in item.items():
        column = f"{prefix}{key}"
        if rules.is_choices_column(column):
            row[column] = value
        elif isinstance(value, dict) and "path" in value and value.keys() <= {"bytes", "path"}:
            is_addressed = normalize_field_name(f"{column}.path") in rules.dotted_paths
            row[f"{column}.path" if is_addressed else column] = value["path"]
        elif isinstance(value, dict):
            row |= _flatten_structs(value, rules, f"{column}.")
        elif isinstance(value, list) and len(value) == 1 and isinstance(value[0], str):
            is_addressed = normalize_field_name(f"{column}.0") in rules.dotted_paths
            is_media_list = key in _MEDIA_LISTS and not rules.is_mapped(column)
            name = prefix + _MEDIA_LISTS[key] if is_media_list else column
            row.setdefault(f"{column}.0" if is_addressed else name, value[0])
        else:
            row[column] = value
    return row


def _expand_questions(row: _Row, rules: ColumnRules, record: Record) -> Iterator[_Row]:
    """Yield a row for each exchange of a conversation, or each item of a list of questions."""
    lists = {column: value for column, value in row.items() if _is_object_list(value)}
    if rules.find_column("question", [column for column in row if column not in lists]):
        yield row
        return
    for column, items in lists.items():
        parent = {name: value for name, value in row.items() if name != column}
        if _get_role(items[0]) and not rules.has_mapping("question"):
            for exchange in _split_conversation(items, record, column):
                yield parent | exchange
            return
        children = [_flatten_structs(item, rules, f"{column}.") for item in items]
        if rules.find_column("question", [name for child in children for name in child]):
            for item, child in zip(items, children, strict=True):
                # A question's own field overrides its parent's field of the same name.
                inherited = {
                    name: value
                    for name, value in parent.items()
                    if name not in item or rules.is_mapped(name)
                }
                yield from _expand_questions(inherited | child, rules, record)
            return
    yield row


def _is_object_list(value: object) -> TypeGuard[list[_Row]]:
    return isinstance(value, list) and bool(value) and all(isinstance(v, dict) for v in value)


def _get_role(turn: _Row) -> str:
    return str(turn.get("from") or turn.get("role") or "").strip().lower()


def _split_conversation(turns: Sequence[_Row], record: Record, column: str) -> list[_Row]:
    field = normalize_field_name(column)
    exchanges: list[_Row] = []
    media: _Row = {}
    for number, turn in enumerate(turns, 1):
        role = _get_role(turn)
        text, turn_media = _read_turn(turn)
        media |= turn_media
        is_answer_due = bool(exchanges) and "answer" not in exchanges[-1]
        if role in _USER_ROLES and not is_answer_due:
            exchanges.append({"question": text, **media})
        elif role in _ASSISTANT_ROLES and is_answer_due:
            exchanges[-1]["answer"] = text
        elif role != "system":
            expected = "assistant" if is_answer_due else "user"
            cause = f"turn {number} must be from the {expected}, got the role {role!r}"
            raise record.error(field, cause)
    if not exchanges:
        raise record.error(field, "the conversation has no turn from the user")
    return exchanges


def _read_turn(turn: _Row) -> tuple[object, _Row]:
    """Return a turn's text without media placeholders, and the clip that its parts name."""
    content = turn.get("value", turn.get("content"))
    media = {}
    if _is_object_list(content):
        for part in content:
            if clip := next(filter(None, map(part.get, _MEDIA_KEYS)), None):
                media["video"] = clip
        content = "\n".join(str(part["text"]) for part in content if part.get("text"))
    if isinstance(content, str):
        content = _MEDIA_PLACEHOLDER.sub(" ", content).strip()
    return content, media


def _resolve_paths(row: _Row, paths: Sequence[str]) -> _Row:
    """Add a column for each of `paths` that points into a list or into a cell's JSON text."""
    resolved: _Row = {}
    source_columns = set()
    for column, value in row.items():
        prefix = f"{normalize_field_name(column)}."
        for path in paths:
            if path.startswith(prefix):
                source_columns.add(column)
                leaf = _lookup_path(parse_cell(value), path.removeprefix(prefix).split("."))
                resolved |= {} if leaf is None else {path: leaf}
    return {column: row[column] for column in row if column not in source_columns} | resolved


def _lookup_path(value: object, keys: Sequence[str]) -> object:
    """A numeric key indexes a list, and any other key maps over it. Return None if absent."""
    if not keys:
        return value
    if isinstance(value, dict):
        children = {normalize_field_name(str(key)): child for key, child in value.items()}
        return _lookup_path(children.get(keys[0]), keys[1:])
    if not isinstance(value, list):
        return None
    if keys[0].isdecimal():
        return _lookup_path(value[int(keys[0])], keys[1:]) if int(keys[0]) < len(value) else None
    leaves = [_lookup_path(item, keys) for item in value]
    if all(leaf is None for leaf in leaves):
        return None
    return leaves[0] if len(leaves) == 1 else leaves


def _drop_null_structs(records: list[Record]) -> list[Record]:
    """Drop a null struct column such as `span` if other rows have `span.start`."""
    headers = {record.columns for record in records}
    struct_columns = {column.rpartition(".")[0] for header in headers for column in header} - {""}
    for record in records:
        for column in struct_columns.intersection(record.columns):
            if record.fields[normalize_field_name(column)] is None:
                record.columns = tuple(name for name in record.columns if name != column)
    return records
