import h5py
import numpy as np
import pytest

from reelqa import open_store
from reelqa.cli import main
from reelqa.datasets import Question
from reelqa.datasets.clip_names import find_stored_name
from reelqa.store import Column, Layout, PartWriter, cue_rows, ragged_rows, write_feature
from reelqa.util.errors import ReelqaError
from tests.support import store_rows

both_layouts = pytest.mark.parametrize("layout", ["npy", "hdf5"])


def make_rows(seed, shape=(5, 4), dtype="f4"):
    return np.random.default_rng(seed).random(shape).astype(dtype)


def write_arrays(path, layout, arrays):
    if layout == "hdf5":
        with h5py.File(path, "w") as file:
            file.update(arrays)
        return
    for name, array in arrays.items():
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(path / f"{name}.npy", array)


def run_import(source, layout, store, *flags):
    return main(["import", str(source), "--layout", layout, "--store", str(store), *flags])


@pytest.fixture
def import_rows(tmp_path):
    """Write arrays to a new source, import them into one store, and return the exit status."""

    def write_and_import(arrays, *flags, layout="npy"):
        source = tmp_path / f"source{len(list(tmp_path.iterdir()))}"
        write_arrays(source, layout, arrays)
        return run_import(source, layout, tmp_path / "store", *flags)

    return write_and_import


@both_layouts
@pytest.mark.parametrize("dtype", ["f2", ">f4", "f8", "i2"])
def test_values_keep_their_type(layout, dtype, import_rows, tmp_path, monkeypatch):
    monkeypatch.setattr("reelqa.store.array_import.BLOCK_BYTES", 40)
    expected = np.asfortranarray(100 * make_rows(0, (7, 4))).astype(dtype)
    assert import_rows({"a": expected}, layout=layout) == 0
    actual = open_store(tmp_path / "store").read("frames", "a")
    assert actual.dtype.name == expected.dtype.name
    np.testing.assert_array_equal(actual, expected)


def test_fps_gives_rows_their_times(import_rows, tmp_path):
    import_rows({"a": make_rows(0)}, "--fps", "2", "--feature", "motion")
    span = open_store(tmp_path / "store").read("motion", "a", 0.5, 1.5)
    np.testing.assert_array_equal(span, make_rows(0)[1:3])


def test_span_is_refused_without_fps(import_rows, tmp_path):
    import_rows({"a": make_rows(0)})
    with pytest.raises(ReelqaError, match="frames"):
        open_store(tmp_path / "store").read("frames", "a", 0, 1)


@pytest.mark.parametrize(
    ("key", "clip", "aliases"),
    [("x.avi", "x", ()), ("x.avi", "x.avi", ()), ("x.FLV", "vid1", ("x",)), ("val/x.1", "x.1", ())],
)
def test_question_finds_its_array(key, clip, aliases, import_rows, tmp_path):
    import_rows({key: make_rows(0)})
    question = Question(id="1", clip=clip, text="who?", aliases=aliases)
    assert find_stored_name(question, open_store(tmp_path / "store")["frames"]) is not None


@pytest.mark.parametrize("keys", [["a.avi", "a.mp4"], ["day1/cam", "day2/cam"]])
def test_colliding_names_stay_distinct(keys, import_rows, tmp_path):
    import_rows({key: make_rows(seed) for seed, key in enumerate(keys)})
    assert open_store(tmp_path / "store").clips("frames") == keys


@pytest.mark.parametrize(("shape", "expected"), [((4,), (1, 4)), ((3, 4, 1, 1), (3, 4))])
def test_pooled_array_becomes_rows(shape, expected, import_rows, tmp_path):
    import_rows({"a": make_rows(0, shape)})
    assert open_store(tmp_path / "store").read("frames", "a").shape == expected


@both_layouts
@pytest.mark.parametrize(
    "invalid",
    [
        make_rows(9, (5, 3)),
        np.array([[0, 0, 0, 0]] * 6 + [[0, np.nan, 0, 0]], "f4"),
        np.full((2, 4), np.inf, "f4"),
        np.array(["a", "b"], object),
        np.zeros((0, 4), "f4"),
        np.float32(1),
    ],
    ids=["width", "nan", "infinity", "object", "empty", "scalar"],
)
def test_invalid_first_array_is_refused_alone(
    layout, invalid, import_rows, tmp_path, capsys, monkeypatch
):
    monkeypatch.setattr("reelqa.store.array_import.BLOCK_BYTES", 40)
    arrays = {"a-invalid": invalid, "b": make_rows(0), "c": make_rows(1)}
    assert import_rows(arrays, layout=layout) == 1
    assert "a-invalid" in capsys.readouterr().err
    store = open_store(tmp_path / "store")
    assert store.clips("frames") == ["b", "c"]
    np.testing.assert_array_equal(store.read("frames", "b"), arrays["b"])


