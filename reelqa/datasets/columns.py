"""Map a custom table's columns to the fields of a question."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from reelqa.datasets.rows import normalize_field_name
from reelqa.util.component_options import split_pair
from reelqa.util.errors import ReelqaError, get_by_name

_UNIT = (
    "(time|timestamp)?(in)?(s|secs?|seconds?|h?h?mm?ss?|ms|milliseconds|frames?"
    "|msecs?|mins?|minutes?|minsec|h|hrs?|hours?|hh?mm)?"
)
_MEDIA = "(clip|video|vid|image|img|gif|file)"
# Each field's recognized headings, in lower case and without spaces or punctuation.
_HEADING_PATTERNS = {
    "clip": f"{_MEDIA}(file)?(name|id|path)?|path",
    "question": "questions?|q|questiontext|query|prompt",
    "answer": "(correct|right|gt|gold)?(answer|ans)(text|key|letter)?|correct(option|choice)?"
    "|label|gt|groundtruth|solution",
    "answer_index": "(answer|ans|label|correct(answer|option|choice)?)(index|idx)",
    "choices": "(answer)?(choices|options)|candidates",
    "start": f"(t|ts|time|clip|span|segment)?(start|begin|from|onset){_UNIT}|t0",
    "end": f"(t|ts|time|clip|span|segment)?(end|stop|to|until|finish){_UNIT}|t1",
    "span": f"((time)?(span|range|window)|interval|ts|timestamps?){_UNIT}",
    "id": "id|questionid|qid|quid",
    "type": "(question|q|task)?(type|category)",
    "split": "split",
    "group": "(group|source|subject|speaker)(video)?(id|name)?",
    "frame_times": "frametimes",
}
_CHOICE_COLUMN = re.compile(
    r"(choice|option|opt|candidate|alternative|answer|ans|a(?=[0-9])|c(?=[0-9])|)([0-9]{1,3}|[a-p])"
)
# An unassigned column with one of these words is an error: ignoring it would alter the question.
_MAY_BE_SPAN = re.compile(
    r"\b(start\w*|begin\w*|end\w*|stop|from|until|onset|offset|times?|timestamps?|timecodes?|spans?"
    r"|intervals?|windows?|segments?|moments?|frames?|secs?|seconds?|t ?([0-2]|min|max)|periods?)\b"
    r"|^(in|out|t|st|et)$"
)
_MAY_BE_CHOICE = re.compile(
    r"\b(choice\w*|option\w*|opts?|candidates?|alternatives?|distractors?|foils?|wrong|incorrect"
    r"|answers)\b|^[b-h]$"
)
_TOTAL_COLUMN = re.compile(
    r"(num|number|n|total)( of)? \w+s|(total|run) time|\w+ (count|rate)|(duration|length)\b.*"
    r"|(video|clip) (duration|length)\b.*|frames per second"
)


@dataclass(frozen=True)
class ColumnMapping:
    """The columns of one file, each named as in `Record.fields`."""

    fields: Mapping[str, str]
    """The column of each field that the file has."""
    other_clip_columns: Sequence[str]
    """Other columns that name the clip, which must agree with the first."""
    choices: Sequence[str]
    """The columns that hold one choice each."""
    unused_headings: Sequence[str]
    """The headings of the unassigned columns, as the file spells them."""


class ColumnRules:
    """The recognized headings, and the overrides from --columns."""

    def __init__(self, pairs: Iterable[str] = (), *, infers_group: bool = True) -> None:
        self._infers_group = infers_group
        self._columns_by_field: dict[str, str] = {}
        self._ignored: list[str] = []
        for pair in pairs:
            field, columns = split_pair(pair, "--columns", "FIELD=COLUMN")
            field = normalize_field_name(field)
            get_by_name({**_HEADING_PATTERNS, "ignore": ""}, field, "field of --columns")
            if field == "ignore":
                self._ignored += [normalize_field_name(columns), *_split_column_list(columns)]
            elif field in self._columns_by_field:
                raise ReelqaError(f"--columns gives {field} twice")
            else:
                self._columns_by_field[field] = columns

        listed_choices = _split_column_list(self._columns_by_field.get("choices", ""))
        self._mapped_columns = {
            *map(normalize_field_name, self._columns_by_field.values()),
            *listed_choices,
        }
        self.dotted_paths = sorted(name for name in self._mapped_columns if "." in name)
        """The columns in --columns that may be paths into a nested value."""

    def is_mapped(self, column: str) -> bool:
        return normalize_field_name(column) in self._mapped_columns

    def has_mapping(self, field: str) -> bool:
        return field in self._columns_by_field

    def is_choices_column(self, column: str) -> bool:
        if "choices" in self._columns_by_field:
            return normalize_field_name(column) == normalize_field_name(
                self._columns_by_field["choices"]
            )
        return _infer_field(_get_leaf(column)) == "choices"

    def find_column(self, field: str, header: Sequence[str]) -> str | None:
        """Return the least nested column of `field`, or the root column of its dotted path."""
        if field in self._columns_by_field:
            path = f"{normalize_field_name(self._columns_by_field[field])}."
            columns = [
                column for column in header if path.startswith(f"{normalize_field_name(column)}.")
            ]
        else:
            columns = [column for column in header if _infer_field(column) == field]
            columns = columns or [c for c in header if _infer_field(_get_leaf(c)) == field]
        return min(columns, key=lambda column: column.count("."), default=None)

    def find_missing_columns(self, header: Sequence[str]) -> list[str]:
        """Return the required columns that `header` lacks."""
        missing = [field for field in ("clip", "question") if not self.find_column(field, header)]
        return [self._columns_by_field.get(field, field) for field in missing]

    def _strip_parent_paths(self, headings: Mapping[str, str]) -> dict[str, str]:
        """Remove the question's parent path: with `data.question`, `data.answer` is `answer`."""
        header = list(headings.values())
        question_column = self.find_column("question", header) or ""
        clip_column = self.find_column("clip", header)
        is_question_struct = _infer_field(question_column) == "question"  # as in question.text
        parents = [] if is_question_struct else question_column.split(".")[:-1]
        shortened = {}
        for name, column in headings.items():
            keys = column.split(".")
            for parent in parents:
                if len(keys) == 1 or keys[0] != parent:
                    break
                del keys[0]
            is_nested_clip = column == clip_column and _infer_field(column) != "clip"
            shortened[name] = keys[-1] if is_nested_clip else ".".join(keys)
        return shortened

    def assign_columns(
        self, header: Iterable[str], path: Path, *, needs_answers: bool
    ) -> ColumnMapping:
        """Assign each column of `header` to a field, and reject those that are ambiguous."""
        headings = {
            normalize_field_name(column): column.strip() for column in header if column.strip()
        }
        fields, choices = self._resolve_mapped_columns(headings, path, needs_answers)
        ignored_prefixes = tuple(f"{name}." for name in self._ignored)
        ignored = [name for name in headings if f"{name}.".startswith(ignored_prefixes)]
        assigned = {*fields.values(), *choices, *ignored}
        shortened = self._strip_parent_paths(headings)
        unassigned = {name: column for name, column in shortened.items() if name not in assigned}

        other_clips: list[str] = []
        for field, names in _group_by_field(unassigned).items():
            if field in fields or (field == "choices" and choices):
                continue
            if field == "group" and not self._infers_group:
                continue
            fields[field] = _select_column(field, names, headings, path)
            if field == "clip" and fields[field] != "clip":
                other_clips = [name for name in names if name != fields[field]]
        assigned |= {*fields.values(), *other_clips}
        unassigned = {name: column for name, column in unassigned.items() if name not in assigned}

        if not choices and "choices" not in fields:
            choices = _find_choice_columns(unassigned)
        if "a" in unassigned and not choices and "answer" not in fields:  # as in Q and A
            fields["answer"] = "a"
        assigned |= {*fields.values(), *choices}
        unused = {
            headings[name]: column for name, column in unassigned.items() if name not in assigned
        }
        _reject_ambiguous_columns(unused, path, has_choices=bool(choices) or "choices" in fields)
        _require_whole_span(fields, headings, path)
        return ColumnMapping(fields, other_clips, choices, list(unused))

    def _resolve_mapped_columns(
        self, headings: Mapping[str, str], path: Path, needs_answers: bool
    ) -> tuple[dict[str, str], list[str]]:
        fields = {}
        choices: list[str] = []
        for field, columns in self._columns_by_field.items():
            if normalize_field_name(columns) in headings:
                fields[field] = normalize_field_name(columns)
            elif field == "choices" and {*_split_column_list(columns)} <= headings.keys():
                choices = _split_column_list(columns)
            elif needs_answers or not field.startswith("answer"):
                raise ReelqaError(
                    f"--columns gives {field}={columns}, but {path} has only the columns "
                    + ", ".join(headings.values())
                )
        return fields, choices


