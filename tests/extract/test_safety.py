"""Extraction loses no data, reports its failures, and restores its process's state."""

import json
import logging
import os
import shutil

import pytest
import torch
import transformers

from reelqa import ReelqaError, open_store
from reelqa.cli import main
from reelqa.cluster import TaskMonitor
from reelqa.extract import ExtractOptions, TextOptions, embed, extract
from reelqa.extract.extractor_spec import load_networks, release_networks
from reelqa.store import text_key
from tests.extract.mark_reader import MarkReader, extract_marks, mark_stage
from tests.features import tiny
from tests.support import INPUTS, ROOT, read_store_contents, write_clip, write_tiny_dataset

EXPECTED_ROWS = {"a": [1, 2, 3, 4], "b": [5]}


@pytest.fixture
def stored(tmp_path):
    for name, indices in EXPECTED_ROWS.items():
        write_clip(tmp_path / "clips" / name, indices)
    extract_marks(tmp_path / "clips", tmp_path / "store")
    return tmp_path / "clips", tmp_path / "store"


def test_overwrite_with_a_forgotten_flag_discards_nothing(stored):
    clips, store = stored
    with pytest.raises(ReelqaError, match="--replace-feature frames"):
        extract_marks(clips / "a", store, fps=1, overwrite=True)
    assert read_store_contents(store) == EXPECTED_ROWS


def test_replacement_is_swapped_in_only_when_complete(stored):
    clips, store = stored
    replacement_options = {"fps": 1, "replace_feature": ("frames",)}
    summary = extract_marks(clips / "a", store, **replacement_options)
    assert not summary.is_complete
    assert "Not replaced" in str(summary)
    assert read_store_contents(store) == EXPECTED_ROWS
    summary = extract_marks(clips, store, **replacement_options)
    assert (summary.stored, summary.unchanged, summary.is_complete) == (1, 1, True)
    assert read_store_contents(store) == {"a": [1, 4], "b": [5]}
    extract_marks(clips / "b", store, replace_feature=("frames",), drop_missing=True)
    assert read_store_contents(store) == {"b": [5]}


def test_unchanged_clip_needs_recompute(stored):
    assert extract_marks(*stored, overwrite=True).stored == 0
    assert extract_marks(*stored, recompute=True).stored == 2


def test_clips_with_missing_shards_are_recomputed(stored):
    for shard in stored[1].glob("frames/part-*/values/c*"):
        shard.unlink()
    assert extract_marks(*stored).stored == 2
    assert read_store_contents(stored[1]) == EXPECTED_ROWS


def test_a_dry_run_changes_no_byte(stored, tmp_path):
    clips, store = stored
    moved = shutil.copytree(clips, tmp_path / "moved")
    write_clip(moved / "c", [6])

    def read_tree():
        return {path: path.is_file() and path.read_bytes() for path in tmp_path.rglob("*")}

    before = read_tree()
    assert extract_marks(moved, store, dry_run=True).estimate.count == 1
    assert (
        extract_marks(moved, store, dry_run=True, replace_feature=("frames",)).estimate.count == 3
    )
    assert read_tree() == before


def test_keep_damaged_stores_a_marked_prefix(tmp_path):
    clip = INPUTS / "damaged/frames_truncated_jpeg"
    assert extract_marks(clip, tmp_path).failed
    assert list(extract_marks(clip, tmp_path, keep_damaged=True).damaged) == [str(clip)]
    (rows,) = read_store_contents(tmp_path).values()
    assert 0 < len(rows) < 15
    assert "stored only up to their damage" in str(extract_marks(clip, tmp_path))


def test_folder_pattern_selects_frames(tmp_path):
    clip = write_clip(tmp_path / "a", [1, 2, 3])
    for old, new in (("1", "img_10"), ("2", "img_20"), ("3", "flow_10")):
        (clip / f"{old}.png").rename(clip / f"{new}.png")
    extract_marks(clip, tmp_path / "store", folder_pattern="img_*", folder_numbering="any")
    assert read_store_contents(tmp_path / "store") == {"a": [1, 2]}


