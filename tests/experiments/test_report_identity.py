"""Reports agree with resume on `accumulate`, and find the frames of a run that has moved."""

import csv
import shutil
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from reelqa.cli import main
from reelqa.extract.clips import identify_source
from reelqa.store import Layout, PartWriter, write_feature
from reelqa.train import TrainOptions, train
from tests.support import build_arguments
from tests.train.custom_tables import write_table


def read_rows(runs, path):
    assert main(["report", str(runs), "--csv", str(path)]) == 0
    with path.open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(("fusion", "expected_seeds"), [("dcca", ["1", "1"]), ("concat", ["2"])])
def test_accumulate_separates_only_dcca_rows(fusion, expected_seeds, variant, tmp_path):
    record = {"identity_overrides": {"accumulate": fusion == "dcca"}}
    variant("whole", fusion=fusion, record=record)
    variant(
        "accumulated", fusion=fusion, seed=1, accumulate=2, record=record, overrides=["accumulate"]
    )
    rows = read_rows(tmp_path / "runs", tmp_path / "report.csv")
    assert [row["seeds"] for row in rows] == expected_seeds


def test_sweep_over_accumulate_reports_each_dcca_run(tiny, tmp_path):
    config = tmp_path / "sweep.toml"
    config.write_text('seed = [0]\naccumulate = [1, 2]\nfusion = ["concat", "dcca"]')
    options = replace(tiny, streams=("I",))
    arguments = ["--config", str(config), "--workers", "0", "--trackers", "none"]
    assert main([*build_arguments(options, tmp_path / "sweep", "sweep"), *arguments]) == 0
    rows = read_rows(tmp_path / "sweep", tmp_path / "report.csv")
    dcca_rows = [row for row in rows if "dcca" in row["setting"]]
    assert [row["seeds"] for row in dcca_rows] == ["1", "1"]
    assert all("concat" in row["baseline"] for row in dcca_rows)


def write_store(store, clips, value=1.0):
    with write_feature(store, "frames", {"sampling": {}}) as writer:
        destination = writer.destination(Layout.dense(2), {})
        with PartWriter(destination) as part:
            for clip in clips:
                part.append({"times": np.zeros(1), "values": np.full((1, 2), value)})
                part.commit(clip.stem, identify_source(str(clip)))


@pytest.fixture
def project(tmp_path):
    """A directory with clips, their store and a run that has a wrong validation answer."""
    directory = tmp_path / "project"
    (directory / "clips").mkdir(parents=True)
    clips = [directory / f"clips/c{index}.png" for index in range(4)]
    for index, clip in enumerate(clips):
        Image.new("RGB", (32, 32), (60 * index,) * 3).save(clip)
    write_store(directory / "features.zarr", clips)
    for split, first_clip in (("train", 0), ("val", 2)):
        answers = enumerate(["red", "blue"], first_clip)
        rows = [f"c{index},Which colour?,red,blue,{answer}" for index, answer in answers]
        write_table(directory / f"annotations/{split}.csv", rows)
    options = TrainOptions(
        dataset="custom",
        annotations=directory / "annotations",
        store=directory / "features.zarr",
        model="tvqa",
        width=4,
        epochs=1,
        trackers=("none",),
    )
    train(options, directory / "runs/first")
    return directory


def render_page(run, *arguments):
    page = run.parent / "report.html"
    assert main(["report", str(run), "--html", str(page), *map(str, arguments)]) == 0
    return page.read_text()


def test_moved_project_keeps_its_frames(project, tmp_path):
    moved = project.rename(tmp_path / "moved")
    assert "image/jpeg" in render_page(moved / "runs/first")


def test_store_flag_finds_renamed_store(project, tmp_path):
    store = (project / "features.zarr").rename(tmp_path / "renamed.zarr")
    assert "--store" in render_page(project / "runs/first")
    assert "image/jpeg" in render_page(project / "runs/first", "--store", store)


def test_store_with_other_rows_gives_no_frames(project, tmp_path):
    shutil.rmtree(project / "features.zarr")
    write_store(tmp_path / "features.zarr", sorted(project.glob("clips/*")), value=2.0)
    assert "image/jpeg" not in render_page(project / "runs/first")
    page = render_page(project / "runs/first", "--store", tmp_path / "features.zarr")
    assert "image/jpeg" not in page


def test_missing_store_is_refused(trained, tmp_path, capsys):
    assert main(["report", str(trained.path), "--store", str(tmp_path / "absent.zarr")]) == 2
    assert "absent.zarr" in capsys.readouterr().err
