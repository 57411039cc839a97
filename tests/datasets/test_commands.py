import json

import numpy as np
import pytest

from reelqa.cli import main
from reelqa.store import Layout
from tests.support import ROOT, store_rows, write_tiny_dataset

SMALL_MODEL = ["--model", "tvqa", "--width", "8", "--epochs", "1"]


def run_command(*arguments):
    return main(list(map(str, arguments)))


@pytest.fixture(scope="module")
def plugin_run(tmp_path_factory):
    """A run on the example dataset, and the flags that select that dataset."""
    directory = tmp_path_factory.mktemp("plugin")
    rows = {}
    for number in range(12):
        clip = directory / "clips/train" / ("golf", "polo")[number % 2] / f"{number}.mp4"
        clip.parent.mkdir(parents=True, exist_ok=True)
        clip.touch()
        rows[str(number)] = {"values": np.eye(2)[[number % 2]]}
    store = directory / "store"
    store_rows(store, "frames", Layout.dense(2), rows)
    flags = ["--dataset", f"{ROOT}/examples/folder_dataset.py:ClassFolders"]
    flags += ["--annotations", directory / "clips", "--dataset-options", "question=Which sport?"]
    run = directory / "run"
    assert run_command("train", *flags, "--store", store, *SMALL_MODEL, "--out", run) == 0
    return run, flags


@pytest.fixture(scope="module")
def tvqa_directory(tmp_path_factory):
    """TVQA annotations, with a trained run in `run`."""
    directory = tmp_path_factory.mktemp("tvqa")
    store = write_tiny_dataset(directory, clips=(2, 1, 1))
    flags = ["--dataset", "tvqa", "--annotations", directory, "--store", store, "--blind"]
    assert run_command("train", *flags, *SMALL_MODEL, "--out", directory / "run") == 0
    return directory


def submit_run(run, path):
    return run_command("submit", run, "--model-name", "m", "--author", "a", "--out", path)


def test_score_agrees_with_evaluate_on_a_plugin_dataset(plugin_run, tmp_path, capsys):
    run, flags = plugin_run
    file = tmp_path / "predictions.json"
    assert run_command("evaluate", run, "--trust-code", "--json", "--predictions", file) == 0
    assert run_command("score", file, *flags, "--json") == 0
    evaluated, scored = map(json.loads, capsys.readouterr().out.splitlines())
    assert evaluated["groups"] == scored["groups"]
    assert scored["adjustments"] == {"held out from train (a tenth of its clips)": 2}


@pytest.mark.parametrize(("flags", "expected"), [([], "--trust-code"), (["--trust-code"], "tvqa")])
def test_submit_rejects_a_plugin_dataset(flags, expected, plugin_run, tmp_path, capsys):
    run, _ = plugin_run
    assert run_command("submit", run, "--out", tmp_path / "out.json", *flags) == 2
    assert expected in capsys.readouterr().err


@pytest.mark.parametrize("name", ["run/run.json", "tvqa_val.jsonl"])
def test_submit_does_not_overwrite_other_files(name, tvqa_directory, capsys):
    path = tvqa_directory / name
    content = path.read_bytes()
    assert submit_run(tvqa_directory / "run", path) == 2
    assert path.name in capsys.readouterr().err
    assert path.read_bytes() == content


def test_submit_overwrites_a_previous_submission(tvqa_directory, tmp_path):
    assert [submit_run(tvqa_directory / "run", tmp_path / "entry.zip") for _ in range(2)] == [0, 0]
