"""The package's logger, and the console that renders its records above any progress bar.

A module logs to `logging.getLogger(__name__)`. An application sets the level of the logger
`reelqa`, and its own console handler on the root logger takes over the rendering.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
package_logger = logging.getLogger("reelqa")


class _ConsoleHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if not (package_logger.propagate and _has_root_console_handler()):
            console.print(self.format(record))


def _has_root_console_handler() -> bool:
    streams = [getattr(handler, "stream", None) for handler in logging.root.handlers]
    return sys.stderr in streams or sys.stdout in streams


# Installed on import, so that worker processes and scripts report as the command line does.
package_logger.addHandler(_ConsoleHandler())
package_logger.setLevel(package_logger.level or logging.INFO)


@contextmanager
def log_to_console(level: int) -> Iterator[None]:
    """Render records of at least `level` on the console only, whatever the root logger has."""
    previous_level, previous_propagate = package_logger.level, package_logger.propagate
    package_logger.setLevel(level)
    package_logger.propagate = False
    try:
        yield
    finally:
        package_logger.setLevel(previous_level)
        package_logger.propagate = previous_propagate
