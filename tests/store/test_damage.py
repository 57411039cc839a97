"""Reading, describing, verifying and repairing a corrupt or partly copied store."""

import multiprocessing
import os
import pickle
import shutil
import tracemalloc

import numpy as np
import pytest

from reelqa import ReelqaError, open_store
from reelqa.cli import main
from reelqa.store import Feature, log_run, write_feature
from reelqa.store.describe import describe_store
from reelqa.store.verify import verify_store
from tests.store.helpers import DENSE, flip_bit, generate_rows, get_only_part, publish, read_seeds
from tests.support import ROOT, build_arguments, store_rows

ORIGINAL_SEEDS = {"a": 0, "b": 1}


def flip_text(file, text):
    flip_bit(file, file.read_text().index(text))


CORRUPTIONS = {
    "flipped byte": (lambda part: flip_bit(part / "values/c.0.0", 70 * 4096 + 5), "b"),
    "flipped time": (lambda part: flip_bit(part / "times/c.0", 9), "a"),
    "flipped chunk index": (lambda part: flip_bit(part / "values/c.0.0", -9), ""),
    "truncated shard": (lambda part: os.truncate(part / "values/c.0.0", 99), "ab"),
    "lost tail": (lambda part: os.truncate(part / "values/c.0.0", 100 * 4096), "b"),
    "deleted shard": (lambda part: (part / "values/c.0.0").unlink(), "ab"),
    "deleted part": (shutil.rmtree, "ab"),
    "altered table": (lambda part: flip_text(part / "zarr.json", "70,"), ""),
    "emptied table": (lambda part: (part / "zarr.json").write_text(""), ""),
    "altered shape": (lambda part: flip_text(part / "values/zarr.json", "140"), ""),
    "deleted metadata": (lambda part: (part / "times/zarr.json").unlink(), ""),
    "deleted index": (lambda part: shutil.rmtree(part.parent / "index"), ""),
    "altered index": (lambda part: flip_text(part.parent / "index/zarr.json", "70,"), ""),
    "deleted settings": (lambda part: (part.parent / "zarr.json").unlink(), ""),
    "deleted root": (lambda part: (part.parents[1] / "zarr.json").unlink(), ""),
}


def repair(store):
    assert main(["verify", str(store), "--repair"]) == 1
    assert main(["verify", str(store)]) == 0


@pytest.mark.parametrize("corruption", CORRUPTIONS)
def test_repair_keeps_exactly_the_verified_clips(corruption, store, capsys):
    corrupt, lost = CORRUPTIONS[corruption]
    assert main(["verify", str(store)]) == 0
    corrupt(get_only_part(store))
    assert main(["verify", str(store)]) == 1
    output = capsys.readouterr().out
    assert [clip for clip in "ab" if f"  {clip}: " in output] == list(lost)
    repair(store)
    assert read_seeds(store) == {
        clip: seed for clip, seed in ORIGINAL_SEEDS.items() if clip not in lost
    }


@pytest.mark.parametrize("corruption", [name for name, (_, lost) in CORRUPTIONS.items() if lost])
def test_any_read_of_a_damaged_clip_is_an_error(corruption, store):
    corrupt, lost = CORRUPTIONS[corruption]
    corrupt(get_only_part(store))
    with pytest.raises(ReelqaError, match="reelqa verify"):
        open_store(store).read("frames", lost[-1], 20, 21)
    assert main(["compare", str(store), str(store)]) == 2


def test_missing_rows_are_found_before_any_is_read(store):
    CORRUPTIONS["lost tail"][0](get_only_part(store))
    open_store(store)["frames"].require_present(["a"])
    with pytest.raises(ReelqaError, match="cut short"):
        open_store(store)["frames"].require_present(["a", "b"])


def test_unverifiable_part_is_quarantined(store):
    part = get_only_part(store)
    (part / "zarr.json").write_text("")
    (store / "frames/index/zarr.json").write_text("")
    stored = (part / "values/c.0.0").read_bytes()
    repair(store)
    (quarantine,) = describe_store(open_store(store))["set_aside"]
    assert (store / quarantine / part.name / "values/c.0.0").read_bytes() == stored


def test_part_with_other_settings_is_never_deleted(store, tmp_path):
    store_rows(tmp_path / "other", "frames", DENSE, {"c": {"values": generate_rows(2)}}, {"fps": 1})
    foreign = get_only_part(tmp_path / "other")
    shutil.copytree(foreign, store / "frames" / foreign.name)
    store_rows(store, "frames", DENSE, {"d": {"values": generate_rows(3)}})
    repair(store)
    assert read_seeds(store) == {**ORIGINAL_SEEDS, "d": 3}
    assert any(store.glob(f"_work/_set-aside/*/{foreign.name}/values/c.0.0"))


def test_clips_may_be_named_like_the_stores_own_files(store):
    names = ["index", "zarr.json", "index/zarr.json"]
    store_rows(store, "frames", DENSE, {name: {"values": generate_rows(2)} for name in names})
    (store / "frames/index/zarr.json").write_text("")
    repair(store)
    assert read_seeds(store) == ORIGINAL_SEEDS | dict.fromkeys(names, 2)


