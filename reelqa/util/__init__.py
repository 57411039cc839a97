"""Helpers that every package may use. None of them imports another reelqa package."""

from reelqa.util import console  # noqa: F401 - installs the package's log handler
