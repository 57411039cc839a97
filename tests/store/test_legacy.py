import base64
import json
import pickle

import h5py
import numpy as np
import pytest

from reelqa import ReelqaError, open_store
from reelqa.cli import main
from reelqa.store import Column, Layout, ragged_rows, string_rows
from reelqa.store.compare import compare_features
from reelqa.store.export import export_features
from reelqa.store.legacy import FORMATS, ImportOptions, import_features
from reelqa.util.pickles import load_restricted_pickle
from tests.support import store_rows

RNG = np.random.default_rng(0)


def generate_floats(*shape, dtype="f4"):
    return RNG.normal(size=shape).astype(dtype)


def generate_array_grouped():
    for frame in range(1, 13):
        count = frame % 3
        yield f"clip/features/{frame}", generate_floats(count, 6)
        yield f"clip/scores/{frame}", generate_floats(count, dtype="f8")
        yield f"clip/classes/{frame}", np.arange(count, dtype="u2")


def generate_frame_grouped():
    for frame in range(1, 12):
        numbers = {"num_boxes": 2, "image_id": frame, "image_h": 360, "image_w": 640 + frame % 2}
        yield from {f"clip/{frame:05}/{k}": np.array([v]) for k, v in numbers.items()}.items()
        yield f"clip/{frame:05}/features", generate_floats(2, 6)
        yield f"clip/{frame:05}/boxes", generate_floats(2, 4)


HDF5 = {
    "tvqa-frames": {"s01_clip": generate_floats(7, 6), "long": generate_floats(300, 6)},
    "tvqa-motion": {"house_house_s01": generate_floats(4, 9, dtype="f8")},
    "tvqa-regions": dict(generate_array_grouped()),
    "tvqa-regions-raw": dict(generate_frame_grouped()),
    "tgif-frames": {"10": generate_floats(3, 4, 7, 7), "9": generate_floats(1, 4, 7, 7)},
    "tgif-motion": {"10": generate_floats(3, 9), "9": generate_floats(9)},
    "msvd": {"vgg": generate_floats(11, 20, 5), "c3d": generate_floats(11, 20, 6)},
    "msrvtt": {"vgg": generate_floats(2, 20, 5), "c3d": generate_floats(2, 20, 6)},
    "nextqa": {"ids": np.array([7_000_000_000, 12, 300]), "feat": generate_floats(3, 16, 8)},
}


def write_hdf5(path, datasets):
    with h5py.File(path, "w") as file:
        file.update(datasets)
    return path


def read_datasets(path):
    datasets = {}
    with h5py.File(path) as file:
        file.visititems(
            lambda k, d: datasets.update(
                {k: (d.dtype, d.shape, d[()].tobytes())} if isinstance(d, h5py.Dataset) else {}
            )
        )
    return datasets


def run_round_trip(source, layout, directory):
    (counts := directory / "frm_cnt_cache.json").write_text(json.dumps({"long": 450}))
    flags = ["--layout", layout, "--store", str(directory / "store"), "--frame-counts", str(counts)]
    assert main(["import", str(source), *flags]) == 0
    assert (
        main(
            [
                "export",
                str(directory / "store"),
                "--layout",
                layout,
                "--out",
                str(directory / "out"),
            ]
        )
        == 0
    )
    assert main(["verify", str(directory / "store")]) == 0
    return directory / "out"


@pytest.mark.parametrize("layout", HDF5)
def test_hdf5_round_trips(layout, tmp_path, monkeypatch):
    monkeypatch.setattr("reelqa.store.legacy.hdf5.BLOCK_BYTES", 100)
    monkeypatch.setattr("reelqa.store.feature.BLOCK_BYTES", 100)
    source = write_hdf5(tmp_path / "in.h5", HDF5[layout])
    assert read_datasets(run_round_trip(source, layout, tmp_path)) == read_datasets(source)
    assert HDF5.keys() | {"tvqa-concepts", "egovqa", "bottom-up"} == FORMATS.keys()


def test_a_real_pytables_file(shared, tmp_path):
    source = shared / "data/legacy/video_feature_20.h5"
    assert read_datasets(run_round_trip(source, "msvd", tmp_path)) == read_datasets(source)
    assert open_store(tmp_path / "store").read("motion", "vid1").shape == (20, 4096)


def test_concepts_pickle_round_trips(tmp_path):
    concepts = {"a": ["red cup , man", ""], "b": ["café"]}
    (source := tmp_path / "concepts.pickle").write_bytes(pickle.dumps(concepts, 2))
    assert run_round_trip(source, "tvqa-concepts", tmp_path).read_bytes() == source.read_bytes()


def test_egovqa_pickles_round_trip(tmp_path):
    (ego := tmp_path / "ego/feats").mkdir(parents=True)
    content = {"feat": generate_floats(5, 4), "frames": np.arange(5), "name": "x"}
    for network in ("vgg", "c3d"):
        (ego / f"{network}_1_D.pkl").write_bytes(pickle.dumps(content, 2))
    written = (run_round_trip(ego, "egovqa", ego.parent) / "c3d_1_D.pkl").read_bytes()
    assert b"numpy._core" not in written
    np.testing.assert_equal(pickle.loads(written), content)


