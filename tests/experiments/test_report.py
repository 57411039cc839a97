"""Which runs make a row, what it is called, and what it is compared with."""

import shutil
import sys

import pytest

from reelqa import ReelqaError
from reelqa.cli import main
from reelqa.experiments import report
from reelqa.experiments.sweep.manifest import ManifestEntry, write_manifest


def join_qualifiers(row):
    return ", ".join(row.group.qualifiers)


@pytest.fixture
def rows(tmp_path):
    def get_rows_by_directory(split="val", baseline=None):
        sections = report.build_report([tmp_path / "runs"], split, baseline)
        return {row.group.runs[0].path.name: row for part in sections for row in part.rows}

    return get_rows_by_directory


def test_every_difference_is_in_a_label_or_the_options_table(variant, rows, tmp_path):
    variant("concat")
    variant("block", fusion="block", fusion_options=["chunks=20", "dropout=0.2"])
    for name, options in (("plain", []), ("dropping", ["dropout=0.0"])):
        record = {"sources": {"fusion": name}}
        variant(name, fusion=f"/a/{name}.py:Op", fusion_options=options, record=record)
    variant("hme", model="hme", optimizer="adam")
    actual = rows()
    assert {name: join_qualifiers(row) for name, row in actual.items()} == {
        "concat": "",
        "block": "fusion.dropout 0.2",
        "plain": "",
        "dropping": "fusion.dropout 0",
        "hme": "",
    }
    assert actual["plain"].baseline is actual["concat"].group
    tables = report.build_report([tmp_path / "runs"])[0].tables
    table = next(table for table in tables if table.title == "Other differences")
    assert dict(table.rows) == {
        "tvqa": "optimizer radam",
        "hme": "optimizer adam",
        "tvqa block": "fusion.chunks 20",
    }


def test_an_overridden_value_is_also_in_the_label_of_a_row_whose_default_it_is(variant, rows):
    variant("concat")
    variant("mlb", fusion="mlb", fusion_options=["hidden_dim=64"], overrides=["fusion.hidden_dim"])
    variant("mfb", fusion="mfb", fusion_options=["hidden_dim=64"])
    extras = {name: join_qualifiers(row) for name, row in rows().items()}
    assert extras == {"concat": "", "mlb": "fusion.hidden_dim 64", "mfb": "fusion.hidden_dim 64"}


def test_an_option_that_a_newer_version_added_splits_no_seeds(variant, rows):
    variant("old")
    variant("new", seed=1, mixup=0.0, trackers=["wandb"])
    variant(
        "set",
        seed=2,
        mixup=0.5,
        overrides=["mixup"],
    )
    actual = {name: (len(row.seeds), join_qualifiers(row)) for name, row in rows().items()}
    assert actual == {"old": (2, "mixup 0"), "set": (1, "mixup 0.5")}


def test_offsets_are_only_from_groups_that_differ_in_nothing_else(variant, rows):
    variant("plain", val=range(6))
    variant("dual", model="dual-stream", fusion="mcb", batch_size=32)
    variant(
        "whole", model="dual-stream", fusion="mcb", no_timestamps=True, overrides=["no_timestamps"]
    )
    variant("warm", fusion="mcb", init_from="/a/run", overrides=["init_from"])
    actual = rows()
    assert actual["dual"].baseline is actual["plain"].group
    assert actual["dual"].offset.value == pytest.approx(20)
    assert [actual[name].baseline for name in ("plain", "whole", "warm")] == [None] * 3
    assert join_qualifiers(actual["whole"]) == "batch_size 16, no_timestamps True"


@pytest.mark.parametrize("form", ["{directory}/trap.py:Trap", "trap:Trap"])
def test_a_report_imports_no_code_that_a_run_names(form, variant, tmp_path, monkeypatch):
    marker = tmp_path / "marker"
    (tmp_path / "trap.py").write_text(f"open({str(marker)!r}, 'w').close()\nclass Trap: pass")
    monkeypatch.chdir(tmp_path)
    named = dict.fromkeys(("dataset", "model", "fusion"), form.format(directory=tmp_path))
    run = variant("begun", record={"sources": dict.fromkeys(named, "abc")}, **named)
    entry = ManifestEntry(options=run.record.option_values)
    write_manifest(run.path.parent, {"begun": entry, "waiting": entry})
    assert main(["report", "runs", "--html", "page.html"]) == 0
    assert ":Trap" in (tmp_path / "page.html").read_text()
    assert not marker.exists()
    assert "trap" not in sys.modules


