"""A cache of the text sets that `embed` has stored, so that a run need not look up each text.

If the cache is missing, or a part that it lists has been deleted, every text is looked up.
"""

import json
from collections.abc import Mapping, Set
from contextlib import suppress
from importlib.metadata import version

from reelqa.store import Feature
from reelqa.store.catalog import list_parts
from reelqa.store.zarr_format import WORK_DIRECTORY
from reelqa.streams.contexts import Contexts
from reelqa.util.files import hash_json, write_json
from reelqa.util.object_storage import Location


def compute_text_set_keys(contexts: Contexts, fingerprints: Mapping[str, str]) -> set[str]:
    """Return one key for a split's questions and choices, and one for each text stream."""
    # The version is included because another release may build the texts differently.
    question_key = [version("reelqa"), fingerprints["questions"]]
    span_options = [contexts.uses_spans, contexts.span_in_rows, contexts.tag_all_cues]
    keys = {hash_json(question_key)}
    for name, stream in contexts.streams.items():
        if stream.is_text:
            keys.add(hash_json([question_key, span_options, stream.kind, fingerprints[name]]))
    return keys


def read_covered_keys(feature: Feature) -> set[str]:
    """Return the keys of the text sets that `feature` is known to contain completely."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        record = json.loads(_get_cache_path(feature).read_bytes())
        if list_parts(feature.directory).issuperset(record["parts"]):
            return set(record["sets"])
    return set()


def write_covered_keys(feature: Feature, keys: Set[str]) -> None:
    record = {
        "parts": sorted(list_parts(feature.directory)),
        "sets": sorted(read_covered_keys(feature) | keys),
    }
    write_json(_get_cache_path(feature), record)


def _get_cache_path(feature: Feature) -> Location:
    return feature.directory.parent / WORK_DIRECTORY / f"{feature.name}.covered.json"