def test_tsv_round_trips(tmp_path):
    def format_line(name, count):
        encoded = [base64.b64encode(generate_floats(count, width).tobytes()) for width in (4, 2048)]
        return b"\t".join([name, b"640", b"480", b"%d" % count, *encoded]) + b"\r\n"

    (source := tmp_path / "in.tsv").write_bytes(format_line(b"9", 36) + format_line(b"10", 11))
    assert run_round_trip(source, "bottom-up", tmp_path).read_bytes() == source.read_bytes()
    source.write_bytes(source.read_bytes()[:-999])
    with pytest.raises(ReelqaError, match=r"in\.tsv.*line 2"):
        import_features([source], tmp_path / "other", "bottom-up")


def test_thinned_rows_get_their_times(tmp_path):
    source = write_hdf5(tmp_path / "in.h5", HDF5["tvqa-frames"])
    with pytest.raises(ReelqaError, match="--frame-counts"):
        import_features([source], tmp_path / "store", "tvqa-frames")
    (tmp_path / "bad.json").write_text('{"long": NaN}')
    options = ImportOptions(frame_counts=tmp_path / "bad.json")
    with pytest.raises(ReelqaError, match=r"bad\.json gives long nan frames"):
        import_features([source], tmp_path / "store", "tvqa-frames", options)
    run_round_trip(source, "tvqa-frames", tmp_path)
    frames = open_store(tmp_path / "store")["frames"]
    assert frames.times("long")[2] == frames.times("s01_clip")[3] == 1


