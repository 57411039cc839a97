"""Check the size, footer and Zarr metadata of shards, without reading their rows."""

import json

from reelqa.store.feature import Feature
from reelqa.store.zarr_format import (
    METADATA_FILE,
    build_array_metadata,
    build_shard_footer,
    compute_shard_bytes,
    get_file_size,
    get_shard_name,
    read_file_range,
)
from reelqa.util.object_storage import Location

_COMPARED_METADATA_KEYS = ("shape", "data_type", "chunk_grid", "chunk_key_encoding", "codecs")


def is_part_complete(feature: Feature, part: str) -> bool:
    """Whether each file of a part is there, and each shard has its size. No row is read."""
    try:
        for array, column in feature.layout.arrays.items():
            shard = feature.directory / part / get_shard_name(array, column)
            length = json.loads(shard.with_name(METADATA_FILE).read_bytes())["shape"][0]
            if get_file_size(shard) != compute_shard_bytes(column, length):
                return False
        return has_json_terminator(feature.directory / part / METADATA_FILE)
    except (FileNotFoundError, ValueError, LookupError, TypeError):
        return False


def has_json_terminator(path: Location) -> bool:
    """A quick check that a table was copied to its end. Parsing a large one takes seconds."""
    size = get_file_size(path)
    return size > 0 and read_file_range(path, max(0, size - 8), size).rstrip().endswith(b"}")


def find_array_error(feature: Feature, part: str, array: str, length: int) -> str | None:
    """What is wrong with the size, chunk index or metadata of an array of `length` elements."""
    column = feature.layout.arrays[array]
    shard = feature.directory / part / get_shard_name(array, column)
    metadata = shard.with_name(METADATA_FILE)
    for path in (shard, metadata):
        if not path.is_file():
            return f"{array}/{path.name} is missing"
    footer = build_shard_footer(column, length)
    offset = length * column.nbytes
    if read_file_range(shard, offset, offset + len(footer) + 1) != footer:
        return f"{array}/{shard.name} is cut short, or its chunk index was altered"
    expected = build_array_metadata(column, length)
    try:
        stored = json.loads(metadata.read_bytes())
        matches = all(stored[key] == expected[key] for key in _COMPARED_METADATA_KEYS)
    except (ValueError, KeyError, TypeError):
        matches = False
    return None if matches else f"{array}/{METADATA_FILE} has the wrong shape or type"
