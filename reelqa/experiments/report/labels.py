"""Label the rows of a table, and attach their counts and warnings as footnotes.

A label holds the options that the user set, and those that distinguish the row from rows of the
same model or operator. Every other difference, such as one model's defaults against another's,
goes into the row's `other_options`.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from reelqa.experiments.adjustments import describe_adjustments
from reelqa.experiments.report.groups import HASH_LENGTH, RunGroup
from reelqa.experiments.report.rates import RATE
from reelqa.models import MODELS
from reelqa.runs.identity import get_identity
from reelqa.runs.options import COMPONENT_ROLES
from reelqa.runs.train_options import TrainOptions
from reelqa.tasks.metrics import describe_protocol, describe_token_usage
from reelqa.util.files import hash_json

BASELINE_FUSION = TrainOptions.fusion

_HEADING_OPTIONS = ("model", "fusion", "streams", "text", "blind")
_MAX_VALUE_LENGTH = 40


class _OptionValues:
    """The values that each option has in some groups."""

    def __init__(self, groups: Sequence[RunGroup]) -> None:
        self._distinct: dict[str, list[Any]] = defaultdict(list)
        self._overridden: dict[str, list[Any]] = defaultdict(list)
        self._counts: Counter[str] = Counter()
        self._group_count = len(groups)
        for group in groups:
            for name, value in _get_label_options(group).items():
                self._counts[name] += 1
                if value not in self._distinct[name]:
                    self._distinct[name].append(value)
                if name in group.overrides:
                    self._overridden[name].append(value)

    def is_override(self, name: str, value: Any) -> bool:
        """Whether the user set this value in any group. It may be another group's default."""
        return value in self._overridden[name]

    def is_varied(self, name: str) -> bool:
        return len(self._distinct[name]) > 1

    def is_varied_or_missing(self, name: str) -> bool:
        return self.is_varied(name) or self._counts[name] < self._group_count


class _Peers(NamedTuple):
    every_group: _OptionValues
    with_operator: _OptionValues
    same_model: _OptionValues
    same_fusion: _OptionValues


def label_groups(groups: Sequence[RunGroup]) -> list[RunGroup]:
    """Set the qualifiers and `other_options` of one table's groups, and return them sorted."""
    unlabelled = [group for group in groups if not group.record.label]
    # The probe ignores most training options, so its values must not make them look varied.
    every_group = _OptionValues([group for group in unlabelled if not group.is_probe])
    with_operator = _OptionValues(list(filter(_has_operator, unlabelled)))
    for same_model in partition(unlabelled, lambda group: group.options["model"]):
        model_values = _OptionValues(same_model)
        table_values = model_values if same_model[0].is_probe else every_group
        for same_fusion in partition(same_model, lambda group: group.options["fusion"]):
            peers = _Peers(table_values, with_operator, model_values, _OptionValues(same_fusion))
            for group in same_fusion:
                _label_from_peers(group, peers)

    labelled = [group for group in groups if group.record.label]
    for same_label in partition(labelled, lambda group: group.label):
        _extend_recorded_labels(same_label)

    for same_label in partition(groups, lambda group: group.label):
        if len(same_label) > 1:  # they read different weights or clips under the same names
            for group in same_label:
                digest = hash_json([get_identity(group.record), group.members[0].data])
                group.qualifiers.append(f"inputs {digest[:HASH_LENGTH]}")
    return sorted(unlabelled, key=_get_sort_key) + sorted(labelled, key=_get_recorded_sort_key)


def partition(
    groups: Iterable[RunGroup], get_key: Callable[[RunGroup], object]
) -> list[list[RunGroup]]:
    groups_by_key = defaultdict(list)
    for group in groups:
        groups_by_key[get_key(group)].append(group)
    return list(groups_by_key.values())


def _has_operator(group: RunGroup) -> bool:
    return any(name.startswith("fusion.") for name in group.options)


def _should_label(name: str, value: Any, peers: _Peers) -> bool:
    if peers.every_group.is_override(name, value) or _is_hash(name):
        return True
    if not name.startswith("fusion."):
        return peers.same_model.is_varied(name)
    # Operators' options are not comparable, but unequal dropout biases any comparison.
    is_biased = name.endswith("dropout") and peers.with_operator.is_varied_or_missing(name)
    return is_biased or peers.same_fusion.is_varied(name)


def _label_from_peers(group: RunGroup, peers: _Peers) -> None:
    every_group = peers.every_group
    label_options = {}
    for name, value in _get_label_options(group).items():
        is_distinctive = (
            every_group.is_varied if _is_hash(name) else every_group.is_varied_or_missing
        )
        has_column = name == RATE and group.picks_rate
        if has_column or not is_distinctive(name):
            continue
        if _should_label(name, value, peers):
            label_options[name] = value
        elif value is not None:
            group.other_options[name] = value
    group.qualifiers = describe_options(label_options, shorten=True)
    if skipped_count := group.record.data["train"]["skipped"]:
        group.qualifiers.append(f"{skipped_count:,} training questions skipped")


