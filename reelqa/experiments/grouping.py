"""Partition runs by identity, for sweeps and reports."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping
from typing import TypeVar

from reelqa.runs.identity import diff_identity, get_identity
from reelqa.runs.record import RunRecord
from reelqa.util.files import hash_json

Key = TypeVar("Key", bound=Hashable)


def group_by_identity(
    records: Mapping[Key, RunRecord], *, ignore: Collection[str] = ()
) -> list[list[Key]]:
    """Group the keys of records that have no `diff_identity` with one another."""
    groups: list[list[Key]] = []
    for bucket in _create_buckets(records, ignore):
        bucket_groups: list[list[Key]] = []
        for key in bucket:
            for group in bucket_groups:
                if not any(diff_identity(records[k], records[key], ignore=ignore) for k in group):
                    group.append(key)
                    break
            else:
                bucket_groups.append([key])
        groups += bucket_groups
    return groups


def group_folds(
    records: Mapping[Key, RunRecord], *, ignore: Collection[str] = ()
) -> list[list[Key]]:
    """Group the folds of each cross-validation. They read one source, but other questions."""
    records_by_source: dict[str, dict[Key, RunRecord]] = defaultdict(dict)
    for key, record in records.items():
        feature_settings = {name: feature["settings"] for name, feature in record.features.items()}
        locations = [
            record.settings.get(name) for name in ("annotations", "columns", "store", "rename")
        ]
        source = hash_json([locations, feature_settings])
        records_by_source[source][key] = record.replace(data={}, features={})
    return [
        group
        for source_records in records_by_source.values()
        for group in group_by_identity(source_records, ignore=("fold", *ignore))
    ]


def _create_buckets(records: Mapping[Key, RunRecord], ignore: Collection[str]) -> list[list[Key]]:
    """Separate records by their scalar values, so that few pairs need to be compared."""
    identities_by_component: dict[Hashable, dict[Key, dict[str, object]]] = defaultdict(dict)
    for key, record in records.items():
        identity = get_identity(record)
        identities_by_component[identity.get("model"), identity.get("fusion")][key] = identity
    buckets = defaultdict(list)
    for identities in identities_by_component.values():
        shared_names = sorted(set.intersection(*map(set, identities.values())) - set(ignore))
        for key, identity in identities.items():
            scalars = [(n, identity[n]) for n in shared_names if isinstance(identity[n], Hashable)]
            buckets[tuple(scalars)].append(key)
    return list(buckets.values())
