"""Search a store by text: its image-text rows, its transcripts, and subtitles."""

import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, overload

from reelqa.datasets.cues import SUBTITLE_SUFFIXES
from reelqa.datasets.subtitles import Cue, Subtitles, read_cues
from reelqa.datasets.text_files import get_suffix
from reelqa.inference.joint_space import (
    QueryEncoder,
    describe_missing_rows,
    find_joint_feature,
    is_joint_record,
)
from reelqa.inference.moments import Moment, fuse_rankings
from reelqa.inference.row_search import RowSearch
from reelqa.inference.word_search import WordSearch
from reelqa.store import Feature, open_store
from reelqa.store.clip_aliases import find_clip_aliases
from reelqa.streams.kinds import SUBTITLES
from reelqa.util.errors import ReelqaError
from reelqa.util.files import PathLike
from reelqa.util.object_storage import Location

logger = logging.getLogger(__name__)

DEFAULT_TOP_K = 10
MAX_TOP_K = 1000
MAX_QUERY_LENGTH = 1000
_MIN_INDEXED_ROW_COUNT = 200_000
_MIN_FUSED_WORD_SCORE = 0.6
"""Beside frames, a cue must hold this share of the query, since most queries describe an image."""


class SearchIndex:
    """A store that is loaded once for many searches."""

    def __init__(
        self,
        store: PathLike | Location,
        *,
        clip: str | None = None,
        features: Sequence[str] = (),
        subtitles: PathLike | None = None,
        encoding: str = "utf-8",
        weights: str | None = None,
        exact: bool = False,
    ) -> None:
        """Open the features to search.

        Args:
            clip: Search only this clip.
            features: The default is the image-text rows and every transcript.
            subtitles: A directory of subtitle files or a JSON Lines file; with `clip`, its file.
            encoding: That of the subtitles.
            weights: Where the checkpoint that made the rows is now, if it has moved.
            exact: Scan the stored rows in every call. Otherwise over 200,000 rows are indexed.
        """
        self.store = open_store(store)
        joint_feature, transcripts = self._select_features(features)
        clips_by_feature = {
            feature.name: self._list_clips(feature, clip)
            for feature in filter(None, [joint_feature, *transcripts])
        }
        if clip is not None and clips_by_feature and not any(clips_by_feature.values()):
            raise ReelqaError(f"{self.store.path} holds no clip named {clip!r}")

        word_searches = [
            WordSearch(feature.name, _iterate_transcripts(feature, clips_by_feature[feature.name]))
            for feature in transcripts
        ]
        if subtitles:
            stored_names = (name for names in clips_by_feature.values() for name in names)
            cues = _iterate_subtitles(Path(subtitles), encoding, clip and next(stored_names, clip))
            word_searches.append(WordSearch(SUBTITLES, cues))
        self._word_searches = [each for each in word_searches if len(each)]

        self._rows: RowSearch | None = None
        if joint_feature and clips_by_feature[joint_feature.name]:
            self._rows = RowSearch(joint_feature, clips_by_feature[joint_feature.name])
            self.encoder = QueryEncoder(joint_feature.record, weights)
            if not exact and self._rows.row_count > _MIN_INDEXED_ROW_COUNT:
                self._rows.build_index()
        elif not self._word_searches:
            raise ReelqaError(self._describe_empty_search(clip, features))
        elif not features:
            message = self._describe_empty_search(clip, features)
            logger.warning("Searching only words: %s", message)

    def _select_features(self, names: Sequence[str]) -> tuple[Feature | None, list[Feature]]:
        features = [self.store[name] for name in dict.fromkeys(names or self.store.features())]
        transcripts = [
            feature
            for feature in features
            if feature.layout.intervals and feature.layout.kind == "strings"
        ]
        if not names:
            return find_joint_feature(self.store), transcripts
        joint_features = [feature for feature in features if feature not in transcripts]
        for feature in joint_features:
            if not is_joint_record(feature.record):
                raise ReelqaError(f"{feature.directory} holds neither image-text rows nor speech")
        if len(joint_features) > 1:
            raise ReelqaError(f"--features takes one feature of image-text rows, got {names}")
        return next(iter(joint_features), None), transcripts

    @staticmethod
    def _list_clips(feature: Feature, clip: str | None) -> list[str]:
        if clip is None:
            return feature.clips()
        is_stored = clip in feature or find_clip_aliases(clip, feature.catalog.entries)
        return [feature.stored_name(clip)] if is_stored else []

    def _describe_empty_search(self, clip: str | None, features: Sequence[str]) -> str:
        if features or find_joint_feature(self.store):
            scope = f"the clip {clip!r}" if clip else "any clip"
            return (
                f"{self.store.path} has no {' or '.join(features) or 'image-text'} rows of {scope}"
            )
        return describe_missing_rows(self.store.path)

    @overload
    def search(self, text: str, top_k: int = ...) -> list[Moment]: ...  # type: ignore[overload-overlap]

    @overload
    def search(self, text: Sequence[str], top_k: int = ...) -> list[list[Moment]]: ...

    def search(
        self, text: str | Sequence[str], top_k: int = DEFAULT_TOP_K
    ) -> list[Moment] | list[list[Moment]]:
        """Return the `top_k` best moments, best first. A list of texts gives a list for each."""
        if isinstance(text, str):
            return self.search([text], top_k)[0]
        require_valid_queries(text, top_k)
        row_rankings = self._search_rows(text, top_k)
        min_score = _MIN_FUSED_WORD_SCORE if self._rows else 0
        results = []
        for query, row_ranking in zip(text, row_rankings, strict=True):
            rankings = [each.find_moments(query, top_k, min_score) for each in self._word_searches]
            results.append(fuse_rankings([row_ranking, *rankings])[:top_k])
        return results

    def _search_rows(self, texts: Sequence[str], top_k: int) -> list[list[Moment]]:
        if self._rows is None:
            return [[] for _ in texts]
        for text in texts:
            if (token_count := self.encoder.count_tokens(text)) > self.encoder.max_token_count:
                raise ReelqaError(
                    f"the query {text!r:.60} is too long: it takes {token_count} tokens, and the "
                    f"text encoder reads {self.encoder.max_token_count}"
                )
        return self._rows.find_moments(self.encoder.embed_texts(texts), top_k)


