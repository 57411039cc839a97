"""The directory for files that reelqa can fetch again."""

import os
from pathlib import Path


def get_cache_directory() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "reelqa"
