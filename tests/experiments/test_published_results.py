"""The published figure beside a row, and the differences that the report states."""

import csv

import pytest

from reelqa.cli import main

TVQA_COUNTS = {"train": 122_039, "val": 15_253}
MSVD_COUNTS = {"train": 30_933, "test": 13_157}


@pytest.fixture
def read_row(variant, trained, tmp_path):
    """Return the CSV row of a run whose record has the given options and question counts."""

    def read(counts, split="val", *, origin=None, departures=(), gold_spans=True, **options):
        def edit_result(content):
            content["scores"] |= {"questions": counts[split], "gold_spans": gold_spans}

        record = trained.read_json("run")
        record["data"]["train"]["count"] = counts["train"]
        feature = {"settings": origin or {"imported": "tvqa-h5"}, "provenance": {}}
        record["features"] = dict.fromkeys(options["streams"], feature)
        record["model"]["streams"] = {name: {"kind": "rows"} for name in options["streams"]}
        overrides = {name: record[name] for name in ("data", "features", "model")}
        overrides["departures"] = departures
        run = variant("run", record=overrides, result=edit_result, **options)
        path = tmp_path / "report.csv"
        assert main(["report", str(run.path), "--split", split, "--csv", str(path)]) == 0
        with path.open() as file:
            return next(csv.DictReader(file))

    return read


def list_aspects(row):
    differences = filter(None, row["published_differences"].split("; "))
    return [difference.partition(":")[0] for difference in differences]


@pytest.mark.parametrize(
    ("options", "expected_score", "expected_aspects"),
    [
        ({"text": "glove"}, 66.07, []),
        ({"text": "bert"}, 68.30, []),
        ({"text": "learned"}, 66.07, ["text"]),
        ({"text": "distilbert"}, 68.30, ["text"]),
        ({"text": "bert", "model": "transformer"}, 68.30, ["model"]),
        ({"text": "bert", "fusion": "mcb"}, 68.30, ["fusion"]),
        ({"text": "bert", "gold_spans": False}, 68.30, ["spans"]),
        ({"text": "bert", "departures": ["model.width"]}, 68.30, ["options"]),
    ],
)
def test_tvqa_from_subtitles(options, expected_score, expected_aspects, read_row):
    row = read_row(TVQA_COUNTS, streams=["subtitles"], **options)
    assert float(row["published"]) == expected_score
    assert list_aspects(row) == expected_aspects


def test_other_text_lists_both_published_figures(read_row):
    row = read_row(TVQA_COUNTS, streams=["subtitles"], text="learned")
    assert "68.30 with bert" in row["published_experiment"]


def test_operator_selects_its_own_figure(read_row):
    streams = ["subtitles", "concepts", "frames"]
    assert read_row(TVQA_COUNTS, streams=streams, text="bert", fusion="mcb")["published"] == "71.68"


@pytest.mark.parametrize(
    ("options", "expected_score", "expected_aspects"),
    [
        ({"streams": ["frames", "motion"]}, 33.42, []),
        ({"streams": ["frames", "motion"], "fusion": "mcb"}, 33.78, []),
        ({"streams": ["frames"]}, 33.42, ["streams"]),
        ({"streams": ["vgg"], "origin": {"imported": "npy"}}, 33.42, ["streams", "features"]),
    ],
)
def test_hme_on_msvd(options, expected_score, expected_aspects, read_row):
    row = read_row(MSVD_COUNTS, "test", dataset="msvd-qa", model="hme", text="glove", **options)
    assert float(row["published"]) == expected_score
    assert list_aspects(row) == expected_aspects


def test_subset_of_split_is_stated(read_row):
    counts = MSVD_COUNTS | {"test": 6618}
    row = read_row(counts, "test", dataset="msvd-qa", model="transformer", streams=["frames"])
    assert "6,618, not 13,157" in row["published_differences"]


@pytest.mark.parametrize(
    ("split", "options"),
    [
        ("val", {"streams": ["subtitles"], "blind": True}),
        ("val", {"streams": ["regions"]}),
        ("val", {"streams": ["frames"], "dataset": "custom"}),
        ("test", {"streams": ["subtitles"]}),
    ],
)
def test_unpublished_experiment_has_no_figure(split, options, read_row):
    assert read_row(TVQA_COUNTS | {"test": 7623}, split, **options)["published"] == ""
