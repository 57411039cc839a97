"""Render a report as one self-contained HTML page, with confusions, errors and disagreements."""

import base64
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reelqa.experiments.report.comparisons import Row
from reelqa.experiments.report.groups import RunGroup
from reelqa.experiments.report.sections import Section
from reelqa.experiments.report.tables import Table
from reelqa.util.object_storage import Location

_MAX_INSPECTED_ROW_COUNT = 3
_MAX_ERROR_COUNT = 12
_MAX_DISAGREEMENTS_PER_ROW = 8


def to_html(sections: Sequence[Section], store: Location | None = None) -> str:
    """`store` is the current path of the runs' store, if it has moved."""
    import jinja2

    from reelqa.experiments.report.figures import render_figures
    from reelqa.experiments.report.frames import ThumbnailLoader

    loader = ThumbnailLoader(store)

    def build_gallery(group: RunGroup, section: Section) -> list[tuple[WrongAnswer, object]]:
        groups = [group, *(row.group for row in section.rows)]
        return [
            (error, loader.load(error.clip, error.span, error.frame_times, groups))
            for error in find_confident_errors(group)
        ]

    def build_context(section: Section) -> dict[str, Any]:
        groups = select_inspected_groups(section)
        galleries = [(group, build_gallery(group, section)) for group in groups]
        return {
            "section": section,
            "figures": list(render_figures(section)),
            "confusions": list(filter(None, map(build_confusion_matrix, groups))),
            "galleries": [(group, errors) for group, errors in galleries if errors],
            "disagreements": build_disagreement_table(section),
        }

    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
    environment.filters["answer"] = _format_answer
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    return template.render(sections=list(map(build_context, sections)))


def select_inspected_groups(section: Section) -> list[RunGroup]:
    """Return the rows whose errors are shown: the best, any imported ones, and the next best."""
    if section.metric.is_error:
        return []
    groups = [row.group for row in _rank_rows(section) if "answer" in row.group.load_columns()]
    others = sorted(groups[1:], key=lambda group: group.record.kind != "imported")
    return [*groups[:1], *others][:_MAX_INSPECTED_ROW_COUNT]


class ConfusionMatrix(NamedTuple):
    group: RunGroup
    columns: list[str]
    """The predicted classes."""
    rows: list[tuple[str, list[int]]]
    """Each right answer's class, and its counts over all seeds."""


def build_confusion_matrix(group: RunGroup) -> ConfusionMatrix | None:
    labels = group.class_labels
    if labels is None:
        return None
    counts = labels.count_confusions()
    columns = [*labels.names, "(other)"] if counts[:, -1].any() else labels.names
    rows = zip(labels.names, counts[:, : len(columns)].tolist(), strict=True)
    return ConfusionMatrix(group, columns, list(rows))


@dataclass(frozen=True)
class WrongAnswer:
    id: str
    clip: str
    span: tuple[float, float] | None
    question: str
    choices: list[str]
    answer: object
    prediction: object
    confidence: float | None
    votes: dict[str, object]
    frame_times: tuple[float, ...]
    """Empty unless the run recorded which frames the model saw."""

    @classmethod
    def from_columns(cls, columns: dict[str, Any], index: int) -> "WrongAnswer":
        names = ("id", "clip", "question", "choices", "answer", "confidence")
        span = columns["span"][index]
        return cls(
            **{name: columns[name][index] for name in names},
            span=(span[0], span[1]) if span else None,
            prediction=columns["shown"][index],
            votes={stream: votes[index] for stream, votes in columns["votes"].items()},
            frame_times=tuple(columns["frame_times"][index]) if "frame_times" in columns else (),
        )


def find_confident_errors(group: RunGroup) -> list[WrongAnswer]:
    """Use the first seed. Without confidences, take each clip's first error before its second."""
    columns = group.load_columns()
    error_counts = Counter[str]()
    sort_keys = {}
    for index in np.flatnonzero(group.get_marks()[0] == 0).tolist():
        clip = columns["clip"][index]
        error_counts[clip] += 1
        sort_keys[index] = -(columns["confidence"][index] or 0), error_counts[clip]
    indices = sorted(sort_keys, key=sort_keys.__getitem__)[:_MAX_ERROR_COUNT]
    return [WrongAnswer.from_columns(columns, index) for index in indices]


def build_disagreement_table(section: Section) -> Table | None:
    """Compare the best row that has a baseline with that baseline, or else the best two rows."""
    rows = _rank_rows(section)
    if len(rows) < 2:
        return None
    pairs = [(row.group, row.baseline) for row in rows if row.baseline]
    first, second = pairs[0] if pairs else (rows[0].group, rows[1].group)
    lead = section.metric.sign * (first.get_marks().mean(0) - second.get_marks().mean(0))
    # Seeds differ at random, so a question counts only if the lead is over half a mark.
    wins = {"A": np.flatnonzero(lead > 0.5), "B": np.flatnonzero(lead < -0.5)}
    clips = first.load_columns()["clip"]
    lines = []
    for winner, indices in wins.items():
        index_by_clip: dict[str, int] = {}
        for index in indices[np.argsort(-abs(lead[indices]), kind="stable")]:
            index_by_clip.setdefault(clips[index], index)
        for index in list(index_by_clip.values())[:_MAX_DISAGREEMENTS_PER_ROW]:
            lines.append({"better": winner, **_describe_disagreement(index, first, second)})
    if not lines:
        return None
    note = (
        f"A is {first.label}, and B is {second.label}. Over their seeds, A does clearly better on "
        f"{len(wins['A']):,} questions and B on {len(wins['B']):,}. The clearest are shown, one "
        "for each clip."
    )
    return Table.from_lines("Where two rows disagree", lines, note, text_columns=len(lines[0]))


def _describe_disagreement(index: int, first: RunGroup, second: RunGroup) -> dict[str, str]:
    columns = first.load_columns()
    answers = columns.get("answer") or second.load_columns().get("answer")
    return {
        "clip": columns["clip"][index],
        "question": columns["question"][index],
        "answer": _format_answer(answers[index]) if answers else "",
        "A says": _get_typical_prediction(first, index),
        "B says": _get_typical_prediction(second, index),
    }


def _get_typical_prediction(group: RunGroup, index: int) -> str:
    """Use the seed whose mark is nearest to the group's mean on this question."""
    marks = group.get_marks()[:, index]
    predictions = group.load_columns(int(abs(marks - marks.mean()).argmin())).get("shown")
    return _format_answer(predictions[index]) if predictions else ""


def _rank_rows(section: Section) -> list[Row]:
    """Best first. Blind rows come last, since their errors are unrelated to the frames."""
    sign = section.metric.sign
    return sorted(
        section.rows,
        key=lambda row: (bool(row.group.options.get("blind")), -sign * row.score.value),
    )


def _format_answer(answer: object) -> str:
    if isinstance(answer, list):  # a box
        return ", ".join(f"{edge:.0f}" for edge in answer)
    return "no answer" if answer is None else str(answer)