@overload
def search(
    store: PathLike | Location, text: str, top_k: int = ..., **settings: Any
) -> list[Moment]: ...


@overload
def search(
    store: PathLike | Location, text: Sequence[str], top_k: int = ..., **settings: Any
) -> list[list[Moment]]: ...


def search(
    store: PathLike | Location,
    text: str | Sequence[str],
    top_k: int = DEFAULT_TOP_K,
    **settings: Any,
) -> list[Moment] | list[list[Moment]]:
    """Search in one scan of the store. The `settings` are those of `SearchIndex`."""
    require_valid_queries([text] if isinstance(text, str) else text, top_k)
    return SearchIndex(store, **{"exact": True, **settings}).search(text, top_k)


def require_valid_queries(texts: Sequence[str], top_k: int) -> None:
    if not 1 <= top_k <= MAX_TOP_K:
        raise ReelqaError(f"--top-k must be in 1..{MAX_TOP_K}, got {top_k}")
    if not texts:
        raise ReelqaError("give at least one query")
    for text in texts:
        if not any(character.isalnum() for character in text):
            raise ReelqaError(f"the query {text!r:.60} is empty: it has no letter or digit")
        if len(text) > MAX_QUERY_LENGTH:
            raise ReelqaError(
                f"the query {text!r:.60} is too long: it has {len(text):,} characters, and the "
                f"limit is {MAX_QUERY_LENGTH:,}"
            )


def _iterate_transcripts(feature: Feature, clips: Sequence[str]) -> Iterator[tuple[str, list[Cue]]]:
    for clip in feature.iterate_prefetched(clips):
        if feature.get_row_count(clip):
            yield clip, [Cue(*cue) for cue in feature.cues(clip)]


def _iterate_subtitles(
    path: Path, encoding: str, clip: str | None
) -> Iterator[tuple[str, list[Cue]]]:
    if not path.exists():
        raise ReelqaError(f"--subtitles {path} does not exist")
    if get_suffix(path.name) in SUBTITLE_SUFFIXES:
        yield clip or path.stem, read_cues(path, encoding)
        return
    subtitles = Subtitles(path if path.is_dir() else path.parent, encoding)
    if path.is_file() or subtitles.source_path is None:
        subtitles.source_path = path
    names = [name for name in subtitles if clip in (None, name)]
    if not names:
        raise ReelqaError(f"{path} holds no subtitles of {clip or 'any clip'}")
    for name in names:
        yield name, subtitles.read(name)
