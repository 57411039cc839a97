"""A clip may be named with or without the extension of its file."""

import unicodedata
from collections.abc import Mapping

from reelqa.store.catalog import Entry
from reelqa.util.file_names import COMMON_EXTENSIONS

# For clips whose source is unknown, as imported ones are. Any other ending is part of a name.
_ALIAS_EXTENSIONS = (*COMMON_EXTENSIONS, "m4v")


def find_clip_aliases(clip: str, entries: Mapping[str, Entry]) -> list[str]:
    """The stored names that `clip` may refer to, given that it is not itself one."""
    clip = unicodedata.normalize("NFC", clip)
    if clip in entries:
        return [clip]
    stem, dot, extension = clip.rpartition(".")
    if dot and stem in entries:
        is_source_extension = entries[stem].path.lower().endswith(f".{extension.lower()}")
        if is_source_extension or extension.lower() in _ALIAS_EXTENSIONS:
            return [stem]
    candidates = (f"{clip}.{extension}" for extension in _ALIAS_EXTENSIONS)
    return [name for name in candidates if name in entries]
