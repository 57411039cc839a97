import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from reelqa import ReelqaError
from reelqa.util.outputs import create_prefix_detector, write_output_directory, write_output_file

REPORT = "data,setting\n"
IS_REPORT = create_prefix_detector(b"data,setting")


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    files = {
        "annotations/train.csv": "clip,question\n",
        "annotations/extra.csv": "clip,question\n",
        "runs/a/run.json": "{}",
        "runs/a/notes.csv": "mine",
        "store/zarr.json": "{}",
        "elsewhere/table.csv": "clip,question\n",
        "video.mp4": "frames",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    (tmp_path / "link.csv").symlink_to("annotations/extra.csv")
    (tmp_path / "loop.csv").symlink_to("loop.csv")
    monkeypatch.chdir(tmp_path)


def write(path, inputs=("runs", "annotations", None), is_previous_output=None, text=REPORT):
    with write_output_file(path, inputs=inputs, is_previous_output=is_previous_output) as temporary:
        temporary.write_text(text)


def read_tree():
    return {path: path.is_file() and path.read_text() for path in Path().rglob("*")}


@pytest.mark.parametrize("is_previous_output", [None, IS_REPORT])
@pytest.mark.parametrize(
    "path",
    [
        "annotations/train.csv",
        "annotations/extra.csv",
        "annotations/test.csv",
        "runs/a/../../annotations/extra.csv",
        "link.csv",
        "loop.csv",
        "runs/a/run.json",
        "runs/a/results-test.json",
        "runs/a/notes.csv",
        "store/frames/new.csv",
        "video.mp4",
        "video.mp4/report.csv",
        "elsewhere",
    ],
)
def test_a_protected_path_is_not_written(path, is_previous_output):
    before = read_tree()
    with pytest.raises(ReelqaError, match=path):
        write(path, is_previous_output=is_previous_output)
    assert read_tree() == before


def test_a_foreign_file_is_recognized_by_its_content():
    with pytest.raises(ReelqaError, match=r"elsewhere/table\.csv"):
        write("elsewhere/table.csv", is_previous_output=IS_REPORT)
    with pytest.raises(ReelqaError, match=r"elsewhere/table\.csv"):
        write("elsewhere/table.csv", is_previous_output=lambda path: json.loads(path.read_text()))


def test_an_input_is_kept_under_any_name_even_if_it_looks_like_an_output():
    write("first.csv")
    os.link("first.csv", "second.csv")
    with pytest.raises(ReelqaError, match="is an input"):
        write("second.csv", ["first.csv"], IS_REPORT)


@pytest.mark.parametrize(
    "path", ["report.csv", "report", "new/r.csv", "runs/a/test.csv", "annotations/report.csv"]
)
def test_an_output_can_be_written_again(path):
    write(path, [".", "runs/a", "annotations"], IS_REPORT)
    Path(path).chmod(0o600)
    write(path, [".", "runs/a", "annotations"], IS_REPORT, REPORT + "again")
    assert Path(path).read_text() == REPORT + "again"
    assert Path(path).stat().st_mode & 0o777 == 0o600


def test_a_symlink_is_written_through():
    Path("latest.csv").symlink_to("elsewhere/new.csv")
    write("latest.csv")
    write("latest.csv", is_previous_output=IS_REPORT, text="again")
    assert Path("latest.csv").is_symlink()
    assert Path("elsewhere/new.csv").read_text() == "again"


def test_a_pipe_is_written_through():
    os.mkfifo("pipe")
    with ThreadPoolExecutor() as threads:
        received = threads.submit(Path("pipe").read_text)
        write("pipe")
    assert received.result() == REPORT
    assert Path("pipe").is_fifo()


def test_standard_output_keeps_its_order_when_redirected_to_a_file():
    code = (
        "from reelqa.util.outputs import write_output_file as output_file\n"
        "print('before')\n"
        "with output_file('/dev/stdout') as temporary: temporary.write_text('table\\n')\n"
        "print('after')"
    )
    with Path("log.txt").open("w") as log:
        subprocess.run([sys.executable, "-c", code], stdout=log, check=True)
    assert Path("log.txt").read_text() == "before\ntable\nafter\n"


def test_a_directory_must_be_new_or_empty():
    Path("empty").mkdir()
    with write_output_directory("empty") as directory:
        (directory / "a").write_text("a")
    assert Path("empty/a").read_text() == "a"
    for path in ("empty", "video.mp4", "store/export"):
        with pytest.raises(ReelqaError, match=path), write_output_directory(path):
            pass
