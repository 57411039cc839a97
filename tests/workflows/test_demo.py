import io
import shlex
from contextlib import redirect_stderr, redirect_stdout
from types import SimpleNamespace

import pytest

from reelqa.cli import main
from reelqa.workflows import demo

pytestmark = [pytest.mark.downloads, pytest.mark.slow]


@pytest.fixture(scope="module")
def demo_result(tmp_path_factory):
    directory = tmp_path_factory.mktemp("demo") / "demo"
    stdout, stderr = io.StringIO(), io.StringIO()
    with pytest.MonkeyPatch.context() as patch, redirect_stdout(stdout), redirect_stderr(stderr):
        patch.setattr(demo, "CLIP_COUNTS", {"train": 2, "val": 1, "test": 1})
        scores = demo.demo(directory, workers=0)
    output = {"stdout": stdout.getvalue(), "stderr": stderr.getvalue()}
    return SimpleNamespace(directory=directory, scores=scores, **output)


def test_demo_learns_from_subtitles(demo_result):
    assert demo_result.scores["subtitles-only"]["groups"][demo.SUBTITLE_GROUP]["accuracy"] > 0.5


def test_demo_writes_a_report(demo_result):
    assert "transformer" in (demo_result.directory / "report.html").read_text()


def test_demo_output_is_short(demo_result):
    assert len((demo_result.stdout + demo_result.stderr).splitlines()) < 30


def test_suggested_commands_succeed(demo_result):
    show, ask, _ = (line for line in demo_result.stdout.splitlines() if line.startswith("  reelqa"))
    assert [main(shlex.split(line)[1:]) for line in (show, ask)] == [0, 0]
