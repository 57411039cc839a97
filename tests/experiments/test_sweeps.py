import json
import os
import shutil
import signal
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from unittest.mock import patch

import numpy as np
import pytest

from reelqa import ReelqaError
from reelqa.cli import main
from reelqa.cluster import ClusterOptions
from reelqa.experiments import report
from reelqa.experiments.sweep.grid import Grid
from reelqa.experiments.sweep.runner import run_sweep
from reelqa.extract import TextOptions, embed
from reelqa.runs.run import Run
from reelqa.train import evaluate, train
from reelqa.util.files import acquire_lock, write_json
from tests.support import ROOT, build_arguments, start_python, wait_until

create_grid = partial(Grid, probe=False)
IN_PROCESS = ClusterOptions(workers=0)
SMALL_BERT = "distilbert/distilbert-base-uncased"


@pytest.fixture
def tiny(tiny):
    return replace(tiny, streams=("V", "I"), batch_size=30)


def get_labels(out):
    return [row.group.label for row in report.build_report([out])[0].rows]


@pytest.mark.slow
def test_a_killed_sweep_resumes(tiny, tmp_path):
    """The worker finds the operator beside the sweep file, though it runs in another directory."""
    shutil.copy(ROOT / "examples/gated_operator.py", tmp_path)
    config = tmp_path / "grid.toml"
    config.write_text(
        'seed = [0, 1]\nfusion-dim = 20\n[[grid]]\nfusion = ["gated_operator.py:Gated", "concat"]\n'
        '[[grid]]\nmodel = "hme"\nfusion = "dcca"\n'
        '[[grid]]\nseed = 0\nfusion = "block"\nfusion-dim = 7\n'
    )
    out = tmp_path / "sweep"
    command = [*build_arguments(replace(tiny, epochs=6), out, "sweep"), "--config", str(config)]
    command.append("--no-probe")
    process = start_python("-m", "reelqa", *command, "--workers", 1)
    first = wait_until(lambda: next(out.glob("*Gated*/results-test.json"), None), 120)
    os.killpg(process.pid, signal.SIGKILL)
    assert "hme has no fusion dcca" in process.communicate()[0]
    causes = {run.failure.cause for run in report.build_report([out])[-1].unscored}
    assert causes & {"not started", "not finished"}

    written = first.stat().st_mtime_ns
    assert main([*command, "--workers", "0"]) == 1
    assert main([*command, "--learning-rate", "0.1"]) == 2
    assert first.stat().st_mtime_ns == written
    scored, failed = report.build_report([out], "test")
    concat, gated = scored.rows
    assert [len(row.seeds) for row in scored.rows] == [2, 2]
    assert (concat.baseline, gated.baseline) == (None, concat.group)
    assert ["got 7" in run.failure.cause for run in failed.unscored] == [True]
    scores = [evaluate(run.path, "test", trust_code=True).scores for run in gated.group.runs]
    assert gated.score.value == pytest.approx(100 * np.mean([s["accuracy"] for s in scores]))
    assert gated.offset.value == pytest.approx(gated.score.value - concat.score.value)


def test_each_version_of_an_edited_operator_is_a_row(tiny, tmp_path, capsys):
    file = tmp_path / "mine.py"
    source = (ROOT / "examples/gated_operator.py").read_text()
    grid = create_grid(fusions=(f"{file}:Gated",), seeds=(0,))
    out = tmp_path / "sweep"
    for version, finished in ((source, 0), (source.replace("sigmoid", "tanh"), 0), (source, 1)):
        file.write_text(version)
        assert not run_sweep(tiny, grid, out, IN_PROCESS)
        assert f"1 runs, of which {finished} are finished" in capsys.readouterr().err
    first, second = get_labels(out)
    assert first != second
    assert "mine.py:Gated version" in first


