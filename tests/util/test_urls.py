"""A URL is never taken for a local path."""

from pathlib import Path

import pytest

import reelqa
from reelqa import ReelqaError
from reelqa.cli import main
from reelqa.store import Layout, write_feature
from reelqa.store.export import export_features
from tests.store.helpers import generate_rows
from tests.support import store_rows

URL = "s3://bucket/x"


@pytest.fixture(autouse=True, params=[False, True], ids=["clean", "leftover-directory"])
def working_directory(request, tmp_path, monkeypatch):
    """No call may change it, even if it holds the directory that a URL once created."""
    monkeypatch.chdir(tmp_path)
    store_rows(
        tmp_path / "store", "frames", Layout.dense(2048), {"a": {"values": generate_rows(0, 1)}}
    )
    if request.param:
        Path("s3:").mkdir()
    before = set(tmp_path.rglob("*"))
    yield
    assert set(tmp_path.rglob("*")) == before


@pytest.mark.parametrize(
    "command",
    [
        f"export store --layout npy --out {URL}",
        f"export store --layout hdf5 --out {URL}",
        f"import {URL} --layout npy --store store",
        f"train --dataset custom --annotations {URL} --out run",
    ],
)
def test_command_refuses_a_url(command, capsys):
    assert main(command.split()) == 2
    assert URL in capsys.readouterr().err


@pytest.mark.parametrize("url", ["https://host/x", "file:///data/x", "simplecache::s3://a/b"])
def test_store_is_not_created_at_an_unsupported_url(url):
    with pytest.raises(ReelqaError, match=url.partition(":")[0]):
        write_feature(Path(url), "frames", {}).__enter__()


@pytest.mark.parametrize(
    "call",
    [
        lambda: export_features(reelqa.open_store("store"), Path(URL), "npy"),
        lambda: reelqa.datasets.load("custom", URL, "train"),
        lambda: reelqa.train.TrainOptions(dataset="custom", annotations=Path(), init_from=URL),
    ],
    ids=["export_features", "load", "TrainOptions"],
)
def test_function_refuses_a_url(call):
    with pytest.raises(ReelqaError, match=URL):
        call()


@pytest.mark.parametrize("name", ["run-12:30", "a:b/c"])
def test_colon_in_a_name_is_no_url(name, tmp_path_factory):
    output = tmp_path_factory.mktemp("output") / name
    export_features(reelqa.open_store("store"), output, "npy")
    assert (output / "frames/a.npy").exists()