def test_an_unexpected_error_keeps_its_traceback(stored, tmp_path, monkeypatch):
    def mistaken_compute(*_):
        return {}["key"]

    load_networks([mark_stage()])  # past the check of its contract
    monkeypatch.setattr(MarkReader, "compute", mistaken_compute)
    summary = extract_marks(stored[0] / "a", tmp_path / "other")
    assert "KeyError: 'key'" in str(summary)
    assert "mistaken_compute" not in str(summary)
    monkeypatch.setenv("REELQA_DEBUG", "1")
    assert "in mistaken_compute" in str(summary)
    (log,) = (tmp_path / "other/_work").rglob("2*.json")
    assert json.loads(log.read_text())["tracebacks"] == summary.tracebacks


@pytest.mark.parametrize("cores", ["1", "2"])
def test_heartbeats_are_sent_while_frames_are_counted(cores, tmp_path, monkeypatch):
    events = []
    load_networks([mark_stage()])
    monkeypatch.setenv("REELQA_THREADS", cores)
    monkeypatch.setattr(TaskMonitor, "begin_item", lambda *_: None)
    monkeypatch.setattr(TaskMonitor, "send_heartbeat", lambda *_: events.append("tick"))
    monkeypatch.setattr(MarkReader, "prepare", lambda *_: events.append("frame") or 0)
    extract_marks(INPUTS / "good/h264_long_gop.mp4", tmp_path, frame_count=1)
    assert "tick" in events[: events.index("frame")]


def test_embed_replaces_a_feature_only_when_told_to(tmp_path, capsys):
    store = write_tiny_dataset(tmp_path)
    command = ["embed", "--dataset", "tvqa", "--annotations", str(tmp_path), "--store", str(store)]
    command += ["--text", "glove", "--glove-weights", str(glove := tmp_path / "glove.txt")]
    glove.write_text("cat 1 2\n")
    assert main(command) == 0
    glove.write_text("cat 3 4\n")
    assert main([*command, "--overwrite"]) == 2
    assert "--replace-feature glove" in capsys.readouterr().err
    assert open_store(store).read("glove", "cat").tolist() == [[1, 2]]
    assert main([*command, "--replace-feature", "glove"]) == 0
    assert open_store(store).read("glove", "cat").tolist() == [[3, 4]]


def test_embed_ignores_the_prompts_of_a_zero_shot_run(tmp_path):
    store = shutil.copytree(ROOT / "tests/format2/store", tmp_path / "store")
    table = shutil.copytree(ROOT / "tests/format2/table", tmp_path / "table")
    assert any(store.glob("tokens-*-prompts"))
    (glove := tmp_path / "glove.txt").write_text("what 1 2\n")
    options = TextOptions(text=("glove",), glove_weights=str(glove))
    summary = embed("custom", table, store, options, rename=["glove=words"])["words"]
    assert summary.stored and summary.is_complete


def test_library_calls_restore_the_process_state(tmp_path, monkeypatch):
    def get_process_state():
        return (
            dict(os.environ),
            torch.get_num_threads(),
            torch.get_rng_state().tolist(),
            transformers.logging.get_verbosity(),
            transformers.logging.is_progress_bar_enabled(),
            logging.getLogger().level,
        )

    tiny.save_joint_model(tmp_path / "clip")
    _, weights = tiny.save_timm_model(tmp_path)
    store = write_tiny_dataset(tmp_path)
    release_networks()
    monkeypatch.setenv("REELQA_THREADS", str(torch.get_num_threads() + 1))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    before = get_process_state()
    network = {"frames_weights": str(weights), "frames_model": "test_resnet"}
    options = ExtractOptions(features=("frames",), workers=0, **network)
    assert extract(INPUTS / "good/short_200ms.mp4", tmp_path / "other", options).stored == 1
    embed("tvqa", tmp_path, store, TextOptions(bert_weights=str(tmp_path / "clip")))
    assert text_key("cat") in open_store(store)["bert"]
    assert get_process_state() == before