def test_a_component_that_breaks_its_contract_is_refused_before_any_work(tiny, tmp_path):
    operator = (ROOT / "examples/gated_operator.py").read_text()
    (tmp_path / "operator.py").write_text(operator.replace("(passed))", "(passed))[..., :1]"))
    (tmp_path / "model.py").write_text(
        "from reelqa.models import Model\nclass Bare(Model):\n def forward(self, batch): return 1"
    )
    for grid, message in (
        (create_grid(fusions=("concat", f"{tmp_path}/operator.py:Gated")), "Gated"),
        (create_grid(models=("tvqa", f"{tmp_path}/model.py:Bare")), "Bare breaks its contract"),
    ):
        with pytest.raises(ReelqaError, match=message):
            run_sweep(tiny, grid, tmp_path / "sweep", IN_PROCESS)
        assert not (tmp_path / "sweep").exists()


def test_debug_shows_the_traceback_of_a_failure(tiny, tmp_path, capsys):
    def fail_training(*_):
        return {}["lost"]

    out = tmp_path / "sweep"
    command = [*build_arguments(tiny, out, "sweep"), "--seeds", "0", "--workers", "0", "--no-probe"]
    for words, status in ((command, 1), (["report", str(out)], 0)):
        for debug in ([], ["--debug"]):
            with patch("reelqa.experiments.sweep.runner.train", fail_training):
                assert main([*words, *debug]) == status
            output = capsys.readouterr()
            assert "KeyError: 'lost'" in output.out
            assert ("in fail_training" in output.err) == bool(debug)


def test_a_new_axis_keeps_the_finished_runs(tiny, tmp_path, capsys):
    config = tmp_path / "grid.toml"
    out = tmp_path / "all/sweep"
    for axis in ("learning-rate = 0.01", "[[grid]]\n[[grid]]\nlearning-rate = 0.01"):
        config.write_text(f"seed = 0\n{axis}")
        assert not run_sweep(tiny, create_grid(config=config), out, IN_PROCESS)
    assert "2 runs, of which 1 are finished" in capsys.readouterr().err
    train(replace(tiny, learning_rate=0.001), tmp_path / "all/run")
    rates = [label.split(",")[0].split()[-1] for label in get_labels(tmp_path / "all")]
    assert rates == ["0.0003)", "0.001)", "0.01)"]

    assert not run_sweep(
        tiny, create_grid(seeds=(0,), pick_learning_rate=(0.0003, 0.01)), out, IN_PROCESS
    )
    assert "2 runs, of which 2 are finished" in capsys.readouterr().err
    assert get_labels(out) == ["tvqa concat concepts+frames learned, gold spans"]


def test_a_sweep_of_format_1_keeps_its_finished_run(tmp_path, capsys):
    directory = shutil.copytree(ROOT / "tests/format1", tmp_path / "copy")
    recorded = json.loads((directory / "run/run.json").read_text())
    out = tmp_path / "sweep"
    old = shutil.copytree(directory / "run", out / "a_name_from_another_grid_seed0")
    write_json(out / "sweep.json", {old.name: {"options": recorded["options"], "failure": None}})
    weights = (old / "best.safetensors").read_bytes()
    options = replace(Run.open(old).options, annotations=directory, store=directory / "store")

    assert not run_sweep(options, create_grid(seeds=(0, 1)), out, IN_PROCESS)
    assert (old / "best.safetensors").read_bytes() == weights
    (row,) = report.build_report([out])[0].rows
    assert [run.path == old for run in row.group.runs] == [True, False]


def test_a_sweep_waits_for_a_run_that_a_retiring_worker_still_holds(tiny, tmp_path):
    grid = create_grid(seeds=(0,))
    out = tmp_path / "sweep"
    name = grid.expand(tiny)[0][0].directory_name
    write_json(out / "sweep.json", {})
    with ExitStack() as stack:
        stack.enter_context(acquire_lock(out / name / ".lock", "the run"))
        with patch("reelqa.experiments.sweep.runner.sleep", lambda _: stack.close()):
            assert not run_sweep(tiny, grid, out, IN_PROCESS)
    assert Run.open(out / name).record.status == "finished"


