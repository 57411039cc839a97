"""Search a directory tree or a bucket's prefix for clips, and record every skipped path."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from reelqa.decode.clip_path import RemoteClip, is_clip_url, to_clip_path
from reelqa.decode.container import has_video
from reelqa.decode.frame_directories import find_numbered_images
from reelqa.decode.images import ANIMATION_SUFFIXES, IMAGE_SUFFIXES, is_animated, is_image
from reelqa.util.errors import ReelqaError, format_truncated_list
from reelqa.util.object_storage import MAX_CONCURRENT_REQUESTS, ObjectInfo
from reelqa.util.prefetch import map_with_prefetch

VIDEO_SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".qt", ".3gp", ".3g2", ".f4v", ".mkv", ".webm", ".avi", ".divx"),
    *(".gif", ".flv", ".wmv", ".asf", ".ogv", ".ogg", ".ogm", ".mxf", ".nut", ".dv"),
    *(".ts", ".mts", ".m2ts", ".m2t", ".mpg", ".mpeg", ".mpe", ".vob"),
    *(".h264", ".264", ".h265", ".265", ".hevc", ".m1v", ".m2v", ".obu", ".ivf", ".y4m"),
)
# Created by archivers and file managers, and skipped without a message.
_JUNK_NAMES = ("__MACOSX", "@eaDir", "Thumbs.db", "desktop.ini", ".DS_Store")
# A directory with only this file counts as a clip without frames, and so fails by name.
_KEEP_FILE = ".gitkeep"
_STORE_FILE = "zarr.json"


class ClipCandidate(NamedTuple):
    path: str
    has_extension: bool
    """Whether the path ends in a format's extension, which the clip's name omits."""


class _Listing(NamedTuple):
    directories: list[str]
    files: list[str]
    broken_links: list[str]


class ClipSearch:
    """Finds clips. With `stills`, each image is one."""

    def __init__(self, stills: bool) -> None:
        self.stills = stills
        self._skipped_paths: dict[str, list[str]] = defaultdict(list)

    def search_directory(self, root: str) -> Iterator[ClipCandidate]:
        if Path(root).name in _JUNK_NAMES:
            return
        # A stack, since a tree may be deeper than Python's recursion allows.
        stack: list[tuple[str, int]] = [(root, 0)]
        ancestors: list[tuple[int, int]] = []
        while stack:
            directory, depth = stack.pop()
            del ancestors[depth:]
            try:
                status = Path(directory).stat()
                identity = (status.st_dev, status.st_ino)
                if identity in ancestors:
                    self._skipped_paths["links to a parent directory"].append(directory)
                    continue
                listing = self._list_directory(directory)
            except OSError as error:
                raise ReelqaError(f"cannot list {directory:.200}: {error.strerror}") from error
            ancestors.append(identity)
            has_keep_file = not any(listing) and Path(directory, _KEEP_FILE).exists()
            yield from self._search_listing(directory, listing, has_keep_file)
            for name in reversed(_list_subdirectories(listing)):
                stack.append((f"{directory}/{name}", depth + 1))

    def search_prefix(self, root: RemoteClip) -> Iterator[ClipCandidate]:
        """Search level by level, so that the listings of one level are requested concurrently."""
        level = [str(root)]
        while level:
            prefixes = map_with_prefetch(_list_prefix, level, MAX_CONCURRENT_REQUESTS)
            level = []
            for url, entries in prefixes:
                listing = _Listing([], [], [])
                for name in sorted(entries):
                    if self._is_visible(url, name):
                        (listing.files if entries[name] else listing.directories).append(name)
                yield from self._search_listing(url, listing, _KEEP_FILE in entries)
                level += [f"{url}/{name}" for name in _list_subdirectories(listing)]

    def _search_listing(
        self, directory: str, listing: _Listing, has_keep_file: bool
    ) -> Iterator[ClipCandidate]:
        if _STORE_FILE in listing.files:
            self._skipped_paths["feature stores"].append(directory)
        elif any(listing):
            yield from self._find_in_directory(directory, listing)
        elif has_keep_file and not self.stills:
            yield ClipCandidate(directory, has_extension=False)
        else:
            self._skipped_paths["empty directories"].append(directory)

    def _is_visible(self, directory: str, name: str) -> bool:
        if name in (*_JUNK_NAMES, _KEEP_FILE) or name.startswith("._"):
            return False
        if name.startswith("."):
            self._skipped_paths["hidden files and directories"].append(f"{directory}/{name}")
        return not name.startswith(".")

    def is_empty_directory(self, directory: str) -> bool:
        """Whether a directory is empty or junk, as a shell glob may match along with clips."""
        return Path(directory).name in _JUNK_NAMES or not any(self._list_directory(directory))

    def describe_skipped_paths(self) -> list[str]:
        """One message for each reason for skipping."""
        messages = []
        for reason, paths in self._skipped_paths.items():
            # An example of each extension, the rarest first: one odd video among 1,000 subtitles.
            examples = {Path(path).suffix.lower(): path for path in reversed(paths)}
            counts = Counter(Path(path).suffix.lower() for path in paths)
            if len(counts) > 1 and len(paths) > 5:
                rarest = reversed(counts.most_common())
                listed = format_truncated_list(
                    [f"{n:,} like {examples[suffix]}" for suffix, n in rarest], 8
                )
            else:
                listed = format_truncated_list(paths)
            messages.append(f"skipped {reason} ({len(paths):,}): {listed}")
        return messages

    def _list_directory(self, directory: str) -> _Listing:
        listing = _Listing([], [], [])
        with os.scandir(directory) as entries:
            for entry in sorted(entries, key=lambda entry: entry.name):
                if not self._is_visible(directory, entry.name):
                    continue
                if entry.is_symlink() and not os.path.exists(entry.path):  # noqa: PTH110
                    listing.broken_links.append(entry.name)
                elif entry.is_dir():
                    listing.directories.append(entry.name)
                else:
                    listing.files.append(entry.name)
        return listing

    def _find_in_directory(self, directory: str, listing: _Listing) -> Iterator[ClipCandidate]:
        suffixes = IMAGE_SUFFIXES if self.stills else VIDEO_SUFFIXES
        names = list(listing.files)
        for name in listing.broken_links:
            if name.lower().endswith(suffixes) or is_image(name):
                names.append(name)
            else:  # it may be a whole disk of clips that is not mounted, so it must fail
                yield ClipCandidate(f"{directory}/{name}", has_extension=False)
        clips = [name for name in names if name.lower().endswith(suffixes)]
        frames: list[str] = []
        if not self.stills:
            clips = [name for name in clips if not _is_audio_only(directory, name)]
            frames = [] if clips else _find_frames(directory, names)
            if not frames:
                clips += _find_animations(directory, names, clips)
        yield from (
            ClipCandidate(f"{directory}/{name}", has_extension=True) for name in sorted(clips)
        )
        if frames:
            yield ClipCandidate(directory, has_extension=False)
        for name in sorted(set(names).difference(clips, frames)):
            reason = self._get_skip_reason(name, bool(clips))
            self._skipped_paths[reason].append(f"{directory}/{name}")

    def _get_skip_reason(self, name: str, has_clips: bool) -> str:
        if self.stills:
            return "files that are not images"
        if not is_image(name):
            return "files that are not videos or frames"
        return "still images beside videos" if has_clips else "images that are not numbered"


def _list_prefix(url: str) -> tuple[str, dict[str, ObjectInfo | None]]:
    prefix = to_clip_path(url)
    assert isinstance(prefix, RemoteClip)
    return url, prefix.list_entries()


def _list_subdirectories(listing: _Listing) -> list[str]:
    return [] if _STORE_FILE in listing.files else listing.directories


def _is_audio_only(directory: str, name: str) -> bool:
    return name.lower().endswith(".ogg") and not has_video(to_clip_path(f"{directory}/{name}"))


def _find_frames(directory: str, names: list[str]) -> list[str]:
    """The numbered images that make the directory one clip, or an empty list.

    Opening every frame of every directory would take minutes, so three are sampled, and none
    in a bucket, where a rerun must download nothing. Any other animation among frames is refused
    by name when the clip is read.
    """
    frames = [frame.name for frame in find_numbered_images(names)]
    if is_clip_url(directory):
        return frames
    probes = {*frames[:1], *frames[len(frames) // 2 :][:1], *frames[-1:]}
    return [] if _find_animations(directory, sorted(probes), []) else frames


def _find_animations(directory: str, names: list[str], videos: list[str]) -> list[str]:
    """The animated images. One that is named after a video is its preview."""
    video_stems = {name.rpartition(".")[0] for name in videos}
    return [
        name
        for name in names
        if name.lower().endswith(ANIMATION_SUFFIXES)
        and name.rpartition(".")[0] not in video_stems
        and is_animated(to_clip_path(f"{directory}/{name}"))
    ]