def _extend_recorded_labels(groups: Sequence[RunGroup]) -> None:
    """Distinguish groups that recorded the same label, and list all of their options."""
    values = _OptionValues(groups)
    for group in groups:
        varied = {name: value for name, value in group.options.items() if values.is_varied(name)}
        group.qualifiers = describe_options(varied, shorten=True)
        group.other_options = {
            name: value
            for name, value in group.options.items()
            if name not in ("dataset", "fold", "folds", "name") and value not in (None, False, [])
        }


def describe_options(options: Mapping[str, Any], *, shorten: bool = False) -> list[str]:
    """Return phrases such as "fusion.rank 5". An option that is None is omitted."""
    phrases = []
    for name, value in sorted(options.items()):
        if value is None:
            continue
        text = _format_value(value)
        if shorten and len(text) > _MAX_VALUE_LENGTH:
            text = f"...{text[-_MAX_VALUE_LENGTH // 2 :]} #{hash_json(text)[:HASH_LENGTH]}"
        phrases.append(f"{name} {text}")
    return phrases


def _format_value(value: Any) -> str:
    if isinstance(value, list | tuple):
        return "+".join(map(_format_value, value)) or "none"
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _get_label_options(group: RunGroup) -> dict[str, Any]:
    """Return the options that the heading does not show."""
    if group.record.label:
        return group.options
    options = {name: value for name, value in group.options.items() if name not in _HEADING_OPTIONS}
    for role in COMPONENT_ROLES:  # compare versions of one file, not one file with another
        if digest := options.pop(f"{role}.source", None):
            options[f"{group.options[role]} version"] = digest[:HASH_LENGTH]
    if group.options["blind"]:  # a blind model's architecture depends on the withheld streams
        options["without"] = group.options["streams"] or None
    return options


def _is_hash(name: str) -> bool:
    """A hash is informative only next to a different one."""
    return name.endswith((" data", " version"))


def _get_recorded_sort_key(group: RunGroup) -> tuple[bool, str, bool, str]:
    """Rows of one pretrained model are adjacent, and imported predictions come last."""
    weights = group.record.identity.get("weights", "")
    source = group.record.weights.get("source", "")
    return not weights, source, group.options.get("blind", False), group.label


def _get_sort_key(group: RunGroup) -> tuple[Any, ...]:
    options = group.options
    built_in = list(MODELS)
    model = options["model"]
    numbers = [value for _, value in sorted(options.items()) if isinstance(value, int | float)]
    return (
        built_in.index(model) if model in built_in else len(built_in),
        model,
        options["blind"],
        -len(options["streams"]),
        options["streams"],
        options["text"],
        options["fusion"] != BASELINE_FUSION,
        options["fusion"],
        numbers,
        group.label,
    )


def list_adjustments(group: RunGroup) -> list[str]:
    """Return the row's counts, its token usage and its relation to a published protocol."""
    phrases = []
    for member in group.members:
        phrases += describe_adjustments(member.scores, member.run.record)
        if usage := member.scores.get("token_usage"):
            phrases.append(describe_token_usage(usage))
        if protocol := member.scores.get("protocol"):
            phrases.append(describe_protocol(protocol))
    return list(dict.fromkeys(phrases))


def list_warnings(group: RunGroup) -> list[str]:
    """Return each warning's first sentence, with its seed count unless all seeds have it."""
    seed_count = len(group.members)
    summaries = Counter(summary for summary, _ in _split_warnings(group))
    return [
        summary if count == seed_count else f"{summary} (in {count} of {seed_count} seeds)"
        for summary, count in summaries.items()
    ]


def _split_warnings(group: RunGroup) -> list[tuple[str, str]]:
    """Return each warning's first sentence, and the advice that follows it."""
    texts = [text for member in group.members for text in member.scores.get("warnings", [])]
    parts = [text.partition(". ") for text in texts]
    return [(summary.removesuffix("."), advice) for summary, _, advice in parts]


class Footnotes:
    """A note on only some of the rows gets a number, which follows their labels."""

    def __init__(self, groups: Sequence[RunGroup]) -> None:
        groups_by_note: dict[str, list[RunGroup]] = defaultdict(list)
        for group in groups:
            for note in (*list_adjustments(group), *list_warnings(group)):
                groups_by_note[note].append(group)
        self._numbers: dict[RunGroup, list[str]] = defaultdict(list)
        general = []
        numbered: list[str] = []
        for note, rows in groups_by_note.items():
            if len(rows) == len(groups):
                general.append(f"Every row: {note}." if len(rows) > 1 else f"{note}.")
                continue
            number = str(len(numbered) + 1)
            numbered.append(f"[{number}] {note}.")
            for group in rows:
                self._numbers[group].append(number)
        self.lines = [*general, *numbered]
        advice = [advice for group in groups for _, advice in _split_warnings(group)]
        self.advice = list(dict.fromkeys(filter(None, advice)))

    def format_label(self, group: RunGroup) -> str:
        numbers = self._numbers.get(group)
        return f"{group.label} [{','.join(numbers)}]" if numbers else group.label
