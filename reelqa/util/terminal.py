"""Keep errors on stdout and stderr from aborting a command."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any, TextIO, cast


@contextmanager
def suppress_output_errors() -> Iterator[None]:
    """Ignore a broken pipe, as after `| head`, and escape characters that the locale lacks.

    The command still writes its files, and its exit status is unaffected.
    """
    output = _ErrorTolerantStream(sys.stdout)
    errors = _ErrorTolerantStream(sys.stderr)
    with redirect_stdout(cast(TextIO, output)), redirect_stderr(cast(TextIO, errors)):
        try:
            yield
        finally:
            output.flush()


class _ErrorTolerantStream:
    def __init__(self, stream: TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        with self._suppress_broken_pipe():
            self._stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        return len(text)

    def flush(self) -> None:
        with self._suppress_broken_pipe():
            self._stream.flush()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    @contextmanager
    def _suppress_broken_pipe(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            # Otherwise Python would fail again when it flushes the stream at exit.
            null_descriptor = os.open(os.devnull, os.O_WRONLY)
            os.dup2(null_descriptor, self._stream.fileno())
            os.close(null_descriptor)
