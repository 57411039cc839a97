"""Which model `train` uses without --model."""

import json
from dataclasses import replace

import pytest

from reelqa.cli import main
from tests.support import build_arguments
from tests.train.custom_tables import create_custom_options


@pytest.fixture
def custom_options(tmp_path):
    return replace(create_custom_options(tmp_path), model="", width=8, word_vectors="none")


def train_and_read_model(options, run_directory):
    assert main([*build_arguments(options, run_directory), "--trackers", "none"]) == 0
    return json.loads((run_directory / "run.json").read_text())["model"]["model"]


def test_a_custom_dataset_defaults_to_the_transformer(custom_options, tmp_path):
    assert train_and_read_model(custom_options, tmp_path / "run") == "transformer"


def test_a_published_dataset_defaults_to_its_papers_model(tiny, tmp_path):
    options = replace(tiny, model="", streams=("I",))
    assert train_and_read_model(options, tmp_path / "run") == "tvqa"


def test_an_existing_run_defaults_to_its_own_model(custom_options, tmp_path):
    train_and_read_model(replace(custom_options, model="tvqa"), tmp_path / "run")
    assert train_and_read_model(replace(custom_options, epochs=2), tmp_path / "run") == "tvqa"
    assert json.loads((tmp_path / "run/run.json").read_text())["history"][-1]["epoch"] == 2
