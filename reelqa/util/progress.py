"""Progress reporting: a live bar in a terminal, and one line a minute otherwise."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta

from rich.filesize import decimal
from rich.progress import BarColumn, Progress, TextColumn

from reelqa.util.console import console, log_to_console

logger = logging.getLogger(__name__)

_LOG_INTERVAL_SECONDS = 60


def suppress_logging() -> AbstractContextManager[None]:
    """Suppress progress, notices and warnings within the block."""
    return log_to_console(logging.ERROR)


def format_duration(seconds: float) -> str:
    return f"{seconds:.1f} s" if seconds < 60 else str(timedelta(seconds=round(seconds)))


def format_bytes(nbytes: float) -> str:
    return decimal(round(nbytes))


@contextmanager
def show_progress(
    title: str, unit: str, enabled: bool = True
) -> Iterator[Callable[[float, float, str], None]]:
    """Yield `update(completed fraction, completed units, note)`."""
    enabled = enabled and logger.isEnabledFor(logging.INFO)
    start_time = last_log_time = time.monotonic()
    columns = (
        TextColumn(title, markup=False),
        BarColumn(),
        TextColumn("{task.description}", markup=False),
    )
    with Progress(
        *columns, console=console, transient=True, disable=not (enabled and console.is_terminal)
    ) as bar:
        task = bar.add_task("", total=1)

        def update(fraction: float, units: float, note: str) -> None:
            nonlocal last_log_time
            now = time.monotonic()
            elapsed = max(now - start_time, 1e-3)
            remaining = (
                format_duration(elapsed * (1 - fraction) / fraction) if fraction else "unknown time"
            )
            rate = units / elapsed
            rate_text = f"{rate:,.1f}" if rate >= 1 else f"{rate:.2g}"
            status = f"{note}, {rate_text} {unit}/s, {remaining} left"
            bar.update(task, completed=fraction, description=status)
            if enabled and not console.is_terminal and now - last_log_time > _LOG_INTERVAL_SECONDS:
                last_log_time = now
                logger.info("%s: %s", title, status)

        yield update