def test_only_a_runs_own_result_is_shown(variant, tmp_path):
    variant("own").write_json("results-val-0123abcd", {"scores": {"accuracy": 0.0}})
    variant("foreign", seed=1, result=lambda content: content["data"].update(frames="other"))
    variant("stale", seed=2, result=lambda content: content.update(step=-1))
    (variant("damaged", seed=3).path / "results-val.json").write_text("{")
    scored, rest = report.build_report([tmp_path / "runs"])
    assert [row.seeds for row in scored.rows] == [[60]]
    assert {run.path.name: run.failure.cause.split(";")[0] for run in rest.unscored} == {
        "foreign": "its result is on other data than its own",
        "stale": "scored before its training went on",
        "damaged": "not scored yet",
    }


def test_other_questions_get_their_own_section(variant, tmp_path):
    variant("first")
    variant("other", result=lambda content: content["data"].update(questions="other"))
    sections = report.build_report([tmp_path / "runs"], "test")
    assert ["not comparable" in section.title for section in sections] == [True, True]


def test_a_copy_of_a_run_is_rejected(variant, tmp_path):
    run = variant("first")
    with pytest.raises(ReelqaError, match=r"runs/first and .*/copy"):
        report.build_report([run.path, shutil.copytree(run.path, tmp_path / "copy")])


def test_a_duplicate_within_a_sweep_counts_once(variant, tmp_path):
    variant("first")
    variant("second", accumulate=2)
    write_manifest(tmp_path / "runs", dict.fromkeys(("first", "second"), ManifestEntry(options={})))
    scored, rest = report.build_report([tmp_path / "runs"])
    assert [row.seeds for row in scored.rows] == [[60]]
    assert [run.path.name for run in rest.unscored] == ["second"]


def test_a_baseline_with_a_result_on_other_data_is_rejected(variant):
    other = variant("other", result=lambda content: content["data"].update(questions="other"))
    with pytest.raises(ReelqaError, match=r"runs/other .*other data"):
        report.build_report([variant("first").path], baseline=other.path)


def test_the_learning_rate_is_picked_by_its_mean_on_validation_alone(variant, rows, tmp_path):
    right = {  # on validation in each seed, and on test
        ("concat", 0.1): ([15, 1], 10),  # the best seed, and the best on test
        ("concat", 0.01): ([9, 9], 2),
        ("concat", 1.0): ([15, 15], 10),  # its second seed diverges
        ("mcb", 0.1): ([12, 12], 5),
        ("mcb", 0.01): ([11, 11, 15], 9),  # the better only through a seed that the other lacks
    }
    entries = {}
    for (fusion, rate), (seeds, test) in right.items():
        for seed, val in enumerate(seeds):
            name = f"{fusion}-{rate}-{seed}"
            record = {"status": "diverged"} if (rate, seed) == (1.0, 1) else {}
            options = {"fusion": fusion, "learning_rate": rate, "seed": seed}
            variant(name, range(val), range(test), record, **options)
            entries[name] = ManifestEntry(options={}, picks_rate=True)
    write_manifest(tmp_path / "runs", entries)

    actual = rows("test")
    assert {name: row.score.value for name, row in actual.items()} == {
        "concat-0.01-0": 20,
        "mcb-0.1-0": 50,
    }
    assert actual["mcb-0.1-0"].offset.value == pytest.approx(30)
    sections = report.build_report([tmp_path / "runs"])
    scores = sections[0].tables[0]
    rates = next(table for table in sections[0].tables if "learning rate" in table.title)
    assert [row[scores.columns.index("picked rate")] for row in scores.rows] == ["0.01", "0.1", ""]
    assert rates.rows[0][1:] == ["* 60.00", "53.33", "100.00 (1 diverged)"]
    for render in (report.to_markdown, report.to_csv, report.to_latex):
        assert "picked on these validation scores" in render(sections)


