import shutil
from dataclasses import replace

import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from reelqa import ReelqaError, fusion
from reelqa.models import MODELS
from reelqa.train import TrainOptions, evaluate, train

VIDEO_MODELS = {name: MODELS[name] for name in ("tvqa", "dual-stream", "hme")}


@pytest.mark.parametrize(
    ("model", "name"),
    [
        (m, name)
        for m, kind in VIDEO_MODELS.items()
        for name in (*kind.plain_fusions, *fusion.OPERATORS)
    ],
)
@pytest.mark.slow
def test_every_pairing_trains_and_reloads(model, name, tiny, tmp_path):
    run = train(replace(tiny, model=model, fusion=name, fusion_dim=20), tmp_path / "run")
    assert run.record.status == "finished"
    assert np.isfinite(run.record.history[0]["loss"])
    moved = shutil.move(run.path, tmp_path / "moved")
    assert evaluate(moved).scores["accuracy"] == run.record.best["accuracy"]


@pytest.mark.parametrize(
    "changes",
    [
        {"streams": ("R", "m", "Frames"), "no_timestamps": True, "max_rows": 7},
        {"streams": ("V",), "hidden_scorer": True, "precision": "bf16"},
        {"model": "hme", "streams": ("frames",), "max_rows": 3, "thinning": "egovqa"},
        *({"model": model, "blind": True, "store": None} for model in VIDEO_MODELS),
        pytest.param({"precision": "fp16"}, marks=pytest.mark.gpu),
    ],
)
@pytest.mark.slow
def test_variants_train(changes, tiny, tmp_path):
    run = train(replace(tiny, **changes), tmp_path / "run")
    assert evaluate(run.path, "test").scores["questions"] == 10
    if "max_rows" in changes:
        assert run.record.val["adjustments"]["with frames thinned"] == 15


@pytest.mark.parametrize("model", VIDEO_MODELS)
@pytest.mark.slow
def test_models_learn_from_the_span(model, tiny, tmp_path):
    quick = {"optimizer": "adam", "learning_rate": 0.01, "batch_size": 10, "width": 16}
    options = replace(tiny, model=model, epochs=40, patience=40, **quick)
    run = train(
        replace(options, streams=() if model == "dual-stream" else ("frames",)), tmp_path / "run"
    )
    assert run.record.val["accuracy"] >= 0.8
    events = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert len(events.Scalars("val/accuracy")) == len(run.record.history) == 40


@pytest.mark.parametrize("dataset", ["custom", "tgif-count"])
@pytest.mark.slow
def test_open_ended_and_count_heads(dataset, tmp_path):
    rows = [f"c{n},how many {n % 3}s,{n % 3 * 3},Q{n},{n}" for n in range(40)]
    test_rows = [*(f"new-{row}" for row in rows[:3]), "z,how many,9,Q99,99"]
    header = "clip" if dataset == "custom" else "gif_name"
    names = {"custom": ("train.csv", "test.csv")}.get(dataset) or [
        f"{s}_count_question.csv" for s in ("Train", "Test")
    ]
    for name, lines in zip(names, (rows, test_rows), strict=True):
        (tmp_path / name).write_text("\n".join([f"{header},question,answer,vid_id,key", *lines]))
    options = TrainOptions(dataset=dataset, annotations=tmp_path, model="hme", blind=True, width=16)
    run = train(replace(options, epochs=40, patience=40, learning_rate=0.01), tmp_path / "run")
    result = evaluate(run.path, "test")
    if dataset == "custom":
        assert sorted(run.read_json("lexicon")["answers"]) == ["0", "3", "6"]
        assert result.scores["accuracy"] == 0.75  # an answer outside the classes is wrong
    else:
        assert run.record.val["mse"] == 0
    with pytest.raises(ReelqaError, match=r"use --model .*hme"):
        train(replace(options, model="tvqa"), tmp_path / "other")
