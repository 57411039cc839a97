"""Group the runs that differ only in their seed into the rows of a report."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from reelqa.datasets.classes import MAX_CLASS_COUNT
from reelqa.experiments.grouping import group_by_identity
from reelqa.experiments.report.scored_runs import (
    PROBE_MODEL,
    ScoredRun,
    UnscoredRun,
    get_heading,
    remove_duplicates,
)
from reelqa.runs.identity import get_identity
from reelqa.runs.record import RunRecord
from reelqa.runs.run import Run
from reelqa.tasks.classes import ClassLabels
from reelqa.util.files import hash_json

HASH_LENGTH = 6
_STREAM_MODEL_OPTIONS = ("fusion", "streams", "text")


@dataclass(eq=False)
class RunGroup:
    """The runs that differ only in their seed: one row of a table."""

    members: list[ScoredRun]
    qualifiers: list[str] = field(default_factory=list)
    """What distinguishes its label from those of groups with a similar heading."""
    other_options: dict[str, Any] = field(default_factory=dict)
    """Its remaining differences from other groups."""
    _columns: dict[int, dict[str, Any]] = field(default_factory=dict)

    @property
    def runs(self) -> list[Run]:
        return [run for member in self.members for run in member.runs]

    @property
    def split(self) -> str:
        return self.members[0].split

    @property
    def fold_count(self) -> int | None:
        return self.record.settings.get("folds")

    @property
    def is_probe(self) -> bool:
        return self.record.settings.get("model") == PROBE_MODEL

    @property
    def record(self) -> RunRecord:
        return self.members[0].run.record

    @property
    def heading(self) -> str:
        return get_heading(self.record)

    @property
    def label(self) -> str:
        label = (
            f"{self.heading} ({', '.join(self.qualifiers)})" if self.qualifiers else self.heading
        )
        return f"{label}, gold spans" if self.has_gold_spans else label

    @property
    def has_gold_spans(self) -> bool:
        return any(member.scores.get("gold_spans") for member in self.members)

    @property
    def has_seeds(self) -> bool:
        return "seed" in self.record.settings

    @property
    def picks_rate(self) -> bool:
        return any(member.picks_rate for member in self.members)

    @cached_property
    def options(self) -> dict[str, Any]:
        """The displayable part of its identity: options, and a hash of each stream's data."""
        options: dict[str, Any] = {}
        for run in (member.run for member in self.members):
            for name, value in get_identity(run.record).items():
                if name.endswith(" data"):
                    scored_data = self.members[0].data.get(name.removesuffix(" data"))
                    options[name] = hash_json([value, scored_data])[:HASH_LENGTH]
                elif name != "seed" and name in run.record.settings:
                    options[name] = run.record.settings[name]
        if sample_size := self.record.samples.get(self.split):
            options["sample"] = sample_size
        for name in _STREAM_MODEL_OPTIONS if self.record.is_fine_tuned else ():
            options.pop(name, None)
        return options

    @cached_property
    def overrides(self) -> set[str]:
        """The names of the options that are not at their defaults."""
        return {name for run in self.runs for name in run.record.departures} & self.options.keys()

    def load_columns(self, index: int = 0) -> dict[str, Any]:
        """Return the columns of one member's result."""
        if index not in self._columns:
            self._columns[index] = self.members[index].load_columns()
        return self._columns[index]

    def get_marks(self, stream: str = "") -> np.ndarray:
        """Return the (seeds, questions) marks of the whole model, or of one stream."""
        return np.array([member.marks[stream] for member in self.members])

    def get_column(self, name: str) -> np.ndarray | None:
        """Return a (seeds, questions) column, unless a seed lacks it."""
        columns = [member.columns[name] for member in self.members if name in member.columns]
        return np.array(columns) if len(columns) == len(self.members) else None

    @cached_property
    def judge(self) -> str | None:
        """The model that judged every seed."""
        judges = {member.scores.get("judge") for member in self.members}
        return judges.pop() if len(judges) == 1 else None

    @cached_property
    def class_labels(self) -> ClassLabels | None:
        """None unless the answers are two or more of a few classes."""
        predicted = self.get_column("predicted_class")
        if predicted is None:
            return None
        columns = self.load_columns()
        labels = ClassLabels.from_keys(
            columns["answer_class"], predicted.tolist(), columns["answer"]
        )
        return labels if 1 < len(labels.names) <= MAX_CLASS_COUNT else None

    def diff_options(self, other: "RunGroup") -> set[str]:
        """Return the options that both groups have, with different values."""
        shared_names = self.options.keys() & other.options.keys()
        return {name for name in shared_names if self.options[name] != other.options[name]}


def group_runs(runs: Iterable[ScoredRun]) -> tuple[list[list[RunGroup]], list[UnscoredRun]]:
    """Return the groups for each distinct set of questions, and the runs that duplicate another."""
    records_by_data: dict[tuple[str, str], dict[ScoredRun, RunRecord]] = defaultdict(dict)
    for scored in runs:
        record = scored.run.record
        records_by_data[record.settings["dataset"], hash_json(scored.data)][scored] = record
    groups_by_questions = defaultdict(list)
    all_duplicates = []
    for (dataset, _), records in records_by_data.items():
        for candidates in group_by_identity(records, ignore=("seed",)):
            members, duplicates = remove_duplicates(candidates, "seed")
            all_duplicates += duplicates
            groups_by_questions[dataset, members[0].data["questions"]].append(RunGroup(members))
    return list(groups_by_questions.values()), all_duplicates