@pytest.mark.parametrize("length", [0, 5, 40, 150])
def test_truncated_file_is_refused_alone(length, tmp_path, capsys):
    write_arrays(tmp_path / "source", "npy", {"a": make_rows(0), "b": make_rows(1)})
    truncated = tmp_path / "source/a.npy"
    truncated.write_bytes(truncated.read_bytes()[:length])
    assert run_import(tmp_path / "source", "npy", tmp_path / "store") == 1
    assert "a.npy" in capsys.readouterr().err
    assert open_store(tmp_path / "store").clips("frames") == ["b"]


def test_stored_width_outranks_the_majority(import_rows, tmp_path):
    import_rows({"a": make_rows(0)})
    assert import_rows({"b": make_rows(1, (5, 3)), "c": make_rows(2, (5, 3)), "d": make_rows(3)})
    assert open_store(tmp_path / "store").clips("frames") == ["a", "d"]


@pytest.fixture
def source_store(tmp_path):
    store = tmp_path / "original"
    ragged = Layout("ragged", {"values": Column("float16", (4,)), "scores": Column("float64")})
    regions = [{"values": make_rows(n, (n, 4)), "scores": make_rows(n, (n,))} for n in (3, 0, 2)]
    store_rows(store, "regions", ragged, {"a": ragged_rows(regions)})
    store_rows(store, "grid", Layout.dense(1, 2, 4), {"a": {"values": make_rows(0, (3, 1, 2, 4))}})
    irregular = {"times": np.array([0, 0.1, 0.7, 2, 9]), "values": make_rows(0)}
    features = {
        "frames": (Layout.dense(4), {"day1/a.mp4": irregular, "..": irregular}),
        "transcript": (Layout.cues(), {"a": cue_rows([(1, 2, "猫 sat")]), "b": cue_rows([])}),
    }
    for name, (layout, clips) in features.items():
        with (
            write_feature(store, name, {}) as writer,
            PartWriter(writer.destination(layout, {})) as part,
        ):
            for clip, rows in clips.items():
                part.append(rows)
                part.commit(clip, note=f"note on {clip}", duration_seconds=12.5)
    return store


def read_feature(store, name):
    feature = open_store(store)[name]
    clips = {}
    for clip, entry in feature.catalog.entries.items():
        arrays = {name: array.tolist() for name, array in feature.rows(clip).items()}
        clips[clip] = arrays, entry.note, entry.duration_seconds
    return feature.layout, clips


@both_layouts
def test_export_round_trips(layout, source_store, tmp_path):
    main(["export", str(source_store), "--layout", layout, "--out", str(tmp_path / "export")])
    assert run_import(tmp_path / "export", layout, tmp_path / "copy") == 0
    for name in open_store(source_store).features():
        assert read_feature(tmp_path / "copy", name) == read_feature(source_store, name)


def test_feature_directory_of_an_export_keeps_its_times(source_store, tmp_path):
    main(["export", str(source_store), "--layout", "npy", "--out", str(tmp_path / "export")])
    run_import(tmp_path / "export/frames", "npy", tmp_path / "copy", "--feature", "vit")
    assert read_feature(tmp_path / "copy", "vit") == read_feature(source_store, "frames")


def test_altered_export_layout_is_refused(source_store, tmp_path, capsys):
    main(["export", str(source_store), "--layout", "npy", "--out", str(tmp_path / "export")])
    record = tmp_path / "export/grid.json"
    record.write_text(record.read_text().replace('"fps": 3.0', '"fps": 9.0'))
    assert run_import(tmp_path / "export", "npy", tmp_path / "copy") == 2
    assert "grid" in capsys.readouterr().err


def test_fps_cannot_override_exported_times(source_store, tmp_path, capsys):
    main(["export", str(source_store), "--layout", "npy", "--out", str(tmp_path / "export")])
    assert run_import(tmp_path / "export/frames", "npy", tmp_path / "copy", "--fps", "7") == 2
    assert "--fps 7" in capsys.readouterr().err
