"""Find the file of each question's clip, hash it, and match it with the store's records."""

import logging
import operator
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

from reelqa.datasets import Question
from reelqa.datasets.clip_names import (
    list_path_suffixes,
    normalize_clip_name,
    remove_extension,
    resolve_clips,
)
from reelqa.decode.clip_path import ClipPath, iterate_clip_paths, to_clip_path
from reelqa.decode.frame_directories import build_sequence_patterns, list_frames
from reelqa.extract.clips import find_clips, identify_source, is_same_location
from reelqa.features.segments import SPAN_SEPARATOR, VISUAL_TOKENS, VideoSegment
from reelqa.runs.zero_shot_options import DEFAULT_FOLDER_FPS, ZeroShotOptions
from reelqa.store import Source, Store
from reelqa.util.errors import ClipError, ReelqaError
from reelqa.util.object_storage import StorageUnavailableError
from reelqa.util.prefetch import map_with_prefetch
from reelqa.util.progress import show_progress

logger = logging.getLogger(__name__)

_HASHING_THREADS = 8


class _StoredClip(NamedTuple):
    """One feature's record of a clip's file."""

    source: Source
    directory_fps: float | None
    """None if the feature was not computed from frames."""
    is_visual_tokens: bool


@dataclass
class ClipLocator:
    options: ZeroShotOptions
    store: Store | None
    known_sources: dict[str, Source]
    """The run's hashed files, by path. New hashes are added to it."""
    accepts_deleted_clips: bool
    """Whether an entry of `known_sources` represents a file that no longer exists."""

    @cached_property
    def _stored_clips(self) -> dict[str, list[_StoredClip]]:
        stored_clips = defaultdict(list)
        for name in self.store.features() if self.store else ():
            assert self.store
            settings = self.store[name].settings
            directory_fps = settings.get("sampling", {}).get("folder_fps")
            is_visual_tokens = settings.get("output") == VISUAL_TOKENS
            if is_visual_tokens:
                directory_fps = settings["options"].get("folder_fps", DEFAULT_FOLDER_FPS)
            for key, entry in self.store[name].catalog.entries.items():
                if entry.content and entry.path:
                    clip = key.partition(SPAN_SEPARATOR)[0]
                    record = _StoredClip(entry.source, directory_fps, is_visual_tokens)
                    stored_clips[clip].append(record)
        return dict(stored_clips)

    def locate_clips(self, questions: Sequence[Question]) -> dict[str, VideoSegment]:
        """A segment of the whole file for each `Question.clip` that is found.

        Without --clips, the files are those that the store's features were computed from.
        """
        if self.options.clips:
            paths = self._search_inputs(questions)
            names = resolve_clips(questions, paths, "the clips")
            segments = {
                clip: VideoSegment(name, Source(path=paths[name])) for clip, name in names.items()
            }
        else:
            names = resolve_clips(questions, self._stored_clips, "the clips")
            segments = {
                clip: VideoSegment(name, self._select_source(name)) for clip, name in names.items()
            }
        if self.accepts_deleted_clips:
            unmatched = [question for question in questions if question.clip not in segments]
            segments |= self._locate_deleted_clips(unmatched)
        return segments

    def _search_inputs(self, questions: Sequence[Question]) -> dict[str, str]:
        """A directory of numbered images is one clip, unless the questions name its images."""
        options = self.options
        inputs = options.clips
        if self.accepts_deleted_clips:
            inputs = tuple(
                path for path in inputs if to_clip_path(str(path).removeprefix("@")).exists()
            )
        errors = []
        for stills in (False, True):
            try:
                paths = find_clips(
                    inputs, options.relative_names, stills, encoding=options.encoding
                )
            except StorageUnavailableError:
                raise
            except ReelqaError as error:
                errors.append(error)
                continue
            if resolve_clips(questions, paths, "the clips"):
                return paths
        if len(errors) == 2:
            raise errors[0]
        return {}

    def _select_source(self, name: str) -> Source:
        """The file from which the store has frames of the clip, preferably one that exists."""
        records = self._stored_clips[name]
        sources = [record.source for record in records if record.directory_fps]
        sources = sources or [record.source for record in records]
        selected = sources[0]
        if len({source.path for source in sources}) > 1:
            selected = next(filter(_exists, sources), selected)
        for source in sources:
            if not _is_same_clip(source, selected):
                raise ReelqaError(
                    f"{self.options.store} records both {selected.path} and {source.path} as the "
                    f"clip {name!r}; name the files with --clips"
                )
        return selected

    def _locate_deleted_clips(self, questions: Sequence[Question]) -> dict[str, VideoSegment]:
        sources_by_name = defaultdict(list)
        for source in self.known_sources.values() if questions else ():
            if not _exists(source):
                for name in list_path_suffixes(normalize_clip_name(source.path)):
                    sources_by_name[name].append(source)
        names = resolve_clips(questions, sources_by_name, "the clips")
        return {
            clip: VideoSegment(name, sources_by_name[name][-1])  # the most recently hashed
            for clip, name in names.items()
        }

    def hash_clips(
        self, segments: Mapping[str, VideoSegment]
    ) -> tuple[dict[str, VideoSegment], dict[str, str]]:
        """Return the segments with content hashes, and the error for each unreadable clip."""
        hashed_segments = {}
        errors = {}
        sources = {clip: segment.source for clip, segment in segments.items() if segment.source}
        paths = iterate_clip_paths(source.path for source in sources.values())
        tasks = (
            partial(self._try_hash, segment, path, self._stored_clips.get(segment.clip, ()))
            for segment, path in zip(segments.values(), paths, strict=True)
        )
        outcomes = map_with_prefetch(operator.call, tasks, _HASHING_THREADS)
        with show_progress("Checking clips", "clips") as update:
            for done, (clip, outcome) in enumerate(zip(segments, outcomes, strict=True), 1):
                path = sources[clip].path
                if isinstance(outcome, ClipError):
                    errors[clip] = f"{path}: {outcome}"
                else:
                    assert outcome.source
                    hashed_segments[clip] = outcome
                    self.known_sources.pop(path, None)
                    self.known_sources[path] = outcome.source
                update(done / len(segments), done, f"{done:,} of {len(segments):,}")
        return hashed_segments, errors

    def _try_hash(
        self, located: VideoSegment, path: ClipPath, records: Sequence[_StoredClip]
    ) -> VideoSegment | ClipError:
        assert located.source
        name = located.clip
        if located.source.content and not path.exists():
            return VideoSegment(name, located.source)  # stored tokens or replies replace the file
        stored_sources = [record.source for record in records]
        try:
            segment = self._match_frame_directory(name, path, stored_sources)
            return segment or VideoSegment(name, self._hash_source(path, "*", stored_sources))
        except ClipError as error:
            return error

    def _match_frame_directory(
        self, name: str, path: ClipPath, stored_sources: Sequence[Source]
    ) -> VideoSegment | None:
        """Recover the --folder-pattern of an extraction, which only the content hash records."""
        if not (stored_sources and path.is_dir()):
            return None
        stored_contents = {source.content for source in stored_sources}
        for pattern in _iter_patterns(path):
            source = self._hash_source(path, pattern, stored_sources)
            if source.content in stored_contents:
                return VideoSegment(name, source, folder_pattern=pattern, folder_numbering="any")
        return None

    def _hash_source(
        self, path: ClipPath, pattern: str, stored_sources: Sequence[Source]
    ) -> Source:
        return identify_source(path, pattern, [*stored_sources, self.known_sources.get(str(path))])

    def find_name_conflicts(self, segments: Iterable[VideoSegment]) -> dict[str, Source]:
        """By clip name: a different file that the store records under that name."""
        conflicts = {}
        for segment in segments:
            assert segment.source
            records = self._stored_clips.get(segment.clip, ())
            sources = [record.source for record in records if record.directory_fps]
            if sources and not any(_is_same_clip(source, segment.source) for source in sources):
                conflicts[segment.clip] = sources[0]
        return conflicts

    def is_stored_frame_directory(self, segment: VideoSegment) -> bool:
        assert segment.source
        return bool(self._list_frame_rates(segment)) and is_frame_directory(segment.source)

    def _list_frame_rates(self, segment: VideoSegment) -> set[float]:
        """The rates that the store records for a clip. Extracted features override tokens."""
        assert segment.source
        extracted_rates: set[float] = set()
        token_rates: set[float] = set()
        for record in self._stored_clips.get(segment.clip, ()):
            if record.directory_fps and _is_same_clip(record.source, segment.source):
                rates = token_rates if record.is_visual_tokens else extracted_rates
                rates.add(record.directory_fps)
        return extracted_rates or token_rates

    def resolve_directory_fps(self, segments: Iterable[VideoSegment], fallback_fps: float) -> float:
        """--folder-fps, or else the store's rate for these frame directories, or `fallback_fps`."""
        rate_sets = [
            self._list_frame_rates(segment)
            for segment in segments
            if self.is_stored_frame_directory(segment)
        ]
        explicit_fps = self.options.folder_fps
        if not rate_sets:
            return explicit_fps or fallback_fps
        common_rates = set.intersection(*rate_sets)
        listed = " and ".join(f"{rate:g}" for rate in sorted(set.union(*rate_sets)))
        recorded = f"{self.options.store} records these frame directories at {listed} FPS"
        if explicit_fps:
            if explicit_fps not in common_rates:
                logger.warning("%s, and this run uses --folder-fps %g", recorded, explicit_fps)
            return explicit_fps
        if len(common_rates) != 1:
            raise ReelqaError(f"{recorded}; select one rate with --folder-fps")
        return common_rates.pop()


def is_frame_directory(source: Source) -> bool:
    """A deleted clip is classified by its extension."""
    path = to_clip_path(source.path)
    if path.exists():
        return path.is_dir()
    return remove_extension(source.path) == source.path


def _iter_patterns(directory: ClipPath) -> Iterator[str]:
    yield "*"
    yield from build_sequence_patterns(list_frames(directory))


def _is_same_clip(first: Source, second: Source) -> bool:
    """A clip may be moved or edited, but not both."""
    if first.content == second.content:
        return True
    return is_same_location(first.path, second.path)


def _exists(source: Source) -> bool:
    return to_clip_path(source.path).exists()
