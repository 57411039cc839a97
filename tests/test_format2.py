"""Stores, runs and sweeps that release 0.2.0 wrote. They must never be regenerated.

`format2/finished` and `format2/unfinished` hold the outputs of `COMMANDS`, the latter interrupted
within the second epoch or after four replies. `format2/expected` holds what that release's
`evaluate --answers` and `report --csv` gave for the finished ones. All data is synthetic.
"""

import csv
import gzip
import json
import shutil
from contextlib import chdir
from pathlib import Path

import pytest
import torch

from reelqa import accel, open_store
from reelqa.cli import main
from tests.support import ROOT

FIXTURE = ROOT / "tests/format2"
RECORDED_DIRECTORY = "/tmp/reelqa-format2"
TABLE = "--dataset custom --annotations table --store store"
TRAINING = "--text learned --epochs 3 --batch-size 6 --trackers none"
COMMANDS = {
    "transformer": f"train {TABLE} --model transformer --streams S T I --width 8 "
    f"--model-options pair_buckets=32 {TRAINING}",
    "tvqa": "train --dataset tvqa --annotations tvqa --store tvqa/store --model tvqa "
    f"--streams S V I --width 2 --learning-rate 0.05 --keep last {TRAINING}",
    "sweep": f"sweep {TABLE} --fusions concat mlb --fusion-dim 4 --streams S --width 2 "
    f"--learning-rate 0.05 --seeds 0 --workers 0 {TRAINING}",
    "generative": f"zero-shot chat_model {TABLE} --clips clips --frame-count 2 --workers 0",
    "joint": f"zero-shot encoder {TABLE} --workers 0",
}
CONFIDENCE_TOLERANCE = 2.5e-4  # the files have four decimals


@pytest.fixture(autouse=True)
def _working_copy(tmp_path, monkeypatch):
    """Work on the CPU, in a copy whose runs record the copy's paths, as if written there."""
    directory = shutil.copytree(FIXTURE, tmp_path / "copy")
    for path in directory.glob("*finished/**/*.json"):
        path.write_text(path.read_text().replace(RECORDED_DIRECTORY, str(directory)))
    for path in directory.glob("*/transformer/*.gz"):  # mostly zeros, and 8 MB in all
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with chdir(directory):
        yield


def run_command(command):
    assert main(command.split()) == 0


def read_column(path, name):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return [row[name] for row in csv.DictReader(file)]


def read_numbers(path, name):
    return [float(cell) for cell in read_column(path, name)]


def read_losses(directory):
    """The loss at each validation of each run in `directory`."""
    records = [json.loads(path.read_text()) for path in sorted(Path(directory).rglob("run.json"))]
    return [point["loss"] for record in records for point in record["history"]]


def assert_released_answers(state, name, split):
    run_command(f"evaluate {state}/{name} --split {split} --answers answers.csv")
    expected = f"expected/{name}-{split}.csv"
    for column in ("id", "prediction", "correct"):
        assert read_column("answers.csv", column) == read_column(expected, column)
    assert read_numbers("answers.csv", "confidence") == pytest.approx(
        read_numbers(expected, "confidence"), abs=CONFIDENCE_TOLERANCE
    )


def assert_released_report(path, name):
    run_command(f"report {path} --csv report.csv")
    expected = read_numbers(f"expected/{name}-report.csv", "score")
    assert read_numbers("report.csv", "score") == pytest.approx(expected)


@pytest.mark.parametrize("store", ["store", "tvqa/store"])
def test_stores_pass_verification(store):
    run_command(f"verify {store}")


def test_the_transcript_is_readable():
    cues = [tuple(cue) for cue in open_store("store")["transcript"].cues("c0")]
    assert [text for _, _, text in cues] == ["Where is the key?", "Ann : It is red."]
    assert cues[1][:2] == pytest.approx((1.1, 1.9))


def test_extraction_resumes_without_recomputing_frames():
    parts = sorted(Path("store/frames").glob("part-*"))
    run_command(
        "extract clips --store store --features frames --frames-weights encoder --fps 2 --workers 0"
    )
    assert sorted(Path("store/frames").glob("part-*")) == parts


def test_stored_visual_tokens_replace_the_clips(monkeypatch):
    # The random model gives the letters 1% of the probability, which a new run refuses.
    monkeypatch.setattr("reelqa.inference.base.MIN_LETTER_PROBABILITY", 0)
    shutil.rmtree("clips")
    run_command(f"zero-shot chat_model {TABLE} --frame-count 2 --workers 0 --out new/generative")
    assert_released_answers("new", "generative", "val")


@pytest.mark.parametrize("split", ["val", "train"])
@pytest.mark.parametrize("name", ["transformer", "tvqa", "generative", "joint"])
def test_finished_runs_give_the_released_answers(name, split):
    """The runs hold no results for `train`, so that split is computed by the current code."""
    assert_released_answers("finished", name, split)


@pytest.mark.parametrize("name", COMMANDS)
def test_finished_runs_report_the_released_scores(name):
    assert_released_report(f"finished/{name}", name)


@pytest.mark.parametrize("name", COMMANDS)
def test_repeating_a_finished_command_changes_no_weights_or_replies(name):
    def read_outputs():
        paths = Path("finished", name).rglob("*")
        suffixes = (".safetensors", ".jsonl")
        return {path: path.read_bytes() for path in paths if path.suffix in suffixes}

    expected = read_outputs()
    run_command(f"{COMMANDS[name]} --out finished/{name}")
    assert read_outputs() == expected


@pytest.mark.parametrize("name", ["transformer", "tvqa", "sweep"])
def test_resumed_training_reaches_the_released_losses(name):
    run_command(f"{COMMANDS[name]} --out unfinished/{name}")
    tolerance = 1e-4 if accel.is_on("dropout") else 0.3  # plain torch draws other dropout masks
    expected = read_losses(FIXTURE / "finished" / name)
    assert read_losses(f"unfinished/{name}") == pytest.approx(expected, abs=tolerance)


def test_a_resumed_zero_shot_run_asks_only_the_remaining_questions():
    run_command(f"{COMMANDS['generative']} --out unfinished/generative")
    replies = Path("unfinished/generative/replies.jsonl").read_text().strip().splitlines()
    assert len(replies) == 9
    assert_released_answers("unfinished", "generative", "val")
