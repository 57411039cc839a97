import shutil
from itertools import count
from pathlib import Path

import pytest

from reelqa import ReelqaError, open_store
from reelqa.cli import main
from reelqa.store import IncompleteError, swap_in, write_feature
from reelqa.store.describe import describe_store
from tests.store.helpers import (
    DENSE,
    flip_bit,
    generate_rows,
    get_only_part,
    publish,
    read_seeds,
    read_tree,
)
from tests.support import store_rows

OLD = {"a": 0, "b": 1}
NEW = {"a": 2, "b": 3}


def build_replacement(store, clips, settings=None, finish=True, drop_missing=False):
    """Make the clips that the replacement lacks, and return their names."""
    with write_feature(store, "frames", settings or {"fps": 1}, replace=True) as writer:
        pending = {
            clip: generate_rows(seed) for clip, seed in clips.items() if clip not in writer.entries
        }
        publish(writer.destination(DENSE, {}), pending)
        if finish:
            swap_in([writer], drop_missing=drop_missing)
    return list(pending)


def test_replacement_resumes(store):
    build_replacement(store, {"a": 2}, finish=False)
    assert read_seeds(store) == OLD
    assert [
        description["entries"]
        for description in describe_store(open_store(store))["replacements"].values()
    ] == [1]
    build_replacement(store, {"a": 5}, {"fps": "mistyped"}, finish=False)
    assert build_replacement(store, NEW) == ["b"]
    assert read_seeds(store) == NEW
    assert open_store(store)["frames"].settings == {"fps": 1}
    assert not list((store / "_work").rglob("part-*"))
    assert main(["verify", str(store)]) == 0


def test_a_replacement_that_would_lose_clips_is_not_swapped_in(store):
    with pytest.raises(IncompleteError, match=r"lacks 1 .*\(b\)"):
        build_replacement(store, {"a": 2})
    with pytest.raises(IncompleteError, match="holds nothing"):
        build_replacement(store, {}, {"fps": 2}, drop_missing=True)
    assert read_seeds(store) == OLD
    assert build_replacement(store, {"a": 2}, drop_missing=True) == []
    assert read_seeds(store) == {"a": 2}


def test_a_replacement_that_was_damaged_while_it_waited_is_not_swapped_in(store):
    build_replacement(store, NEW, finish=False)
    (shard,) = store.glob("_work/_replacements/**/values/c.0.0")
    flip_bit(shard, 0)
    with pytest.raises(ReelqaError, match="checksum"):
        build_replacement(store, NEW)
    assert read_seeds(store) == OLD
    main(["verify", str(store), "--repair"])
    assert build_replacement(store, NEW) == ["a"]
    assert read_seeds(store) == NEW


def test_existing_corruption_does_not_fail_a_write(store, capsys):
    flip_bit(get_only_part(store) / "values/c.0.0", 0)
    store_rows(store, "frames", DENSE, {"c": {"values": generate_rows(2)}})
    assert "altered rows for 'a'" in capsys.readouterr().err
    main(["verify", str(store), "--repair"])
    assert read_seeds(store) == {"b": 1, "c": 2}


def test_features_are_swapped_together_or_not_at_all(store):
    store_rows(store, "motion", DENSE, {"c": {"values": generate_rows(4)}})
    with (
        write_feature(store, "frames", {"fps": 1}, replace=True) as frames,
        write_feature(store, "motion", {"fps": 1}, replace=True) as motion,
    ):
        assert (frames.would_lose("ab"), motion.would_lose("ab")) == ([], ["c"])
        for writer in (frames, motion):
            publish(writer.destination(DENSE, {}), {"a": generate_rows(2), "b": generate_rows(3)})
        with pytest.raises(IncompleteError, match="motion"):
            swap_in([frames, motion])
    assert read_seeds(store) == OLD


def test_a_kill_at_any_rename_leaves_one_whole_feature(store, tmp_path, monkeypatch):
    """The store is copied as it stands before each rename, which is what a kill there leaves."""
    rename = Path.rename
    numbers = count()

    def copy_first(path, target):
        shutil.copytree(store, tmp_path / f"killed-{next(numbers)}")
        return rename(path, target)

    with monkeypatch.context() as patched:
        patched.setattr(Path, "rename", copy_first)
        build_replacement(store, NEW)
    killed = list(tmp_path.glob("killed-*"))
    assert any(not (copy / "frames").exists() for copy in killed)
    for copy in killed:
        assert read_seeds(copy) in (OLD, NEW)
        assert main(["verify", str(copy)]) == 0
        build_replacement(copy, NEW)
        assert read_seeds(copy) == NEW


def test_a_reader_is_told_when_its_feature_was_replaced(store):
    reader = open_store(store)
    reader.read("frames", "a")
    build_replacement(store, NEW)
    with pytest.raises(ReelqaError, match="was replaced"):
        reader.read("frames", "a")


def test_a_feature_without_its_settings_can_only_be_replaced_whole(store):
    (store / "frames/zarr.json").unlink()
    with pytest.raises(ReelqaError, match="lost or altered"):
        store_rows(store, "frames", DENSE, {})
    with pytest.raises(IncompleteError):
        build_replacement(store, {"a": 2})
    build_replacement(store, NEW)
    assert read_seeds(store) == NEW


@pytest.mark.parametrize("replace", [False, True])
def test_a_dry_run_changes_nothing(replace, store, tmp_path):
    shutil.rmtree(store / "_work")
    before = read_tree(tmp_path)
    for path in (store, tmp_path / "new/store"):
        with write_feature(path, "frames", {}, replace=replace, dry_run=True) as writer:
            (writer.scratch_directory / "journal").write_text("")
            for clip, entry in writer.entries.items():
                writer.note_move(clip, entry.source._replace(path="elsewhere"))
            swap_in([writer])
    assert read_tree(tmp_path) == before


def test_note_survives_part_rewrites(store, capsys):
    with write_feature(store, "frames", {}) as writer:
        publish(writer.destination(DENSE, {}), {"c": generate_rows(2)}, note="it ends at damage")
    flip_bit(get_only_part(store) / "values/c.0.0", 0)
    main(["verify", str(store), "--repair"])
    main(["info", str(store)])
    assert "note on c: it ends at damage" in capsys.readouterr().out
    assert open_store(store)["frames"].entry("b").note == ""
