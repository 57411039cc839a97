import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import tensorstore
import zarr

from reelqa import ReelqaError, open_store
from reelqa.store import (
    Column,
    Layout,
    MemoryFeature,
    PartWriter,
    Source,
    cue_rows,
    ragged_rows,
    string_rows,
    swap_in,
    write_feature,
)
from reelqa.store import feature as feature_module
from reelqa.store.describe import describe_store
from reelqa.store.verify import verify_store
from reelqa.util.errors import LockHeldError
from tests.store.helpers import DENSE, generate_rows, publish
from tests.support import store_rows

RAGGED = Layout("ragged", {"values": Column("float16", (5,)), "scores": Column("float32")})


def test_other_zarr_readers_see_the_same_rows(store):
    root = zarr.open_group(store, mode="r")
    index = root["frames/index"].attrs
    array = root["frames"][index["part"][1]]["values"]
    assert np.array_equal(array[index["start"][1] : index["stop"][1]], generate_rows(1))
    assert array.chunks == (32, 2048)
    assert sorted(root.group_keys()) == ["_work", "frames"]
    spec = {"driver": "zarr3", "kvstore": f"file://{store}/{array.path}"}
    assert np.array_equal(tensorstore.open(spec).result().read().result(), array[:])


@pytest.mark.parametrize("fps", [3.0, None])
def test_spans_are_half_open(fps, tmp_path):
    values, times, rng = generate_rows(0, 20), np.arange(20) / 3, np.random.default_rng(0)
    with write_feature(tmp_path, "frames", {}) as writer:
        publish(
            writer.destination(replace(DENSE, fps=fps), {}), {"pad": generate_rows(1), "a": values}
        )
    bounds = [*times, *rng.uniform(-2, 9, 20), np.inf, None]
    spans = [("a", bounds[i], bounds[j]) for i, j in rng.integers(len(bounds), size=(300, 2))]
    for (_, start, stop), actual in zip(
        spans, open_store(tmp_path).read_many("frames", spans), strict=True
    ):
        expected_mask = (times >= (-9 if start is None else start)) & (
            times < (9 if stop is None else stop)
        )
        assert np.array_equal(actual, values[expected_mask])
    with pytest.raises(ReelqaError, match="NaN"):
        open_store(tmp_path).read("frames", "a", float("nan"))


def test_variable_length_rows_are_read_back(tmp_path, monkeypatch):
    rng, strings = np.random.default_rng(0), ["red cup, man", "", "café", "猫"]
    frames = [
        {"values": rng.random((n, 5)).astype("f2"), "scores": rng.random(n)} for n in (3, 0, 40, 2)
    ]
    empty = ragged_rows([frames[1]])
    store_rows(
        tmp_path,
        "regions",
        RAGGED,
        {"x": ragged_rows(frames[::-1]), "a": ragged_rows(frames), "e": empty},
    )
    store_rows(
        tmp_path, "concepts", Layout.strings(), {"x": string_rows(["x"]), "a": string_rows(strings)}
    )
    opened = open_store(tmp_path)
    assert opened.read("concepts", "a", 0.3) == strings[1:]
    assert [x.tolist() for x in opened.read("regions", "a")] == [
        f["values"].tolist() for f in frames
    ]
    assert opened["regions"].top("e", 0, 1, 4).shape == (0, 5)

    opened["regions"].check("a")
    read, real = [], feature_module.read_elements
    monkeypatch.setattr(feature_module, "read_elements", lambda *a: read.append(a) or real(*a))
    joined = ragged_rows(frames[1:])
    assert np.array_equal(
        opened["regions"].top("a", 1, 4, 4), joined["values"][(-joined["scores"]).argsort()[:4]]
    )
    assert sum(stop - start for shard, _, start, stop in read if "values" in shard) == 4


def test_a_feature_of_empty_rows_opens_in_zarr(tmp_path):
    store_rows(tmp_path, "concepts", Layout.strings(), {"a": string_rows(["", ""])})
    (part,) = (tmp_path / "concepts").glob("part-*")
    assert zarr.open_array(part / "values", mode="r")[:].shape == (0,)
    assert open_store(tmp_path).read("concepts", "a") == ["", ""]
    assert not verify_store(open_store(tmp_path))[0].corrupt_clips