@pytest.mark.parametrize("layout", ["tvqa-frames", "tvqa-concepts", "tvqa-regions"])
def test_a_long_extracted_clip_is_thinned_as_tvqas_loaders_expect(layout, tmp_path, monkeypatch):
    monkeypatch.setattr("reelqa.store.feature.BLOCK_BYTES", 100)
    seconds = np.arange(450)[:, None] // 3
    regions = [{"values": s[None], "scores": s, "classes": s} for s in seconds]
    columns = {"values": Column("float16", (1,)), "scores": Column("float32")}
    kind, rows = {
        "frames": (Layout.dense(1), {"values": seconds}),
        "concepts": (Layout.strings(), string_rows([str(s) for (s,) in seconds])),
        "regions": (Layout("ragged", columns | {"classes": Column("int16")}), ragged_rows(regions)),
    }[name := layout.removeprefix("tvqa-")]
    store_rows(tmp_path / "new", name, kind, {"long": rows})
    (note,) = export_features(open_store(tmp_path / "new"), tmp_path / "old", layout)
    assert note.startswith("Thinned 1 clips to 300 rows")
    run_round_trip(tmp_path / "old", layout, tmp_path)
    back = open_store(tmp_path / "store")[name]
    actual = [int(np.ravel(row)[0]) for row in back.values("long")]
    assert actual == [row // 2 for row in range(300)]  # 150 s in 300 rows


@pytest.fixture
def store(tmp_path):
    """Two GIFs without numeric keys, whose frames and motion differ in width."""
    for name, width in (("frames", 2), ("motion", 4)):
        gifs = {gif: {"values": np.full((3, width), len(gif))} for gif in ("tumblr_a", "other")}
        store_rows(store := tmp_path / "store", name, Layout.dense(width), gifs)
    return store


@pytest.mark.parametrize(
    ("layout", "message"), [("nextqa", "2 wide.*4"), ("tgif-frames", "--annotations")]
)
def test_export_that_the_loaders_would_misread_is_refused(layout, message, store, tmp_path):
    with pytest.raises(ReelqaError, match=message):
        export_features(open_store(store), tmp_path / "out.h5", layout)


def test_tgif_export_uses_the_keys_of_the_annotations(store, tmp_path, capsys):
    (tmp_path / "Test_count_question.csv").write_text("gif_name\tkey\ntumblr_a\t5\n")
    flags = ["--layout", "tgif-frames", "--out", tmp_path / "out.h5", "--annotations", tmp_path]
    assert main(["export", *map(str, (store, *flags))]) == 0
    assert "no question is about: other" in capsys.readouterr().out
    with h5py.File(tmp_path / "out.h5") as file:
        assert {key: file[key][0, 0] for key in file} == {"5": 8}


def test_tvqa_export_refuses_untimed_rows(tmp_path):
    source = write_hdf5(tmp_path / "in.h5", HDF5["tgif-motion"])
    import_features([source], tmp_path / "untimed", "tgif-frames")
    with pytest.raises(ReelqaError, match="3 FPS"):
        export_features(open_store(tmp_path / "untimed"), tmp_path / "tvqa.h5", "tvqa-frames")


def test_stored_rows_are_replaced_only_with_overwrite(tmp_path):
    first, second = (
        write_hdf5(tmp_path / f"{n}.h5", {"1": generate_floats(2, 3)}) for n in range(2)
    )
    store = tmp_path / "store"
    assert import_features([first], store, "tgif-frames") == {"frames": (1, 0)}
    assert import_features([first], store, "tgif-frames") == {"frames": (0, 1)}
    for files, layout, message in (
        ([second], "tgif-frames", "--overwrite"),
        ([first], "msvd", "no .* dataset 'vgg'"),
    ):
        with pytest.raises(ReelqaError, match=message):
            import_features(files, store, layout)
    assert import_features([second], store, "tgif-frames", ImportOptions(overwrite=True)) == {
        "frames": (1, 0)
    }
    with pytest.raises(ReelqaError, match="exists"):
        export_features(open_store(store), first, "tgif-frames")


def test_other_layout_needs_replace_feature(tmp_path):
    both = write_hdf5(
        tmp_path / "both.h5", {"1": generate_floats(2, 3), "2": generate_floats(2, 3)}
    )
    one = write_hdf5(tmp_path / "one.h5", {"1": generate_floats(2, 3)})
    store = tmp_path / "store"

    def run(file, layout, *flags):
        status = main(["import", str(file), "--store", str(store), "--layout", layout, *flags])
        frames = open_store(store)["frames"]
        return status, frames.settings["imported"], frames.clips()

    replace = ["--replace-feature", "frames"]
    assert run(both, "tgif-frames") == (0, "tgif-frames", ["1", "2"])
    assert run(one, "tvqa-frames", "--overwrite") == (2, "tgif-frames", ["1", "2"])
    assert run(one, "tvqa-frames", "--replace-feature", "frame") == (2, "tgif-frames", ["1", "2"])
    assert run(one, "tvqa-frames", *replace) == (1, "tgif-frames", ["1", "2"])
    assert run(both, "tvqa-frames", *replace, "--overwrite") == (0, "tvqa-frames", ["1", "2"])
    assert run(one, "tgif-frames", *replace, "--drop-missing") == (0, "tgif-frames", ["1"])


def test_unpaired_clip_fails_the_export(tmp_path):
    clip = {"values": generate_floats(2, 3)}
    store_rows(tmp_path / "store", "frames", Layout.dense(3), {"vid1": clip})
    store_rows(tmp_path / "store", "motion", Layout.dense(3), {"vid1": clip, "vid2": clip})
    with pytest.raises(ReelqaError, match="vid2"):
        export_features(open_store(tmp_path / "store"), tmp_path / "out.h5", "msvd")


@pytest.mark.parametrize("protocol", range(6))
def test_unpickling_executes_no_code(protocol, tmp_path):
    class MaliciousPickle:
        def __reduce__(self):
            return open, (str(tmp_path / "sprung"), "w")

    plain = {"a": np.asfortranarray(generate_floats(2, 3)).astype(">f4"), "b": [np.float32(2), "é"]}
    (path := tmp_path / "p.pkl").write_bytes(pickle.dumps(plain, protocol))
    np.testing.assert_equal(load_restricted_pickle(path), plain)
    for bad in (MaliciousPickle(), np.array([None])):
        path.write_bytes(pickle.dumps(bad, protocol))
        with pytest.raises(ReelqaError, match=r"p\.pkl"):
            load_restricted_pickle(path)
    assert not (tmp_path / "sprung").exists()


def test_compare_pairs_rows_by_time(tmp_path):
    """Two seconds at 1 FPS against four at 3 FPS: pairing by position would take rows 0 and 6."""
    rows = np.eye(12)
    store_rows(tmp_path, "dense", Layout.dense(12), {"a": {"values": rows}})
    store_rows(tmp_path, "sparse", Layout.dense(12), {"a": {"values": rows[[0, 3]]}}, fps=1.0)
    store = open_store(tmp_path)
    assert compare_features(store["dense"], store["sparse"]).cosines == {"a": 1}
    assert compare_features(store["sparse"], store["dense"]).cosines == {"a": 1}


def test_compare_reports_cosines_as_json(tmp_path, capsys):
    ones, turned = np.array([[1.0, 0]] * 4), np.array([[2.0, 0], [0, 1], [1, 0], [1, 0]])
    stores = {"x": {"a": ones, "b": ones, "c": ones}, "y": {"a": turned, "b": ones[:2]}}
    for name, clips in stores.items():
        store_rows(
            tmp_path / name, "frames", Layout.dense(2), {c: {"values": v} for c, v in clips.items()}
        )
    assert main(["compare", str(tmp_path / "x"), str(tmp_path / "y"), "--json"]) == 0
    expected = {"cosines": {"a": 0.75, "b": 1}, "unequal_rows": ["b"], "only_in_one": ["c"]}
    assert json.loads(capsys.readouterr().out) == expected
