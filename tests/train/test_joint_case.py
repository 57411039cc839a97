"""SigLIP 2's `joint` feature, as reelqa 0.2 stored it: without lower-casing the texts."""

import shlex
from dataclasses import replace

import pytest

from reelqa import ReelqaError
from reelqa.cli import main
from reelqa.inference.trained.inputs import Inputs
from reelqa.train import train
from tests.features import tiny


@pytest.fixture
def cased_options(custom, tmp_path, monkeypatch):
    weights = tmp_path / "siglip2-tiny"
    tiny.save_joint_model(weights, "Siglip")
    tiny.build_tokenizer(do_lower_case=False, model_input_names=["input_ids"]).save_pretrained(
        weights
    )
    command = ["embed", "--dataset", "custom", "--annotations", custom.annotations]
    command += ["--store", custom.store, "--text", "joint", "--joint-weights", weights]
    with monkeypatch.context() as patch:
        patch.setattr("reelqa.features.joint_text.needs_lowercase", lambda _: False)
        assert main([*map(str, command), "--with-questions", "--workers", "0"]) == 0
    return replace(custom, text="joint", trackers=("none",))


def test_a_new_run_is_refused_with_a_command_that_repairs_the_feature(cased_options, tmp_path):
    with pytest.raises(ReelqaError, match="--replace-feature joint") as raised:
        train(cased_options, tmp_path / "run")
    command = shlex.split(str(raised.value).partition("run: reelqa ")[2])
    assert main([*command, "--workers", "0"]) == 0
    assert train(cased_options, tmp_path / "run").record.status == "finished"


def test_an_existing_run_resumes(cased_options, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Inputs, "require_lowercased_joint", lambda _: None)
        run = train(cased_options, tmp_path / "run")
    assert len(train(replace(cased_options, epochs=2), run.path).record.history) == 2
