"""Find the row from which each row's offset is measured."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from reelqa.experiments.report.groups import RunGroup
from reelqa.experiments.report.labels import BASELINE_FUSION
from reelqa.experiments.report.published_results import MEASURED_AGAINST
from reelqa.experiments.report.rates import RATE
from reelqa.util.errors import describe_differences


class BaselineIndex:
    """Looks up the counterparts of a group among the groups of one table."""

    def __init__(self, groups: Sequence[RunGroup]) -> None:
        self._groups = groups
        self._by_heading = defaultdict(list)
        self._zero_shot_by_weights = defaultdict(list)
        self._probes = [group for group in groups if group.is_probe]
        for group in groups:
            if "fusion" in group.options:
                self._by_heading[_get_heading_key(group.options)].append(group)
            elif _get_weights_hash(group) and not group.record.is_fine_tuned:
                self._zero_shot_by_weights[_get_weights_hash(group)].append(group)

    def find_baseline(self, group: RunGroup) -> RunGroup | None:
        """Return the group's own counterpart, or else the linear probe."""
        if group.is_probe:
            return None
        probe = _find_nearest(group, [each for each in self._probes if not each.options["blind"]])
        if "fusion" in group.options:
            return self._find_concat(group) or probe
        if group.record.is_fine_tuned:
            return self._find_untrained(group) or probe
        if _get_weights_hash(group):
            return self._find_blind(group) or probe
        # Imported predictions have no counterpart, and are compared with the table's first row.
        return probe or (None if self._groups[0] is group else self._groups[0])

    def _find_concat(self, group: RunGroup) -> RunGroup | None:
        model = group.options["model"]
        for name in (model, MEASURED_AGAINST.get(model, model)):
            if baseline := self.find_variant(group, model=name, fusion=BASELINE_FUSION):
                return baseline
        return None

    def find_variant(self, group: RunGroup, **changes: Any) -> RunGroup | None:
        """Return the group that differs only in `changes`, and in defaults that follow them."""
        candidates = self._by_heading.get(_get_heading_key(group.options | changes), [])
        variants = [other for other in candidates if not _find_confounders(group, other)]
        return _find_nearest(group, variants)

    def _find_untrained(self, group: RunGroup) -> RunGroup | None:
        """Prefer the zero-shot run that was shown the same inputs."""
        candidates = [
            each
            for each in self._zero_shot_by_weights[_get_weights_hash(group)]
            if each.options.get("blind") == group.options.get("blind")
        ]
        identity = group.record.identity
        return min(
            candidates,
            key=lambda each: len(describe_differences(identity, each.record.identity)),
            default=None,
        )

    def _find_blind(self, group: RunGroup) -> RunGroup | None:
        if group.options.get("blind"):
            return None
        candidates = [
            each
            for each in self._zero_shot_by_weights[_get_weights_hash(group)]
            if each.options.get("blind") and not each.diff_options(group) & {"scoring", "rotate"}
        ]
        return _find_nearest(group, candidates)


def _find_nearest(group: RunGroup, candidates: Sequence[RunGroup]) -> RunGroup | None:
    others = [other for other in candidates if other is not group]
    return min(others, key=lambda other: len(other.diff_options(group)), default=None)


def _get_weights_hash(group: RunGroup) -> str | None:
    """One model name may have referred to several checkpoints."""
    return group.record.identity.get("weights")


def _get_heading_key(options: Mapping[str, Any]) -> tuple[Any, ...]:
    streams = None if options["blind"] else tuple(options["streams"])
    return options["model"], options["fusion"], streams, options["text"]


def _find_confounders(first: RunGroup, second: RunGroup) -> set[str]:
    """Return the differences between two groups that their headings do not explain."""
    differences = first.diff_options(second)
    changed = differences & {"model", "fusion", "streams", "blind"}
    overrides = first.overrides | second.overrides
    if changed - {"fusion"}:  # defaults depend on the model and its inputs
        differences = {n for n in differences if n in overrides or n.endswith((" data", ".source"))}
    unshared = first.options.keys() ^ second.options.keys()
    differences |= unshared & overrides
    if first.picks_rate and second.picks_rate:
        differences.discard(RATE)
    component_prefixes = ("fusion.", "model.") if "model" in changed else ("fusion.",)
    explained = {name for name in unshared if name.startswith(component_prefixes)}
    if changed & {"model", "fusion"}:  # these affect identity only for some models
        explained |= unshared & {
            *first.record.identity_overrides,
            *second.record.identity_overrides,
        }
    return differences - changed - explained