@pytest.mark.parametrize(("seed", "expected"), [(0, ORIGINAL_SEEDS), (2, {"b": 1})])
def test_older_copy_is_restored_only_if_identical(seed, expected, store, monkeypatch):
    monkeypatch.setattr("reelqa.store.merge.SMALL_PART_BYTES", 0)
    store_rows(store, "frames", DENSE, {"a": {"values": generate_rows(seed)}})
    newest = open_store(store)["frames"].entry("a").part
    flip_bit(store / "frames" / newest / "values/c.0.0", 0)
    repair(store)
    assert read_seeds(store) == expected


def test_feature_without_backup_settings_is_not_repaired(tmp_path):
    store = shutil.copytree(ROOT / "tests/format1/store", tmp_path / "store")
    (store / "frames/zarr.json").unlink()
    part = get_only_part(store)
    assert main(["verify", str(store), "--repair"]) == 1
    assert part.exists()
    assert list(describe_store(open_store(store))["incomplete"]) == ["frames"]


def test_repair_remembers_where_a_clip_moved(store):
    with write_feature(store, "frames", {}) as writer:
        writer.note_move("a", writer.entries["a"].source._replace(path="elsewhere"))
    flip_bit(get_only_part(store) / "values/c.0.0", 70 * 4096)
    repair(store)
    assert open_store(store)["frames"].entry("a").path == "elsewhere"


def test_missing_part_is_reported_until_its_clips_are_stored(store):
    shutil.rmtree(get_only_part(store))
    with write_feature(store, "frames", {}) as writer:
        assert not writer.entries
        publish(writer.destination(DENSE, {}), {"a": generate_rows(0)})
    assert list(verify_store(store)[0].corrupt_clips) == ["b"]
    assert describe_store(open_store(store))["features"]["frames"]["missing"] == 1
    store_rows(store, "frames", DENSE, {"b": {"values": generate_rows(1)}})
    assert main(["verify", str(store)]) == 0


def test_an_older_store_knows_its_features_from_its_logs(tmp_path):
    store = shutil.copytree(ROOT / "tests/format1/store", tmp_path / "store")
    log_run(store, {"features": ["frames", "motion"], "stored": 4, "failed": {}})
    shutil.rmtree(store / "motion")
    assert list(describe_store(open_store(store))["incomplete"]) == ["motion"]
    repair(store)


def remove(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


def truncate_half(path):
    os.truncate(path, path.stat().st_size // 2)


def count_readable_clips(store, feature):
    count = 0
    for clip in open_store(store).clips(feature):
        try:
            open_store(store).read(feature, clip)
        except ReelqaError:
            continue
        count += 1
    return count


def test_any_missing_or_truncated_file_is_detected(store, monkeypatch):
    monkeypatch.setattr("reelqa.store.merge.SMALL_PART_BYTES", 0)
    store_rows(store, "frames", DENSE, {"c": {"values": generate_rows(2)}})
    store_rows(store, "motion", DENSE, {"a": {"values": generate_rows(3)}})
    optional_names = {"_work", "totals", "record"}
    paths = [path for path in store.rglob("*") if not optional_names & set(path.parts)]
    paths.remove(store / "zarr.json")
    corruptions = [(path, remove) for path in paths] + [
        (path, truncate_half) for path in paths if path.is_file()
    ]
    for path, corruption in corruptions:
        copy = shutil.copytree(store, store.with_name("copy"))
        corruption(copy / path.relative_to(store))
        assert not all(result.is_valid for result in verify_store(copy)), path
        record = describe_store(open_store(copy))
        assert record["incomplete"], path
        for name, feature in record["features"].items():
            assert feature["entries"] == count_readable_clips(copy, name), path
        shutil.rmtree(copy)


def test_checksum_streams_a_clip_once(tmp_path, monkeypatch):
    store_rows(tmp_path, "frames", DENSE, {"long": {"values": np.ones((4000, 2048))}})
    store = open_store(tmp_path)
    tracemalloc.start()
    store.read("frames", "long", 0, 1)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 4000 * 4096 / 8
    monkeypatch.delattr(Feature, "compute_checksum")
    assert store.read("frames", "long", 1, 2).shape == (3, 2048)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_checked_clips_are_shared_between_processes(method, store, monkeypatch):
    feature = open_store(store)["frames"]
    feature.require_present(["a", "b"])
    loader = multiprocessing.get_context(method).Process(target=feature.values, args=["a"])
    loader.start()
    loader.join()
    monkeypatch.delattr(Feature, "compute_checksum")
    assert np.array_equal(pickle.loads(pickle.dumps(feature)).values("a"), generate_rows(0))
    with pytest.raises(AttributeError):
        feature.values("b")


def test_a_zeroed_shard_of_full_length_is_not_trained_on(tiny, tmp_path, capsys):
    shard = get_only_part(tiny.store) / "values/c.0.0"
    shard.write_bytes(bytes(shard.stat().st_size))
    assert main(build_arguments(tiny, tmp_path / "run")) == 2
    assert "do not match their checksum" in capsys.readouterr().err
