"""What defines a run. Resume, sweeps and reports all compare runs with `diff_identity`."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from reelqa.runs.record import Fingerprint, RunRecord
from reelqa.util.errors import describe_differences

_DATA_SUFFIX = " data"
_QUESTION_KEYS = ("questions", "count", "skipped")


@dataclass(frozen=True)
class Difference:
    name: str
    recorded: object
    requested: object
    is_resumable: bool = False
    """Whether the recorded run can be continued into the requested one."""

    def __str__(self) -> str:
        if self.name.endswith(".source") and self.recorded and self.requested:
            return f"the {self.name.removesuffix('.source')} has been edited since it began"
        return "; ".join(
            describe_differences({self.name: self.recorded}, {self.name: self.requested})
        )


def get_identity(record: RunRecord) -> dict[str, Any]:
    """Return everything that a run's predictions depend on, by name.

    That is the options that affect identity, "ROLE.source" for outside code, "STREAM data" for
    what a trained run learned from, and the values that a zero-shot predictor resolved.
    """
    exempt_names = _get_exempt_names(record)
    identity = {name: value for name, value in record.settings.items() if name not in exempt_names}
    if record.kind == "trained":
        return identity | _get_data_identity(record)
    # The stored folder_fps may be inferred from the clips; `identity` holds a chosen one.
    return identity | {"folder_fps": None} | record.identity


def diff_identity(
    recorded: RunRecord, requested: RunRecord, *, ignore: Collection[str] = ()
) -> list[Difference]:
    """Return what distinguishes two runs, apart from the names in `ignore`.

    An option that only one record has, as after an upgrade, counts unless it is at its default.
    If either record is of a run whose data has not been read yet, data is not compared.
    """
    old, new = get_identity(recorded), get_identity(requested)
    ignored_names = {*ignore, *_get_exempt_names(recorded), *_get_exempt_names(requested)}
    has_data = bool(recorded.data and requested.data)
    differences = []
    for name in old | new:
        if name in ignored_names or old.get(name) == new.get(name):
            continue
        if name.endswith(_DATA_SUFFIX) and not has_data:
            continue
        if name not in old and _is_at_default(requested, name):
            continue
        if name not in new and _is_at_default(recorded, name):
            continue
        is_resumable = _is_resumable(recorded, name)
        differences.append(Difference(name, old.get(name), new.get(name), is_resumable))
    return differences


def _get_exempt_names(record: RunRecord) -> set[str]:
    declared = {name: traits.affects_identity for name, traits in record.option_traits.items()}
    return {name for name, affects in (declared | record.identity_overrides).items() if not affects}


def _get_data_identity(record: RunRecord) -> dict[str, dict[str, object]]:
    streams: dict[str, dict[str, object]] = {
        name: {"settings": feature["settings"]} for name, feature in record.features.items()
    }
    if record.is_fine_tuned:
        streams["pretrained weights"] = {"sha256": record.weights["sha256"]}
    for split, fingerprint in record.data.items():
        for name, value in _group_by_stream(fingerprint).items():
            streams.setdefault(name, {})[split] = value
    return {name + _DATA_SUFFIX: streams[name] for name in sorted(streams)}


def _group_by_stream(fingerprint: Fingerprint) -> dict[str, object]:
    streams: dict[str, object] = dict(fingerprint)
    questions = {key: streams.pop(key, None) for key in _QUESTION_KEYS}
    return streams | {"questions": questions}


def _is_at_default(record: RunRecord, name: str) -> bool:
    is_option = name in record.settings and not name.endswith(".source")
    return is_option and name not in record.departures and name not in record.identity


def _is_resumable(record: RunRecord, name: str) -> bool:
    if name == "epochs" and record.settings.get("schedule") != "constant":
        return False  # the learning rate of every step depends on it
    traits = record.option_traits.get(name)
    return bool(traits and traits.resumable)
