"""The hash that identifies a clip's content, wherever the clip is.

It is normally the SHA-256 of every byte. A large clip in a bucket may be read only in part, so its
hash is ENDS-VERSION: a hash of its size and of its first and last block, and a hash of its ETags.
"""

import hashlib
from collections.abc import Iterable, Sequence
from typing import TypeVar, cast

from reelqa.decode.clip_path import BLOCK_BYTES, ClipPath, RemoteClip
from reelqa.decode.frame_directories import list_frames
from reelqa.store import Source
from reelqa.util.files import hash_bytes, hash_json

MAX_DOWNLOADED_FILE_BYTES = 8 * 2**20
MAX_DOWNLOADED_DIRECTORY_BYTES = 64 * 2**20
_SEPARATOR = "-"

PathT = TypeVar("PathT", bound=ClipPath)


def hash_clip(clip: ClipPath, size: int, pattern: str, known_sources: Iterable[Source]) -> str:
    """Return the hash of `clip` in the form that `known_sources` of the same `size` have."""
    files = _list_files(clip, pattern)
    has_known_full_hash = False
    for known in known_sources:
        if known.size != size:
            continue
        ends_hash, _, version_hash = known.content.partition(_SEPARATOR)
        if not version_hash:
            has_known_full_hash = True
        # An ETag does not survive a copy, so only the ends can show that a clip has moved.
        elif known.path != str(clip) and ends_hash == _hash_ends(files, size):
            return known.content
    if isinstance(clip, RemoteClip):
        is_downloaded = download_if_small(clip, size, pattern)
        if not is_downloaded and not has_known_full_hash:
            etags = [file.get_etag() for file in _list_files(clip, pattern)]
            return _hash_ends(files, size) + _SEPARATOR + hash_json(etags)
    digests = "".join(map(_hash_file, files))
    return (hashlib.sha256(digests.encode()).hexdigest() if clip.is_dir() else digests)[:32]


def download_if_small(clip: RemoteClip, size: int, pattern: str) -> bool:
    """Fetch the whole clip in one request for each file, unless `size` is over the limit."""
    max_bytes = MAX_DOWNLOADED_DIRECTORY_BYTES if clip.is_dir() else MAX_DOWNLOADED_FILE_BYTES
    if size <= max_bytes:
        clip.download(_list_files(clip, pattern))
    return size <= max_bytes


def _list_files(clip: PathT, pattern: str) -> list[PathT]:
    if not clip.is_dir():
        return [clip]
    return [cast(PathT, clip / frame.name) for frame in list_frames(clip, pattern)]


def _hash_file(path: ClipPath) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _hash_ends(files: Sequence[ClipPath], size: int) -> str:
    with files[0].open("rb") as file:
        head = file.read(BLOCK_BYTES)
    with files[-1].open("rb") as file:
        file.seek(max(0, files[-1].stat().st_size - BLOCK_BYTES))
        tail = file.read()
    return hash_bytes(f"{size} ".encode() + head + tail)