def test_an_uninformative_offset_has_no_interval(variant, tmp_path):
    for seed, (noisy, stable) in enumerate([(3, 9), (9, 9), (6, 10)]):
        variant(f"noisy{seed}", range(noisy), seed=seed)
        variant(f"stable{seed}", range(stable), seed=seed, fusion="mcb")
    table = report.build_report([tmp_path / "runs"])[0].tables[0]
    assert table.rows[1][table.columns.index("offset")] == "+22.22 ?"


def test_the_seed_margin_is_students(variant, rows):
    for seed, correct_count in enumerate([3, 6, 9]):
        variant(f"seed{seed}", range(correct_count), seed=seed)
    assert rows()["seed0"].seed_margin == pytest.approx(20 * 4.302653 / 3**0.5)


def test_the_probe_is_the_baseline_of_rows_without_a_counterpart(variant, rows):
    variant("concat")
    variant("mcb", fusion="mcb")
    variant("probe", model="linear")
    actual = rows()
    assert actual["concat"].baseline is actual["probe"].group
    assert actual["mcb"].baseline is actual["concat"].group
    assert actual["probe"].baseline is None


def test_the_learning_rate_is_picked_on_the_selection_metric(variant, rows, tmp_path):
    entries = {}
    for rate, correct_count, macro_f1 in ((0.1, 12, 0.4), (0.01, 9, 0.6)):
        run = variant(str(rate), range(correct_count), learning_rate=rate, select_metric="macro_f1")
        run.update_record(val=run.record.val | {"macro_f1": macro_f1})
        run.save()
        entries[str(rate)] = ManifestEntry(options={}, picks_rate=True)
    write_manifest(tmp_path / "runs", entries)
    assert list(rows()) == ["0.01"]


@pytest.fixture
def zero_shot_variant(variant):
    def write_variant(name, correct_count=9, label="w", samples=None, **options):
        run = variant(name, range(correct_count))
        record = run.read_json("run")
        record = {key: record[key] for key in ("format", "status", "best", "sources")}
        record |= {"kind": "zero-shot", "label": label, "data": {}, "samples": samples or {}}
        record["options"] = {"dataset": "tvqa", "weights": "w", "blind": False, **options}
        record["identity"] = {"weights": "0123", "task": "choice", "prompt": options.get("prompt")}
        run.write_json("run", record)

    return write_variant


@pytest.fixture
def _mixed_runs(variant, zero_shot_variant):
    variant("trained", range(12))
    zero_shot_variant("blind", 3, "w blind", blind=True, prompt=None, frame_count=8)
    zero_shot_variant("plain", 6, prompt=None, frame_count=8)
    zero_shot_variant("prompted", 9, prompt="Say it.", frame_count=8)


@pytest.mark.usefixtures("_mixed_runs")
def test_a_recorded_label_gains_the_options_that_distinguish_it(rows, tmp_path):
    assert rows()["prompted"].group.label == "w (prompt Say it.), gold spans"
    assert "frame_count 8" in report.to_html(report.build_report([tmp_path / "runs"]))


@pytest.mark.usefixtures("_mixed_runs")
def test_a_zero_shot_runs_baseline_is_its_blind_counterpart(rows):
    actual = rows()
    assert actual["plain"].baseline is actual["blind"].group
    assert actual["plain"].offset.value == pytest.approx(20)


@pytest.mark.usefixtures("_mixed_runs")
def test_a_trained_run_can_be_a_zero_shot_runs_baseline(rows, tmp_path):
    actual = rows(baseline=tmp_path / "runs/trained")
    assert actual["prompted"].offset.value == pytest.approx(-20)


@pytest.mark.usefixtures("_mixed_runs")
def test_a_fine_tuned_runs_baseline_is_the_untrained_model_with_its_prompt(variant, rows):
    identity = {"weights": "0123", "task": "choice", "prompt": "Say it."}
    weights = {"source": "w", "sha256": "0123"}
    record = {"weights": weights, "identity": identity, "label": "w fine-tuned"}
    variant("tuned", range(15), record=record, model="org/w", streams=[], text=None)
    actual = rows()
    assert actual["tuned"].baseline is actual["prompted"].group
    assert actual["tuned"].offset.value == pytest.approx(40)


def test_sample_size_labels_only_the_sampled_split(zero_shot_variant, rows):
    zero_shot_variant("sampled", samples={"val": None, "test": 10}, sample=10)
    assert "sample" not in rows("val")["sampled"].group.other_options
    assert rows("test")["sampled"].group.other_options["sample"] == 10
