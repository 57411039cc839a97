"""The files in examples/, used through the command line as a researcher would use their own."""

import json
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir

import pytest
from PIL import Image

from reelqa.cli import main
from tests.support import ROOT

pytestmark = pytest.mark.slow

COLOURS = {"red": (220, 30, 30), "blue": (30, 60, 230)}
DATA = "--dataset folder_dataset.py:ClassFolders --annotations clips --store store"
MODEL = "--model pooling_model.py:Pooling --model-options width=16 --epochs 12 --learning-rate 0.02"


ASK = "ask run clips/test/blue/test-blue-0.gif 'What is happening?' --choices red blue --json"


def write_clips(directory):
    for split, count in {"train": 4, "val": 2, "test": 2}.items():
        for name, colour in COLOURS.items():
            (directory / split / name).mkdir(parents=True)
            for number in range(count):
                shades = [tuple(value + number + step for value in colour) for step in range(3)]
                first, *rest = (Image.new("RGB", (16, 16), shade) for shade in shades)
                clip = directory / split / name / f"{split}-{name}-{number}.gif"
                first.save(clip, save_all=True, append_images=rest, duration=400)


def run_reelqa(command):
    assert main(shlex.split(command)) == 0


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A directory with copies of the examples, and the store, run and sweep that they make."""
    directory = tmp_path_factory.mktemp("examples")
    shutil.copytree(ROOT / "examples", directory, dirs_exist_ok=True)
    write_clips(directory / "clips")
    extractor = "--features colour_extractor.py:Colours --feature-options cells=1"
    grid = "--fusions concat gated_operator.py:Gated --seeds 0"
    with chdir(directory), pytest.MonkeyPatch.context() as patch:
        # Twelve steps reach an accuracy of 1 with the CPU's precision and random draws.
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setattr("torch.cuda.is_available", lambda: False)
        patch.setattr("torch.cuda.device_count", lambda: 0)
        run_reelqa(f"extract clips --store store {extractor} --workers 2")
        run_reelqa(f"train {DATA} {MODEL} --fusion gated_operator.py:Gated --out run")
        run_reelqa(f"sweep {DATA} {MODEL} {grid} --workers 1 --out sweep")
    return directory


def test_run_is_evaluated_from_another_directory(project):
    command = [sys.executable, "-m", "reelqa", "evaluate", str(project / "run"), "--json"]
    output = subprocess.check_output([*command, "--split", "test", "--trust-code"], cwd=ROOT)
    assert json.loads(output)["accuracy"] == 1


def test_ask_requires_trust_code(project, monkeypatch, capsys):
    monkeypatch.chdir(project)
    assert main(shlex.split(ASK)) == 2
    assert "--trust-code" in capsys.readouterr().err


def test_ask_uses_the_plugins(project, monkeypatch, capsys):
    monkeypatch.chdir(project)
    run_reelqa(f"{ASK} --trust-code")
    assert json.loads(capsys.readouterr().out)["answer"] == "blue"


def test_report_imports_no_plugin(project, monkeypatch, capsys):
    monkeypatch.chdir(project)
    for file in project.glob("*.py"):
        file.write_text("raise SystemExit('a report must not run this')")
    try:
        run_reelqa("report sweep --split test")
    finally:
        shutil.copytree(ROOT / "examples", project, dirs_exist_ok=True)
    report = capsys.readouterr().out
    assert "Gated" in report
    assert "Pooling" in report