def _split_column_list(columns: str) -> list[str]:
    return [normalize_field_name(column) for column in columns.split(",")]


def _compact_heading(column: str) -> str:
    return re.sub(r"[\W_]", "", column.lower())


def normalize_heading(column: str) -> str:
    """Split a heading into lower-case words: "StartTime_2 (s)" becomes "start time 2 s"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z0-9])", " ", column)
    return " ".join(re.findall(r"[^\W_]+", spaced.lower()))


def _get_leaf(column: str) -> str:
    return column.rpartition(".")[2]


@lru_cache(1024)
def _infer_field(column: str) -> str | None:
    squashed = _compact_heading(column)
    return next(
        (f for f, pattern in _HEADING_PATTERNS.items() if re.fullmatch(pattern, squashed)), None
    )


def _group_by_field(unassigned: Mapping[str, str]) -> dict[str, list[str]]:
    names_by_field = defaultdict(list)
    for name, column in unassigned.items():
        if field := _infer_field(column):
            names_by_field[field].append(name)
    return names_by_field


def _select_column(
    field: str, names: Sequence[str], headings: Mapping[str, str], path: Path
) -> str:
    if field in names:
        return field
    if field == "clip":  # a path distinguishes clips that share a name
        return max(sorted(names), key=lambda name: "path" in name)
    if len(names) > 1 and field not in ("id", "type"):
        first, second = (headings[name] for name in names[:2])
        raise ReelqaError(
            f"{path}: both {first!r} and {second!r} could be the {field}; "
            f"choose with --columns {field}=COLUMN"
        )
    return min(names)


def _find_choice_columns(unassigned: Mapping[str, str]) -> list[str]:
    """Return the longest consecutive series of columns, such as a0, a1, a2 or A, B, C."""
    series: dict[tuple[str, bool], dict[int, str]] = defaultdict(dict)
    for name, column in unassigned.items():
        if match := _CHOICE_COLUMN.fullmatch(_compact_heading(column)):
            prefix, label = match.groups()
            index = int(label) if label.isdigit() else ord(label) - ord("a")
            series[prefix, label.isdigit()][index] = name
    longest: list[str] = []
    for (_, numbered), names in series.items():
        index = 1 if numbered and 0 not in names else 0
        run = []
        while index in names:
            run.append(names[index])
            index += 1
        longest = max(longest, run, key=len)
    return longest if len(longest) > 1 else []


def _find_numbered_columns(columns: Sequence[str]) -> set[str]:
    """Return the columns that differ only in a final number or letter, as reply1 and reply2 do."""
    columns_by_stem = defaultdict(list)
    for column in columns:
        if match := re.fullmatch(r"(.+) (?:[0-9]{1,2}|[a-e])", normalize_heading(column)):
            columns_by_stem[match[1]].append(column)
    return {column for series in columns_by_stem.values() if len(series) > 1 for column in series}


def _reject_ambiguous_columns(unused: Mapping[str, str], path: Path, *, has_choices: bool) -> None:
    """`unused` maps each heading to its shortened path."""
    problems = []
    numbered_columns = set() if has_choices else _find_numbered_columns(list(unused.values()))
    for heading, column in unused.items():
        words = normalize_heading(column)
        is_total = any(map(_TOTAL_COLUMN.fullmatch, (words, normalize_heading(_get_leaf(column)))))
        if is_total or _infer_field(column) in ("answer", "answer_index"):
            continue
        choice_match = _CHOICE_COLUMN.fullmatch(_compact_heading(column))
        may_be_choice = _MAY_BE_CHOICE.search(words) or (choice_match and choice_match[1])
        if may_be_choice or column in numbered_columns:
            problems.append(f"{heading!r} may be a choice (--columns choices=COLUMN,COLUMN,...)")
        elif _MAY_BE_SPAN.search(words) or _infer_field(column) in ("start", "end", "span"):
            problems.append(f"{heading!r} may be a span (--columns start=COLUMN end=COLUMN)")
    if problems:
        raise ReelqaError(
            f"{path}: the column {'; the column '.join(problems)}. Map each one, or exclude "
            "it with --columns ignore=COLUMN"
        )


def _require_whole_span(fields: Mapping[str, str], headings: Mapping[str, str], path: Path) -> None:
    present = [field for field in ("start", "end", "span") if field in fields]
    if present not in ([], ["span"], ["start", "end"]):
        columns = " and ".join(repr(headings[fields[field]]) for field in present)
        raise ReelqaError(
            f"{path} has {columns}, but a span is either a start and an end, or one column such "
            "as 1.5-4. Use --columns start=COLUMN end=COLUMN, or --columns ignore=COLUMN"
        )
