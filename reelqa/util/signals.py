"""Let work reach a safe point before Ctrl-C or SIGTERM ends it."""

import signal
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass


@dataclass
class StopRequest:
    received_at: float = 0
    """The `time.monotonic` of the first signal, or 0."""


@contextmanager
def defer_signals(on_signal: Callable[[], None] = lambda: None) -> Iterator[StopRequest]:
    """The first signal is only recorded; a second raises `KeyboardInterrupt` at once."""
    stop = StopRequest()

    def handle(*_: object) -> None:
        if stop.received_at:
            raise KeyboardInterrupt
        stop.received_at = time.monotonic()
        on_signal()

    with _install_handler(handle, signal.SIGINT, signal.SIGTERM):
        yield stop


def raise_on_sigterm() -> AbstractContextManager[None]:
    """Raise KeyboardInterrupt on SIGTERM, so that a command cleans up and cancels its jobs."""
    return _install_handler(signal.default_int_handler, signal.SIGTERM)


@contextmanager
def _install_handler(handle: Callable[..., None], *numbers: int) -> Iterator[None]:
    previous = {}
    if threading.current_thread() is threading.main_thread():  # required by `signal.signal`
        previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
