"""A predictor in one file outside the package works with every command that reads a run."""

import csv
import json
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image

from reelqa.cli import main
from tests.support import ROOT

PREDICTOR = "mine.py:Brightness"
ZERO_SHOT = f"zero-shot {PREDICTOR} --dataset custom --annotations table --clips clips --out run"
QUESTION = "'How is the light?' --choices dark bright --json"
LEVELS = {"cave": 20, "beach": 230, "cellar": 60, "snow": 250}
ANSWERS = {  # the last label is wrong, so that a perfect score is not
    "val": {"cave": "dark", "beach": "bright"},
    "test": {"cellar": "dark", "snow": "dark"},
}


@pytest.fixture
def run_command(capsys):
    def get_output(command, expected_status=0):
        capsys.readouterr()
        status = main(shlex.split(command))
        output = capsys.readouterr()
        assert status == expected_status, output.err
        return output.err if status else output.out

    return get_output


@pytest.fixture(autouse=True)
def _create_run(tmp_path, monkeypatch, run_command):
    monkeypatch.chdir(tmp_path)
    shutil.copy(ROOT / "examples/brightness_predictor.py", "mine.py")
    Path("clips").mkdir()
    for name, level in LEVELS.items():
        first, second = (Image.new("RGB", (16, 16), (level + step,) * 3) for step in range(2))
        first.save(f"clips/{name}.gif", append_images=[second], duration=500)
    Path("table").mkdir()
    for split, answers in ANSWERS.items():
        rows = [f"{clip},How is the light?,dark,bright,{answers[clip]}" for clip in answers]
        header = "clip,question,choice1,choice2,answer"
        Path(f"table/{split}.csv").write_text("\n".join([header, *rows]))
    run_command(f"{ZERO_SHOT} --workers 0")


def test_evaluate_scores_a_new_split(run_command):
    output = run_command("evaluate run --split test --trust-code --json --predictions out.json")
    assert json.loads(output)["accuracy"] == 0.5
    assert list(json.loads(Path("out.json").read_text()).values()) == [0, 1]


def test_report_shows_the_run_without_importing_it(run_command):
    Path("mine.py").write_text("raise SystemExit('a report must not run this')")
    run_command("report run --csv report.csv --html report.html")
    (row,) = csv.DictReader(Path("report.csv").read_text().splitlines())
    assert "Brightness" in row["setting"]
    assert float(row["score"]) == 100


@pytest.mark.parametrize("model", ["run --trust-code", PREDICTOR])
@pytest.mark.parametrize(("clip", "expected"), [("cellar", "dark"), ("snow", "bright")])
def test_ask_answers_about_a_raw_clip(model, clip, expected, run_command):
    output = run_command(f"ask {model} clips/{clip}.gif {QUESTION}")
    assert json.loads(output)["answer"] == expected


@pytest.mark.parametrize(
    "command", ["evaluate run --split test", f"ask run clips/snow.gif {QUESTION}"]
)
def test_the_runs_code_needs_trust(command, run_command):
    assert "--trust-code" in run_command(command, expected_status=2)


def test_an_edited_predictor_is_rejected(run_command):
    Path("mine.py").write_text(Path("mine.py").read_text().replace("-10 *", "10 *"))
    assert "mine.py" in run_command("evaluate run --split test --trust-code", expected_status=2)
