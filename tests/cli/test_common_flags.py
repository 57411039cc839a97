import errno
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from reelqa import ReelqaError, accel
from reelqa.cli import COMMANDS, main, run
from reelqa.cluster import ClusterOptions
from reelqa.util.errors import Failure, add_path_to_os_error
from reelqa.util.process_resources import get_core_count, get_thread_count
from tests.support import ROOT


@dataclass(frozen=True, kw_only=True)
class PaintOptions(ClusterOptions):
    colour: str
    """Which paint."""
    coats: int = 1


def get_help(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    return capsys.readouterr().out


@pytest.mark.parametrize("command", COMMANDS)
def test_every_help_shows_the_common_flags_and_no_noise(command, capsys):
    help_text = get_help(command, capsys)
    assert "--threads" in help_text
    assert "--debug" in help_text
    for noise in ("options options", "(default: True)", "(default: None)"):
        assert noise not in help_text


def test_a_commands_own_options_come_before_the_clusters(capsys):
    help_text = get_help("extract", capsys)
    panels = help_text[help_text.index("--help") :]
    order = ["--recipe", "cluster options", "--slurm-partition", "--no-fast-paths"]
    assert sorted(order, key=panels.rindex)[1:] == order[1:]
    assert panels.index("--recipe") < panels.index("cluster options")


def test_options_shown_in_several_panels_arrive_as_one_object():
    calls = []
    defaults = PaintOptions(colour="red", coats=3, slurm_cores=2)

    def apply_paint(wall: str, /, options: PaintOptions = defaults) -> None:
        calls.append((wall, options))

    assert run(apply_paint, ["north", "--workers", "4", "--colour", "blue", "--no-slurm-gpu"]) == 0
    expected = PaintOptions(colour="blue", coats=3, slurm_cores=2, workers=4, slurm_gpu=False)
    assert calls == [("north", expected)]
    assert run(apply_paint, ["north", "--workers", "-1"]) == 2


@pytest.mark.parametrize("again", [["--fusion-options", "b=2"], ["--fusion_options=b=2"]])
def test_a_list_that_is_given_twice_loses_no_value_in_silence(again, capsys):
    calls = []

    def run_command(fusion_options: tuple[str, ...] = (), epochs: int = 1) -> None:
        calls.append((fusion_options, epochs))

    assert run(run_command, ["--fusion-options", "a=1", *again]) == 2
    assert "--fusion-options is given more than once" in capsys.readouterr().err
    assert (
        run(run_command, ["--epochs", "2", "--fusion-options", "a=1", "b=2", "--epochs", "3"]) == 0
    )
    assert calls == [(("a=1", "b=2"), 3)]


def test_the_common_flags_last_only_as_long_as_the_command():
    calls = []

    def run_command() -> None:
        calls.append((get_core_count(), get_thread_count(), accel.is_on("dropout")))

    before = dict(os.environ), sys.stdout, sys.stdout.errors
    assert run(run_command, ["--threads", "3", "--no-fast-paths", "--debug"]) == 0
    assert calls == [(3, 3, False)]
    assert (dict(os.environ), sys.stdout, sys.stdout.errors) == before
    assert run(run_command, ["--threads", "0"]) == 2


def test_a_mistyped_switch_is_refused_with_the_valid_names(monkeypatch, capsys):
    monkeypatch.setenv("REELQA_NO_FAST_PATHS", "lsmt")
    assert run(lambda: None, []) == 2
    assert "lstm" in capsys.readouterr().err


@pytest.mark.parametrize("debug", [False, True])
def test_debug_shows_where_an_error_came_from(debug, capsys):
    def run_command() -> None:
        raise ReelqaError("no such clip")

    assert run(run_command, ["--debug"] * debug) == 2
    stderr = capsys.readouterr().err
    assert stderr.endswith("error: no such clip\n")
    assert ("in run_command" in stderr) == debug


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_full_disk_names_its_path(capsys):
    def run_command() -> None:
        with add_path_to_os_error("runs/a/run.json"):
            Path("/dev/full").write_text("{}")

    assert run(run_command, []) == 2
    assert capsys.readouterr().err == f"error: runs/a/run.json: {os.strerror(errno.ENOSPC)}\n"


def test_an_unexpected_failure_keeps_its_traceback(monkeypatch):
    def raise_key_error():
        return {}["frames"]

    with pytest.raises(KeyError) as raised:
        raise_key_error()
    failure = Failure.from_exception(raised.value)
    assert str(failure).startswith("KeyError: 'frames' (test_common_flags.py, line ")
    assert "in raise_key_error" in failure.traceback
    assert "in raise_key_error" not in str(failure)
    assert Failure.from_exception(ReelqaError("bad clip")) == Failure("bad clip")
    monkeypatch.setenv("REELQA_DEBUG", "1")
    assert "in raise_key_error" in str(failure)


def test_a_closed_pipe_changes_neither_the_work_nor_the_status(tmp_path):
    code = (
        "import sys, pathlib, reelqa.cli\n"
        "def run_command(out: pathlib.Path) -> None:\n"
        "    print('row\\n' * 100_000)\n"
        "    out.write_text('done')\n"
        "    print('last')\n"
        "sys.exit(reelqa.cli.run(run_command))"
    )
    reader, writer = os.pipe()
    os.close(reader)
    command = [sys.executable, "-c", code, "--out", tmp_path / "report"]
    process = subprocess.run(command, stdout=writer, stderr=subprocess.PIPE, cwd=ROOT, check=False)
    os.close(writer)
    assert (process.returncode, process.stderr) == (0, b"")
    assert (tmp_path / "report").read_text() == "done"


@pytest.mark.parametrize(("library", "is_skipped"), [("pybind11", True), ("nanobind", False)])
def test_the_final_collection_runs_only_where_leaks_are_reported(library, is_skipped):
    code = (
        "import atexit, gc, reelqa.cli\n"
        f"metaclass = type('meta', (type,), {{'__module__': {library!r}}})\n"
        "count = gc.get_freeze_count()\n"
        "atexit.register(lambda: print(gc.get_freeze_count() > count))\n"
        "reelqa.cli.main()"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.splitlines()[-1] == str(is_skipped)