@pytest.mark.parametrize(("value", "message"), [(1e6, "overflow float16"), (np.nan, "not finite")])
def test_failed_clip_is_rolled_back(value, message, tmp_path):
    with (
        write_feature(tmp_path, "frames", {}) as writer,
        PartWriter(writer.destination(DENSE, {})) as part,
    ):
        part.append({"times": np.zeros(70), "values": generate_rows(5)})
        with pytest.raises(ReelqaError, match=message):
            part.append({"times": np.zeros(1), "values": np.full((1, 2048), value)})
        part.roll_back()
        part.append({"times": np.zeros(70), "values": generate_rows(0)})
        part.commit("good")
        part.append({"times": np.zeros(70), "values": generate_rows(6)})
        assert open_store(tmp_path).clips("frames") == []
    assert open_store(tmp_path).clips("frames") == ["good"]
    assert np.array_equal(open_store(tmp_path).read("frames", "good"), generate_rows(0))
    assert not verify_store(open_store(tmp_path))[0].corrupt_clips


def test_merge_is_consistent_for_readers(store):
    reader = open_store(store)
    assert reader.clips("frames") == ["a", "b"]
    with write_feature(store, "frames", {}) as writer:
        destination = writer.destination(DENSE, {})
        for clips in ({"a": generate_rows(2)}, {"c": generate_rows(3)}, {"c": generate_rows(3)}):
            publish(destination, clips)
        assert np.array_equal(open_store(store).read("frames", "a"), generate_rows(2))
    assert len(list((store / "frames").glob("part-*"))) == 1
    assert np.array_equal(reader.read("frames", "b"), generate_rows(1))
    with pytest.raises(ReelqaError, match="missing"):
        reader.read("frames", "a")  # never other rows than it first saw
    shutil.rmtree(store / "frames/index")
    actual = open_store(store).read_many("frames", [(clip, None, None) for clip in "abc"])
    assert np.array_equal(actual, [generate_rows(2), generate_rows(1), generate_rows(3)])


def test_late_part_with_old_settings_is_ignored(store):
    with write_feature(store, "frames", {}) as writer:
        old = writer.destination(DENSE, {})
    with write_feature(store, "frames", {"new": 1}, replace=True) as writer:
        publish(writer.destination(DENSE, {}), {"c": generate_rows(3)})
        swap_in([writer], drop_missing=True)
        publish(
            replace(old, scratch_directory=writer.scratch_directory, generation=9),
            {"c": generate_rows(4), "d": generate_rows(4)},
        )
    assert open_store(store).clips("frames") == ["c"]
    assert np.array_equal(open_store(store).read("frames", "c"), generate_rows(3))


def test_cues_are_read_by_overlap(tmp_path):
    rng = np.random.default_rng(0)
    starts = rng.integers(30, size=25).tolist()
    cues = [(start, start + int(rng.integers(8)), f"línea {i}") for i, start in enumerate(starts)]
    for clip, clip_cues in (("silent", []), ("talk", cues), ("mute", [])):
        with (
            write_feature(tmp_path, "transcript", {}) as writer,
            PartWriter(writer.destination(Layout.cues(), {})) as part,
        ):
            part.append(cue_rows(clip_cues))
            part.commit(clip)
    store = open_store(tmp_path)
    transcript = store["transcript"]
    transcript.require_present(["silent", "talk", "mute"])
    assert store.read("transcript", "silent") == store.read("transcript", "mute", 0, 5) == []
    assert transcript.rows_on_screen("silent", [1.0]) == [0]
    assert verify_store(store)[0].is_valid

    cues.sort(key=lambda cue: cue[0])
    assert transcript.cues("talk") == cues
    assert transcript.rows("talk")["ends"].tolist() == [end for _, end, _ in cues]
    for low, high in rng.integers(-2, 40, size=(200, 2)).tolist():
        seconds = set(range(low, high))
        expected = [text for start, end, text in cues if seconds & {start, *range(start, end)}]
        assert store.read("transcript", "talk", low, high) == expected
        covering = transcript.values("talk", *transcript.rows_between("talk", low, high))
        assert (covering[:1], covering[-1:]) == (expected[:1], expected[-1:])


