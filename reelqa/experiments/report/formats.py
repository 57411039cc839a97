"""Render a report for a terminal, Markdown, LaTeX or CSV, escaping user input, and write it."""

import csv
import io
import re
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from reelqa.experiments.report.comparisons import Row
from reelqa.experiments.report.html import to_html
from reelqa.experiments.report.labels import describe_options, list_adjustments, list_warnings
from reelqa.experiments.report.rates import describe_rate_selection
from reelqa.experiments.report.sections import Section
from reelqa.experiments.report.tables import Table, list_picked_rates
from reelqa.tasks import metrics
from reelqa.tasks.intervals import Estimate
from reelqa.util.errors import ReelqaError
from reelqa.util.object_storage import Location
from reelqa.util.outputs import (
    create_marker_detector,
    create_prefix_detector,
    is_stream,
    require_safe_output,
    write_output_file,
)
from reelqa.util.spreadsheets import escape_formula

_MARKDOWN_MARK = "<!-- reelqa report -->"
_LATEX_MARK = "% reelqa report"
# The patterns match the reports of reelqa 0.1, which have no mark.
_DETECTORS = {
    "html": create_marker_detector(b"<title>reelqa report</title>"),
    "markdown": create_prefix_detector(
        _MARKDOWN_MARK.encode(),
        pattern=rb"## .+\n\n### (Mean .+\n\n\| setting \| seeds|Runs without a score\n)",
    ),
    "csv": create_prefix_detector(b"data,setting,seeds,metric,"),
    "latex": create_prefix_detector(
        _LATEX_MARK.encode(),
        pattern=rb"\\begin\{table\}\n.+\n\\caption\{(Mean .+ questions on |Runs without a score)",
    ),
}
_OTHER_METRICS = (
    *(metrics.BALANCED_ACCURACY, metrics.MACRO_F1, metrics.GROUP_MEAN_ACCURACY),
    *(metrics.JUDGED_ACCURACY, metrics.FRAME_HIT_RATE),
)
_ESTIMATE_SUFFIXES = ("", "_low", "_high")
CSV_COLUMNS = (
    *("data", "setting", "seeds", "metric", "score", "score_margin"),
    *("baseline", "offset", "offset_margin", "published"),
    *("parameters", "questions_per_second", "peak_bytes", "failure"),
    *("lowest_seed", "highest_seed", "picked_rate", "other_options", "counts", "warnings"),
    *("majority_baseline", "published_experiment", "published_differences"),
    *("score_low", "score_high", "judge"),
    *(metric.key + suffix for metric in _OTHER_METRICS for suffix in _ESTIMATE_SUFFIXES),
)

_LATEX = str.maketrans(
    {
        **{character: f"\\{character}" for character in "&%$#_{}"},
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        "[": "{[}",
        "]": "{]}",
        "*": "{*}",
        "±": r"$\pm$",
    }
)
_SHRINK_TO_FIT = r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"
_MAX_UNWRAPPED_LENGTH = 60


def _to_single_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+", " ", text)


def _get_alignments(table: Table) -> list[Literal["left", "right"]]:
    indices = range(len(table.columns))
    return ["left" if index < table.text_columns else "right" for index in indices]


def to_terminal(sections: Sequence[Section], *, details: bool = True) -> str:
    import rich.box
    import rich.console
    import rich.table

    width = shutil.get_terminal_size((160, 0)).columns
    text = io.StringIO()
    console = rich.console.Console(
        file=text, width=width, markup=False, emoji=False, color_system=None, force_jupyter=False
    )
    for section in sections:
        console.print(f"\n{_to_single_line(section.title)}")
        for table in section.tables:
            if table.is_detail and not details:
                continue
            grid = rich.table.Table(box=rich.box.SIMPLE_HEAD)
            for column, alignment in zip(table.columns, _get_alignments(table), strict=True):
                grid.add_column(_to_single_line(column), justify=alignment, overflow="fold")
            for row in table.rows:
                grid.add_row(*map(_to_single_line, row))
            console.print(f"\n{table.title}", grid)
            for line in filter(None, [*table.footnotes, table.note]):
                console.print(_to_single_line(line))
    return re.sub(" +\n", "\n", text.getvalue())


def to_markdown(sections: Sequence[Section]) -> str:
    blocks = [_MARKDOWN_MARK]
    for section in sections:
        blocks.append(f"## {_escape_markdown(section.title)}")
        for table in section.tables:
            rule = [
                "---" if alignment == "left" else "---:" for alignment in _get_alignments(table)
            ]
            head, *body = [list(map(_escape_markdown, row)) for row in (table.columns, *table.rows)]
            grid = "\n".join(f"| {' | '.join(row)} |" for row in (head, rule, *body))
            footnotes = "\n".join(f"- {_escape_markdown(footnote)}" for footnote in table.footnotes)
            blocks += [f"### {table.title}", grid, footnotes, _escape_markdown(table.note)]
    return "\n\n".join(filter(None, blocks)) + "\n"


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&$~]", r"\\\g<0>", _to_single_line(text))