def test_a_finished_sweep_notices_that_its_data_changed(tiny, tmp_path, capsys):
    def change_answers(split):
        file = tiny.annotations / f"tvqa_{split}.jsonl"
        file.write_text(file.read_text().replace('"answer_idx": 0', '"answer_idx": 1'))

    grid = create_grid(seeds=(0,))
    out = tmp_path / "sweep"
    assert not run_sweep(tiny, grid, out, IN_PROCESS)
    change_answers("test_public")
    assert not run_sweep(tiny, grid, out, IN_PROCESS)
    assert "1 more are trained, and only need scoring" in capsys.readouterr().err
    (file,) = out.glob("*/results-test.json")
    expected = file.read_text()
    evaluate(file.parent, "test")
    assert file.read_text() == expected
    change_answers("train")
    with pytest.raises(ReelqaError, match=r"questions data.*train"):
        run_sweep(tiny, grid, out, IN_PROCESS)


def test_other_test_questions_never_replace_a_sweeps_scores(tiny, tmp_path):
    grid = create_grid(seeds=(0,))
    out = tmp_path / "sweep"
    assert not run_sweep(tiny, grid, out, IN_PROCESS)
    (result,) = out.glob("*/results-test.json")
    expected = result.read_text()
    other = tmp_path / "other"
    other.mkdir()
    for file in tiny.annotations.glob("*.jsonl"):
        shutil.copy(file, other)
    test = other / "tvqa_test_public.jsonl"
    test.write_text(test.read_text().replace('"answer_idx": 0', '"answer_idx": 1'))
    with pytest.raises(ReelqaError, match=str(other)):
        run_sweep(replace(tiny, annotations=other), grid, out, IN_PROCESS)
    assert result.read_text() == expected


def test_a_sweep_reports_skipped_questions_of_a_table(tiny, tmp_path, capsys):
    directory = tmp_path / "tables"
    directory.mkdir()
    for split in ("train", "val"):
        rows = [f"{split}0,Which?,cat,dog,,cat,0,1", f"{split}1,What?,cat,dog,hat,hat,0,1"]
        rows += [f"{split}2,Late?,cat,dog,,dog,100,200", f"lost-{split},Who?,cat,dog,,dog,0,1"]
        lines = ["clip,question,a0,a1,a2,answer,start,end", *rows]
        (directory / f"{split}.csv").write_text("\n".join(lines))
    options = replace(tiny, dataset="custom", model="tvqa", annotations=directory)
    out = tmp_path / "sweep"
    command = [
        *build_arguments(options, out, "sweep"),
        "--skip-missing",
        "--no-probe",
        "--seeds",
        "0",
        "--workers",
        "0",
    ]
    assert main(command) == 0
    output = capsys.readouterr()
    for text in (output.out, output.err):
        assert "1 more questions skipped for missing features" in text
        assert "in training, 1 " in text
    tables = {table.title: table for table in report.build_report([out])[0].tables}
    assert tables["Accuracy by number of choices"].columns[1:] == ["2 choices (2)", "3 choices (1)"]


@pytest.mark.downloads
@pytest.mark.slow
def test_presets_run(tiny, tmp_path):
    glove = tmp_path / "glove.txt"
    glove.write_text("cat 1 2\ndog 3 4\n")
    options = TextOptions(text=("glove", "bert"), glove_weights=str(glove), bert_weights=SMALL_BERT)
    embed("tvqa", tiny.annotations, tiny.store, options, IN_PROCESS)
    common = replace(tiny, fusion_dim=20, streams=())
    for preset, count in {"operators": 24, "dual-stream": 6, "dcca": 8, "hme": 2}.items():
        assert not run_sweep(
            common, create_grid(preset=preset, seeds=(0,)), tmp_path / preset, IN_PROCESS
        )
        (section,) = report.build_report([tmp_path / preset])
        assert len(section.rows) == count
        assert all(row.offset or row.group.options["fusion"] == "concat" for row in section.rows)