def test_a_clip_is_named_with_or_without_its_extension(tmp_path):
    stored = ["kitchen", "s01", "day1/café", "old.gif", "twin.mp4", "twin.avi", "tape"]
    with (
        write_feature(tmp_path, "frames", {}) as writer,
        PartWriter(writer.destination(Layout.dense(1, timed=False), {})) as part,
    ):
        for number, clip in enumerate(stored):
            part.append({"values": np.full((1, 1), number)})
            part.commit(clip, Source("hash", f"/videos/{clip}.m2ts"))
    store = open_store(tmp_path)
    spellings = {
        "kitchen.MP4": 0,
        "day1/cafe\u0301.mov": 2,
        "old": 3,
        "twin.avi": 5,
        "tape.m2ts": 6,
    }
    assert {name: store.read("frames", name).item() for name in spellings} == spellings
    for name, message in (("s01.e02", "no clip"), ("twin", "could be")):
        with pytest.raises(ReelqaError, match=message):
            store.read("frames", name)


def test_other_settings_are_refused(store):
    with pytest.raises(ReelqaError, match=r"size .*2"):
        write_feature(store, "frames", {"size": 2}).__enter__()


def test_second_writer_is_refused(store):
    with write_feature(store, "frames", {}), pytest.raises(LockHeldError, match="frames"):
        write_feature(store, "frames", {}).__enter__()


def test_directory_with_other_files_is_refused(store):
    with pytest.raises(ReelqaError, match=str(store.parent)):
        write_feature(store.parent, "x", {}).__enter__()


def test_invalid_feature_name_is_refused(store):
    with pytest.raises(ReelqaError, match=r"'\.\./x'"):
        write_feature(store, "../x", {}).__enter__()


def test_missing_feature_error_lists_the_stored_ones(store):
    with pytest.raises(ReelqaError, match=r"'motion'.*frames"):
        open_store(store).read("motion", "a")


def test_later_format_version_is_refused(store):
    (store / "zarr.json").write_text(json.dumps({"attributes": {"reelqa_format": 2}}))
    with pytest.raises(ReelqaError, match="version 2"):
        open_store(store)


@pytest.mark.parametrize(
    ("layout", "arrays"),
    [
        (DENSE, {"values": np.random.default_rng(0).random((4, 2048))}),
        (
            RAGGED,
            ragged_rows([{"values": np.ones((n, 5)), "scores": np.ones(n)} for n in (2, 0, 3, 1)]),
        ),
        (Layout.strings(), string_rows(["a", "", "café", "猫"])),
    ],
    ids=["dense", "ragged", "strings"],
)
def test_memory_feature_reads_as_a_stored_one(layout, arrays, tmp_path):
    store_rows(tmp_path, "stored", layout, {"a": arrays})
    stored = open_store(tmp_path)["stored"]
    in_memory = MemoryFeature("stored", stored.layout)
    in_memory.add_clip("a", {"times": np.arange(4) / 3, **arrays})
    assert in_memory.entry("a").checksum == stored.entry("a").checksum
    np.testing.assert_equal(in_memory.rows("a.mp4", 1, 3), stored.rows("a", 1, 3))
    np.testing.assert_equal(in_memory.values("a", 2), stored.values("a", 2))


def test_info_counts_parts_that_the_index_does_not_cover_yet(store):
    with write_feature(store, "frames", {}) as writer:
        publish(writer.destination(DENSE, {}), {"a": generate_rows(2, 5), "c": generate_rows(3)})
        during = describe_store(open_store(store))["features"]["frames"]
    after = describe_store(open_store(store))["features"]["frames"]
    assert [(actual["entries"], actual["rows"]) for actual in (during, after)] == [(3, 145)] * 2


def test_info_needs_no_torch(store):
    code = f"import sys, reelqa.cli as c; c.main(['info', '{store}']); print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert "frames: 2 clips, 140 rows, 2048 float16" in output
    assert {"torch", "numpy"} & set(output.split()) == {"numpy"}


@pytest.mark.parametrize("fps", [3.0, 0.3, 30000 / 1001, 7.0])
def test_the_row_on_screen_is_exact_at_every_edge(fps, tmp_path):
    times = np.arange(501) / fps
    with write_feature(tmp_path, "frames", {}) as writer:
        destination = writer.destination(replace(Layout.dense(1), fps=fps), {})
        with PartWriter(destination) as part:
            part.append({"times": times[:-1], "values": np.zeros((500, 1))})
            part.commit("clip")
    neighbours = [np.nextafter(times, end) for end in (-np.inf, np.inf)]
    query_times = np.concatenate([times, *neighbours, times + 0.5 / fps, [-5, 1e9, np.inf]])
    actual = open_store(tmp_path)["frames"].rows_on_screen("clip", query_times)
    assert actual == np.searchsorted(times[1:], query_times, "right").tolist()
