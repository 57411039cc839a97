"""Decide which clips a run must compute, from what the store holds already."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from reelqa.decode.clip_path import iterate_clip_paths
from reelqa.extract.clips import (
    add_content_hash,
    is_same_file,
    is_same_location,
    read_source_metadata,
)
from reelqa.extract.options import ReplacementOptions
from reelqa.extract.summary import Summary
from reelqa.store import FeatureWriter, Source
from reelqa.util.errors import ClipError, ReelqaError

_HASHING_THREADS = 8


class PendingClip(NamedTuple):
    name: str
    source: Source
    features: tuple[str, ...]


def identify_sources(
    clips: Mapping[str, str], writers: Mapping[str, FeatureWriter], pattern: str, summary: Summary
) -> dict[str, Source]:
    """Return each clip's source by name, and record the unreadable clips in `summary`.

    A clip's content is hashed only where that decides whether it is pending.
    """
    sources = {}
    sources_to_compare = {}
    for (name, path), clip in zip(clips.items(), iterate_clip_paths(clips.values()), strict=True):
        try:
            source = read_source_metadata(clip, pattern)
        except ClipError as error:
            summary.failed[path] = str(error)
            continue
        stored = [w.entries[name].source for w in writers.values() if name in w.entries]
        matching = [known for known in stored if is_same_file(known, source)]
        sources[name] = matching[0] if matching else source
        if stored and not matching:
            sources_to_compare[name] = stored
    with ThreadPoolExecutor(_HASHING_THREADS) as threads:
        futures = {
            name: threads.submit(add_content_hash, sources[name], pattern, stored)
            for name, stored in sources_to_compare.items()
        }
    for name, future in futures.items():
        try:
            sources[name] = future.result()
        except ClipError as error:
            summary.failed[sources.pop(name).path] = str(error)
    return sources


def list_pending_clips(
    sources: Mapping[str, Source],
    writers: Mapping[str, FeatureWriter],
    options: ReplacementOptions,
    summary: Summary,
) -> list[PendingClip]:
    """Return the clips to compute, and record the unchanged ones in `summary`."""
    pending = []
    for name, source in sources.items():
        features = [
            feature
            for feature, writer in writers.items()
            if _needs_extraction(name, source, writer, options.overwrite) or options.recompute
        ]
        if features:
            pending.append(PendingClip(name, source, tuple(features)))
            continue
        summary.unchanged += 1
        for writer in writers.values():
            if note := writer.entries[name].note:
                summary.damaged[source.path] = note
    return sorted(pending, key=lambda clip: -clip.source.size)  # longest first, to balance workers


def _needs_extraction(name: str, source: Source, writer: FeatureWriter, overwrite: bool) -> bool:
    entry = writer.entries.get(name)
    if entry is None:
        return True
    if entry.content == source.content:
        if entry.source != source:
            writer.note_move(name, source)
        return False
    if not overwrite and not is_same_location(entry.path, source.path):
        raise ReelqaError(
            f"the stored clip {name!r} came from {entry.path}, and {source.path} is a different "
            "file of that name; rename it, use --relative-names, or --overwrite to replace it"
        )
    return True
