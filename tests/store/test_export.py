import json
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest

from reelqa.cli import main
from reelqa.store import (
    Column,
    Layout,
    PartWriter,
    cue_rows,
    ragged_rows,
    string_rows,
    write_feature,
)
from tests.store.helpers import flip_bit, generate_rows, get_only_part, read_tree
from tests.support import store_rows

RNG = np.random.default_rng(0)
LONG = RNG.random((450, 2, 3)).astype("f2")
REGIONS = [{"values": RNG.random((n, 5)).astype("f2"), "scores": RNG.random(n)} for n in (3, 0, 2)]


def export(store, layout, out, *flags):
    return main(["export", str(store), "--layout", layout, "--out", str(out), *flags])


def read_back(out):
    """Every array by its key, and each feature's record."""
    if out.is_dir():
        arrays = {str(path.relative_to(out))[:-4]: np.load(path) for path in out.rglob("*.npy")}
        return arrays, {path.stem: json.loads(path.read_text()) for path in out.glob("*.json")}
    arrays = {}

    def visit(key, node):
        if isinstance(node, h5py.Dataset):
            arrays[key] = node.asstr()[()] if node.dtype == object else node[()]

    with h5py.File(out) as file:
        file.visititems(visit)
        return arrays, {
            name: json.loads(file[name].attrs["reelqa"]) for name in file if "." not in name
        }


@pytest.mark.parametrize("layout", ["npy", "hdf5"])
def test_every_kind_of_feature_is_written_whole_with_its_times(layout, tmp_path, monkeypatch):
    monkeypatch.setattr("reelqa.store.feature.BLOCK_BYTES", 100)
    store = tmp_path / "store"
    ragged = Layout("ragged", {"values": Column("float16", (5,)), "scores": Column("float64")})
    store_rows(store, "grid", Layout.dense(2, 3), {"day1/a.b": {"values": LONG}})
    store_rows(store, "regions", ragged, {"a": ragged_rows(REGIONS)})
    store_rows(store, "concepts", Layout.strings(), {"a": string_rows(["猫, hat", ""])})
    with (
        write_feature(store, "transcript", {}) as writer,
        PartWriter(writer.destination(Layout.cues(), {})) as part,
    ):
        part.commit("silent")
        part.append(cue_rows([(1.5, 4, "Hello")]))
        part.commit("a", note="cut short")

    assert export(store, layout, tmp_path / "out") == 0
    arrays, records = read_back(tmp_path / "out")
    joined = ragged_rows(REGIONS)
    expected = {
        "grid/day1/a.b": LONG,
        "grid.times/day1/a.b": np.arange(450) / 3,
        "regions/a": joined["values"],
        "regions.scores/a": joined["scores"],
        "regions.counts/a": [3, 0, 2],
        "regions.times/a": np.arange(3) / 3,
        "concepts/a": ["猫, hat", ""],
        "concepts.times/a": [0, 1 / 3],
        "transcript/a": ["Hello"],
        "transcript.times/a": [1.5],
        "transcript.ends/a": [4],
        **{f"transcript{array}/silent": [] for array in ("", ".times", ".ends")},
    }
    assert {key: array.tolist() for key, array in arrays.items()} == {
        key: np.asarray(array).tolist() for key, array in expected.items()
    }
    assert arrays["grid/day1/a.b"].dtype == np.float16
    assert records["transcript"]["notes"] == {"a": "cut short"}

    assert export(store, layout, tmp_path / "some", "--features", "grid") == 0
    assert list(read_back(tmp_path / "some")[1]) == ["grid"]


@pytest.mark.parametrize("layout", ["npy", "hdf5"])
def test_unsafe_clip_names_stay_inside_the_export(layout, tmp_path):
    names = ["a", "a/b", "../../up", "/", ".", "", "x" * 300, "caf\udce9"]
    clips = {name: {"values": np.full((1, 1), number)} for number, name in enumerate(names)}
    store_rows(tmp_path / "store", "words", Layout.dense(1), clips)
    assert export(tmp_path / "store", layout, tmp_path / "out") == 0
    arrays, records = read_back(tmp_path / "out")
    renamed = records["words"]["renamed"]
    assert [arrays[f"words/{renamed.get(name, name)}"].item() for name in names] == list(range(8))
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "store"]


@pytest.mark.parametrize("layout", ["npy", "hdf5", "tvqa-frames"])
def test_a_refused_export_leaves_everything_as_it_was(layout, store, tmp_path):
    assert export(store, layout, tmp_path / "first") == 0
    before = read_tree(tmp_path)
    for out in (tmp_path / "first", store / "frames/new", store):
        assert export(store, layout, out) == 2
    assert read_tree(tmp_path) == before

    flip_bit(get_only_part(store) / "values/c.0.0", 70 * 4096)
    before = read_tree(tmp_path)
    assert export(store, layout, tmp_path / "second") == 2
    assert read_tree(tmp_path) == before


def test_missing_feature_fails_the_export(store, tmp_path):
    store_rows(store, "motion", Layout.dense(2048), {"a": {"values": generate_rows(0)}})
    shutil.rmtree(store / "motion")
    assert export(store, "npy", tmp_path / "out") == 2
    assert export(store, "npy", tmp_path / "out", "--features", "frames") == 0


@pytest.mark.parametrize("layout", ["npy", "hdf5"])
def test_full_disk_leaves_no_partial_export(layout, store, tmp_path):
    code = (
        "import resource, sys, reelqa.cli\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))\n"
        "sys.exit(reelqa.cli.main(sys.argv[1:]))"
    )
    command = [sys.executable, "-B", "-c", code, "export", store, "--layout", layout]
    done = subprocess.run([*command, "--out", tmp_path / "out"], capture_output=True, text=True)
    assert done.returncode == 1
    assert done.stderr == f"error: cannot write {tmp_path}/out: File too large\n"
    assert list(tmp_path.iterdir()) == [store]
