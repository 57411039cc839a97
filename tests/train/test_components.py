"""Options of models and operators, and those from files outside the package."""

import shutil
import sys
from dataclasses import replace

import pytest

from reelqa import ReelqaError
from reelqa.train import evaluate, train
from tests.support import ROOT


@pytest.fixture
def outside(custom, tmp_path):
    for name in ("pooling_model.py", "gated_operator.py"):
        shutil.copy(ROOT / "examples" / name, tmp_path)
    model, fusion = f"{tmp_path}/pooling_model.py:Pooling", f"{tmp_path}/gated_operator.py:Gated"
    return replace(custom, model=model, fusion=fusion)


def test_options_reach_the_model_and_the_operator(custom, tmp_path):
    pairs = ("rank=2", "chunks=2", "dropout=0.1")
    options = replace(custom, fusion="block", fusion_dim=4, fusion_options=pairs)
    run = train(replace(options, model_options=("stream_width=3",)), tmp_path / "run")
    settings = run.record.settings
    assert [settings[f"fusion.{name}"] for name in ("rank", "hidden_dim")] == [2, 4]
    assert settings["fusion.normalize"] == "chunk"  # so does what was not given
    assert [settings["model.width"], settings["model.stream_width"]] == [4, 3]
    assert {"fusion.rank", "model.width", "epochs"} <= set(run.record.departures)
    assert "fusion.normalize" not in run.record.departures
    with pytest.raises(ReelqaError, match=r"fusion\.rank was 2 and is now 3"):
        train(replace(options, fusion_options=("rank=3",)), run.path)


@pytest.mark.parametrize(
    ("changes", "pattern"),
    [
        ({"model_options": ("layers=2",)}, "no option layers; it has width, stream_width"),
        ({"model_options": ("width=wide",), "width": None}, "cannot be 'wide'; it takes int"),
        ({"model_options": ("width=6",)}, "width is given twice"),
        ({"model_options": ("width",)}, "takes NAME=VALUE"),
        ({"fusion": "block", "fusion_options": ("rnak=2",)}, "no option rnak; it has .*rank"),
        ({"fusion_options": ("rank=2",)}, "concat is not an operator"),
        ({"model": "hme", "label_smoothing": 0.1}, "no labels to smooth"),
        ({"model": "nowhere.py:Model"}, "cannot import the model .*nowhere.py"),
        ({"model": "json:JSONDecoder"}, "must be a subclass of reelqa.models.Model"),
        ({"model": f"{ROOT}/examples/pooling_model.py:Pool"}, "it defines Pooling"),
    ],
)
def test_a_wrong_option_or_component_is_named_before_any_work(changes, pattern, custom, tmp_path):
    with pytest.raises(ReelqaError, match=pattern):
        train(replace(custom, **changes), tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("original", "replacement", "pattern"),
    [
        (".sum(2))", ".sum(1))", "its scores have the shape"),
        ("Result((choices", "((choices", "must return a reelqa.models.Result"),
        (".relu()", ".relu() + question.sum(0)", "depend on the others in its batch"),
        (".relu()", ".rleu()", r"fails on a batch: AttributeError.*pooling_model.py, line \d+"),
        ("import torch\n", "import troch\n", "cannot import the model .* 'troch'"),
    ],
)
def test_a_broken_contract_is_named_before_any_work(
    original, replacement, pattern, outside, tmp_path
):
    file = tmp_path / "pooling_model.py"
    file.write_text(file.read_text().replace(original, replacement))
    (outside.annotations / "train.csv").write_text(
        "clip,question,choices,answer\nc0,Which?,a|b,a\nc1,And which now?,a|b,b"
    )
    with pytest.raises(ReelqaError, match=pattern):
        train(replace(outside, fusion="concat"), tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_outside_code_runs_only_when_trusted_and_unedited(outside, tmp_path):
    run = train(outside, tmp_path / "run")
    with pytest.raises(ReelqaError, match=r"pooling_model\.py:Pooling.*--trust-code"):
        evaluate(run.path)
    assert evaluate(run.path, trust_code=True).scores == run.record.val

    file = tmp_path / "gated_operator.py"
    (tmp_path / "kept").mkdir()
    original = shutil.copy(file, tmp_path / "kept")
    file.write_text(file.read_text().replace("sigmoid", "tanh"))
    with pytest.raises(ReelqaError, match="has been edited"):
        evaluate(run.path, trust_code=True)
    with pytest.raises(ReelqaError, match="has been edited"):
        train(replace(outside, epochs=2), run.path)
    result = evaluate(run.path, trust_code=True, code={"fusion": f"{original}:Gated"})
    assert result.scores == run.record.val
    train(replace(outside, epochs=2, fusion=f"{original}:Gated"), run.path)


@pytest.mark.parametrize("name", ["lab_model.py:Mine", "lab_model:Mine"])
def test_an_edit_to_a_file_that_the_component_imports_counts(name, outside, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lab_model.py").write_text("from pooling_model import Pooling as Mine")
    options = replace(outside, model=name)
    try:
        run = train(options, tmp_path / "run")
        with (tmp_path / "pooling_model.py").open("a") as file:
            file.write("# edited")
        with pytest.raises(ReelqaError, match="has been edited"):
            train(options, run.path)
    finally:
        for module in ("lab_model", "pooling_model"):
            sys.modules.pop(module, None)
