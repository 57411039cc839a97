"""The tables that break accuracy down by class, question type and stream."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from reelqa.experiments.report.baselines import BaselineIndex
from reelqa.experiments.report.groups import RunGroup
from reelqa.experiments.report.labels import BASELINE_FUSION, Footnotes
from reelqa.experiments.report.tables import Table

_MAX_TYPE_COUNT = 12
_EXAMPLE_COUNT = 3


class BreakdownBuilder:
    def __init__(
        self, groups: Sequence[RunGroup], index: BaselineIndex, footnotes: Footnotes
    ) -> None:
        self._groups = groups
        self._index = index
        self._footnotes = footnotes
        self._questions = groups[0].load_columns()

    def build_tables(self) -> list[Table]:
        return [self._build_class_table(), *self._iter_type_tables(), *self._build_stream_tables()]

    def _build_class_table(self) -> Table:
        lines = [
            {
                "setting": self._footnotes.format_label(group),
                "class": name,
                "questions": f"{values['questions']:,}",
                "precision": f"{100 * values['precision']:.1f}",
                "recall": f"{100 * values['recall']:.1f}",
                "F1": f"{100 * values['f1']:.1f}",
            }
            for group in self._groups
            if group.class_labels
            for name, values in group.class_labels.describe_classes().items()
        ]
        has_seeds = any(len(group.members) > 1 for group in self._groups)
        note = "The answers of all seeds are counted together." if has_seeds else ""
        return Table.from_lines("Each class", lines, note, text_columns=2, is_detail=True)

    def _iter_type_tables(self) -> Iterator[Table]:
        types = {"type": self._questions["groups"]}
        first_words = [re.findall(r"\w+", text.lower())[:1] for text in self._questions["question"]]
        if first_words != types["type"]:
            types["first word"] = first_words
        all_choices = (group.load_columns().get("choices") for group in self._groups)
        choice_lists: list[list[str]] = next(filter(None, all_choices), [])
        types["number of choices"] = [[f"{len(choices)} choices"] for choices in choice_lists]
        for category, names_by_question in types.items():
            indices = defaultdict(list)
            for index, names in enumerate(names_by_question):
                for name in names:
                    indices[name].append(index)
            if len(indices) > 1:
                yield self._build_type_table(category, indices)

    def _build_type_table(self, category: str, indices: Mapping[str, list[int]]) -> Table:
        names = sorted(indices, key=lambda name: (-len(indices[name]), name))[:_MAX_TYPE_COUNT]
        columns = ["setting", *(f"{name} ({len(indices[name]):,})" for name in names)]
        rows = []
        for group in self._groups:
            marks = group.get_marks().mean(0)
            cells = [_format_percent(marks[indices[name]]) for name in names]
            rows.append([self._footnotes.format_label(group), *cells])
        is_truncated = len(indices) > len(names)
        note = f"The {len(names)} commonest of {len(indices):,}." if is_truncated else ""
        title = f"Accuracy by {category}"
        return Table(title, columns, rows, note, footnotes=self._footnotes.lines, is_detail=True)

    def _build_stream_tables(self) -> list[Table]:
        summary = Table(
            "What each stream knows",
            ["setting", "stream", "judged by", "accuracy", "only it is right, %"],
            [],
            "A stream is right about a question if it is in most seeds. A vote is its share of a "
            "joint model's scores.",
            text_columns=3,
            footnotes=self._footnotes.lines,
            is_detail=True,
        )
        title = "Questions that only one stream gets right"
        columns = ["setting", "stream", "clip", "id", "question"]
        examples = Table(title, columns, [], text_columns=5, is_detail=True)
        for group in self._groups:
            if group.options.get("fusion") != BASELINE_FUSION or group.options["blind"]:
                continue
            source, marks = self._get_stream_marks(group)
            if len(group.options["streams"]) < 2 or len(marks) < 2:
                continue
            label = self._footnotes.format_label(group)
            if blind := self._index.find_variant(group, blind=True):
                accuracy = _format_percent(blind.get_marks())
                summary.rows.append([label, "none (blind)", "its own run", accuracy, ""])
            is_correct = {stream: values.mean(0) > 0.5 for stream, values in marks.items()}
            has_one_correct = sum(is_correct.values()) == 1
            for stream in marks:
                mask = is_correct[stream] & has_one_correct
                share = f"{_format_percent(mask)} ({mask.sum():,})"
                summary.rows.append([label, stream, source, _format_percent(marks[stream]), share])
                examples.rows += [[group.label, stream, *x] for x in self._select_examples(mask)]
        return [summary, examples]

    def _get_stream_marks(self, group: RunGroup) -> tuple[str, dict[str, np.ndarray]]:
        """Use single-stream runs if every stream has one, or else the streams' votes."""
        streams = group.options["streams"]
        variants = {name: self._index.find_variant(group, streams=[name]) for name in streams}
        marks = {name: variant.get_marks() for name, variant in variants.items() if variant}
        if len(marks) == len(streams):
            return "its own run", marks
        return "its vote", {name: group.get_marks(name) for name in group.members[0].marks if name}

    def _select_examples(self, mask: np.ndarray) -> list[list[str]]:
        """Return the first questions in `mask` that have distinct texts."""
        by_text: dict[str, list[str]] = {}
        for index in np.flatnonzero(mask):
            cells = [self._questions[column][index] for column in ("clip", "id", "question")]
            by_text.setdefault(cells[-1], cells)
            if len(by_text) == _EXAMPLE_COUNT:
                break
        return list(by_text.values())


def _format_percent(marks: np.ndarray) -> str:
    return f"{100 * marks.mean():.1f}"
