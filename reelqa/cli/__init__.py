"""The `reelqa` command. Each subcommand's module is imported only when it runs."""

import atexit
import gc
import importlib
import keyword
import logging
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

from reelqa.accel.switch import SWITCH_VARIABLE, get_disabled_paths
from reelqa.util.errors import (
    DEBUG_VARIABLE,
    AbortedError,
    ReelqaError,
    describe_os_error,
    get_by_name,
    is_debug_enabled,
    require_positive,
)
from reelqa.util.process_resources import (
    OPENMP_VARIABLE,
    THREADS_VARIABLE,
    disable_gc,
    override_environment,
)
from reelqa.util.signals import raise_on_sigterm
from reelqa.util.terminal import suppress_output_errors

COMMANDS = {
    "demo": "Render a small dataset, extract it, train on it and score it",
    "extract": "Store the features of videos, GIFs or frame directories",
    "embed": "Store embeddings of a dataset's text",
    "info": "Describe a store",
    "show": "Draw a clip's frames, boxes, concepts and subtitles",
    "search": "Find the moments of a store that match a text, in frames and in speech",
    "verify": "Check every byte of a store, and repair it",
    "import": "Bring NumPy, HDF5, pickle or TSV features into a store",
    "export": "Write features for other programs to read",
    "compare": "Give the cosine between two stores' features, clip by clip",
    "train": "Train a model, or resume its run",
    "evaluate": "Score a run on a split",
    "ask": "Ask a pretrained model, or a run, about a raw clip or image",
    "zero-shot": "Score a pretrained model on a dataset, with no training",
    "sweep": "Train a grid of models, operators, streams and seeds",
    "report": "Compare runs, with intervals, in a terminal or as HTML, Markdown, CSV or LaTeX",
    "score": "Score a file of predictions",
    "submit": "Write the file that the leaderboard of TVQA, VQA or LongVideoBench takes",
}
_NON_NETWORK_COMMANDS = ("info", "show", "verify", "import", "export", "compare", "report", "score")


@dataclass(frozen=True, kw_only=True)
class ProcessOptions:
    threads: int | None = None
    """Use at most this many cores, shared among this machine's workers. Default: all."""
    debug: bool = False
    """Print the traceback of every error and failure."""

    def to_environment(self) -> dict[str, str]:
        """The same settings as environment variables, which the library and its workers read."""
        require_positive(threads=self.threads)
        variables = {}
        if self.threads:
            variables[THREADS_VARIABLE] = variables[OPENMP_VARIABLE] = str(self.threads)
        if self.debug:
            variables[DEBUG_VARIABLE] = "1"
        return variables


@dataclass(frozen=True, kw_only=True)
class ComputeOptions(ProcessOptions):
    no_fast_paths: bool = False
    """Run plain torch, without reelqa's processor-specific fast paths."""

    def to_environment(self) -> dict[str, str]:
        switch = {SWITCH_VARIABLE: "1"} if self.no_fast_paths else {}
        return super().to_environment() | switch


def run(
    command: Callable[..., Any],
    arguments: Sequence[str] | None = None,
    prog: str | None = None,
    common: type[ProcessOptions] = ComputeOptions,
) -> int:
    """Parse `command`'s flags and the `common` ones, call it, and return an exit status."""
    from reelqa.cli.flags import parse_arguments
    from reelqa.util.console import log_to_console

    with suppress_output_errors(), ExitStack() as stack:
        try:
            with raise_on_sigterm():
                call, process = parse_arguments(command, common, arguments, prog)
                stack.enter_context(override_environment(process.to_environment()))
                log_level = logging.DEBUG if is_debug_enabled() else logging.INFO
                stack.enter_context(log_to_console(log_level))
                get_disabled_paths()  # validates the environment variable before any work
                return int(call() or 0)
        except ReelqaError as error:
            _print_error(f"error: {error}")
            return 1 if isinstance(error, AbortedError) else 2
        except OSError as error:  # such as an output file in a read-only directory
            _print_error(f"error: {describe_os_error(error)}")
            return 2
        except KeyboardInterrupt:
            _print_error("Stopped. Finished work is kept; the same command resumes.")
            return 130


def main(arguments: Sequence[str] | None = None) -> int:
    if arguments is None:  # called as the program, not as a library
        atexit.register(_skip_final_collection)
    name, *rest = (sys.argv[1:] if arguments is None else arguments) or ["--help"]
    with suppress_output_errors():
        if name in ("-h", "--help"):
            print("usage: reelqa COMMAND [--help]\n")
            for command, purpose in COMMANDS.items():
                print(f"  {command:<11}{purpose}")
            return 0
        if name == "--version":
            print(importlib.import_module("importlib.metadata").version("reelqa"))
            return 0
        try:
            get_by_name(COMMANDS, name, "command")
        except ReelqaError as error:
            _print_error(f"error: {error}")
            return 2
    common = ProcessOptions if name in _NON_NETWORK_COMMANDS else ComputeOptions
    return run(_import_command(name), rest, f"reelqa {name}", common)


def _skip_final_collection() -> None:
    """Collecting torch's objects at exit takes a second.

    nanobind, which Triton uses from 3.9, would report every uncollected object as a leak.
    """
    metaclasses = type.__subclasses__(type)
    if all(metaclass.__module__ != "nanobind" for metaclass in metaclasses):
        gc.freeze()


@disable_gc()
def _import_command(name: str) -> Callable[..., Any]:
    module = f"{name}_" if keyword.iskeyword(name) else name.replace("-", "_")
    return importlib.import_module(f"reelqa.cli.{module}").main


def _print_error(message: str) -> None:
    """Print `message`, and with --debug the traceback of the current exception."""
    if is_debug_enabled():
        traceback.print_exc()
    print(message, file=sys.stderr)