def to_latex(sections: Sequence[Section]) -> str:
    """Tables for a document that loads booktabs and graphicx."""
    lines = [_LATEX_MARK]
    for section in sections:
        for table in section.tables:
            lines += _iter_latex_lines(table, section.title)
    return "\n".join(lines)


def _iter_latex_lines(table: Table, section_title: str) -> Iterator[str]:
    caption = " ".join([f"{table.title}.", f"{section_title}.", *table.footnotes, table.note])
    head, *body = [
        " & ".join(map(_escape_latex, row)) + r" \\" for row in (table.columns, *table.rows)
    ]
    yield from (
        r"\begin{table}",
        r"\centering\small",
        rf"\caption{{{_escape_latex(caption.strip())}}}",
    )
    yield from (_SHRINK_TO_FIT, rf"\begin{{tabular}}{{{_format_column_spec(table)}}}")
    yield from (r"\toprule", head, r"\midrule", *body, r"\bottomrule")
    yield from (r"\end{tabular}}", r"\end{table}", "")


def _format_column_spec(table: Table) -> str:
    columns = []
    for index, alignment in enumerate(_get_alignments(table)):
        max_length = max((len(row[index]) for row in table.rows), default=0)
        columns.append(r"p{0.6\linewidth}" if max_length > _MAX_UNWRAPPED_LENGTH else alignment[0])
    return "".join(columns)


def _escape_latex(text: str) -> str:
    escaped = _to_single_line(text).translate(_LATEX)
    return re.sub("-(?=-)", "-{}", escaped)  # TeX would join hyphens into a dash


def to_csv(sections: Sequence[Section]) -> str:
    """One line of plain numbers for each row, and one for each run that has no score."""
    lines = []
    for section in sections:
        lines += [_to_csv_line(row, section) for row in section.rows]
        for run in section.unscored:
            cause = run.failure.cause
            lines.append(
                {"data": run.path.name, "setting": run.heading, "seeds": 0, "failure": cause}
            )
    text = io.StringIO()
    writer = csv.DictWriter(text, CSV_COLUMNS, lineterminator="\n")
    writer.writeheader()
    for line in lines:
        writer.writerow({column: _to_csv_cell(cell) for column, cell in line.items()})
    return text.getvalue()


def _to_csv_line(row: Row, section: Section) -> dict[str, Any]:
    group = row.group
    warnings = list_warnings(group)
    if group.picks_rate:
        warnings.append(describe_rate_selection(group.split))
    estimates = _flatten_estimate("score", row.score)
    for metric in row.scores.keys() & _OTHER_METRICS:
        estimates |= _flatten_estimate(metric.key, row.scores[metric])
    return {
        **estimates,
        "data": section.title,
        "setting": group.label,
        "seeds": len(row.seeds),
        "metric": section.metric.name,
        "score_margin": row.seed_margin,
        "judge": group.judge,
        "baseline": row.baseline.label if row.baseline else None,
        "offset": row.offset.value if row.offset else None,
        "offset_margin": row.offset.margin if row.offset else None,
        "majority_baseline": section.majority_score,
        "published": row.published and row.published.experiment.score,
        "published_experiment": row.published and row.published.describe_experiment(),
        "published_differences": row.published and row.published.describe_differences(),
        "parameters": row.parameters,
        "questions_per_second": row.questions_per_second,
        "peak_bytes": row.peak_bytes,
        "lowest_seed": min(row.seeds),
        "highest_seed": max(row.seeds),
        "picked_rate": " ".join(map(str, list_picked_rates(group))),
        "other_options": ", ".join(describe_options(group.other_options)),
        "counts": "; ".join(list_adjustments(group)),
        "warnings": "; ".join(warnings),
    }


def _flatten_estimate(name: str, estimate: Estimate) -> dict[str, float]:
    values = [estimate.value, *(estimate.bounds or ())]
    return {name + suffix: value for suffix, value in zip(_ESTIMATE_SUFFIXES, values, strict=False)}


def _to_csv_cell(cell: Any) -> Any:
    return escape_formula(_to_single_line(cell)) if isinstance(cell, str) else cell


def write_report_files(
    sections: Sequence[Section],
    paths: Mapping[str, Path],
    store: Location | None = None,
) -> None:
    """Write each format in `paths`, after checking them all. Only a previous report is replaced."""
    inputs = {path for section in sections for path in section.input_paths}
    formats_by_path: dict[Path, str] = {}
    for name, path in paths.items():
        require_safe_output(path, inputs=inputs, is_previous_output=_DETECTORS[name])
        other_name = formats_by_path.setdefault(path.resolve(), name)
        if other_name != name and not is_stream(path):
            raise ReelqaError(f"--{other_name} and --{name} both name {path}")
    renderers = {"markdown": to_markdown, "csv": to_csv, "latex": to_latex}
    for name, path in paths.items():
        text = to_html(sections, store) if name == "html" else renderers[name](sections)
        with write_output_file(
            path, inputs=inputs, is_previous_output=_DETECTORS[name]
        ) as temporary:
            temporary.write_text(text, "utf-8", errors="backslashreplace")
