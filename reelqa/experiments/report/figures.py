"""A report's plots, as SVG. Plots without data are omitted."""

import io
import textwrap
from collections.abc import Iterator
from typing import Any

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from reelqa.experiments.report.comparisons import Row
from reelqa.experiments.report.sections import Section

_STYLE: Any = {
    "text.parse_math": False,  # labels contain user input
    "font.size": 9,
    "svg.hashsalt": "reelqa",
    "axes.spines.top": False,
    "axes.spines.right": False,
}
_BASE_COLOUR = "#33506e"
_ACCENT_COLOUR = "#c2410c"
_COLOUR_COUNT = 10
_DASHES = ("-", "--", ":", "-.")
_MAX_CURVE_COUNT = _COLOUR_COUNT * len(_DASHES)
_MAX_ROW_COUNT = 200
_LABEL_CHARACTERS = 64


def render_figures(section: Section) -> Iterator[tuple[str, bytes]]:
    """Yield (title, SVG)."""
    for title, draw in (("Scores", _plot_scores), ("Learning curves", _plot_curves)):
        svg = io.BytesIO()
        with mpl.rc_context(_STYLE):
            figure = draw(section)
            if figure is None:
                continue
            figure.savefig(svg, format="svg", metadata={"Date": None})
        yield title, svg.getvalue()


def _plot_scores(section: Section) -> Figure | None:
    rows = section.rows
    if not 1 < len(rows) <= _MAX_ROW_COUNT:
        return None
    labels = [_wrap_label(row) for row in rows]
    row_inches = 0.12 + 0.15 * max(label.count("\n") + 1 for label in labels)
    figure = Figure(figsize=(11, 1.1 + row_inches * len(rows)), layout="constrained")
    has_offsets = any(row.offset for row in rows)
    panels = figure.subplots(1, 1 + has_offsets, sharey=True, squeeze=False)[0]
    scores = panels[0]
    for index, row in enumerate(rows):
        heights = [index] * len(row.seeds)
        scores.plot(row.seeds, heights, "o", color=_BASE_COLOUR, alpha=0.3, markersize=5)
        scores.plot(
            row.score.value, index, "|", color=_BASE_COLOUR, markersize=13, markeredgewidth=2
        )
        if row.score.bounds:
            scores.plot(row.score.bounds, [index, index], color=_BASE_COLOUR, linewidth=1.2)
    scores.set_yticks(range(len(rows)), labels)
    scores.set_ylim(len(rows) - 0.5, -0.5)
    scores.set_xlabel(f"{section.metric.name}: each seed, and their mean with its 95% interval")
    if section.majority_score is not None:
        scores.axvline(
            section.majority_score, color="#999", linestyle=":", label="majority baseline"
        )
        figure.legend(loc="outside upper center", frameon=False)
    if has_offsets:
        _draw_offsets(panels[1], rows)
    for panel in panels:
        panel.grid(axis="y", color="#eee")
    return figure


def _draw_offsets(axes: Axes, rows: list[Row]) -> None:
    for index, row in enumerate(rows):
        if row.offset:
            colour = _ACCENT_COLOUR if row.offset.excludes_zero else _BASE_COLOUR
            face = "white" if row.offset.margin is None else colour
            style: dict[str, Any] = {"color": colour, "markerfacecolor": face, "markersize": 4}
            axes.errorbar(row.offset.value, index, xerr=row.offset.margin, fmt="o", **style)
    axes.axvline(0, color="#999", linewidth=1)
    axes.set_xlabel("offset from the baseline, with its 95% interval")


def _plot_curves(section: Section) -> Figure | None:
    rows = [row for row in section.rows if _get_histories(row)]
    if not 0 < len(rows) <= _MAX_CURVE_COUNT:
        return None
    labels = [_wrap_label(row) for row in rows]
    legend_lines = sum(label.count("\n") + 1 for label in labels) / 2
    figure = Figure(figsize=(11, 3.4 + 0.19 * legend_lines), layout="constrained")
    losses, scores = figure.subplots(1, 2)
    metric = section.metric
    handles = []
    for index, row in enumerate(rows):
        style = {
            "color": f"C{index % _COLOUR_COUNT}",
            "linestyle": _DASHES[index // _COLOUR_COUNT],
            "linewidth": 1,
        }
        for history in _get_histories(row):
            epochs = [point["epoch"] for point in history]
            (line,) = losses.plot(epochs, [point["loss"] for point in history], **style)
            scores.plot(epochs, [metric.scale * point[metric.key] for point in history], **style)
        handles.append(line)
    losses.set(xlabel="epoch", ylabel="training loss")
    scores.set(xlabel="epoch", ylabel=f"validation {metric.name}")
    figure.legend(handles, labels, loc="outside lower center", ncols=2, frameon=False, fontsize=8)
    return figure


def _get_histories(row: Row) -> list[list[dict[str, float]]]:
    """Return the histories with at least two points."""
    histories = [run.record.history for run in row.group.runs]
    return [history for history in histories if len(history) > 1 and row.metric.key in history[0]]


def _wrap_label(row: Row) -> str:
    return textwrap.fill(row.group.label, _LABEL_CHARACTERS, break_on_hyphens=False)
