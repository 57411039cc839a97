"""Search by text, against plain transformers and against rows with known best moments."""

import json
import shutil
from itertools import pairwise

import numpy as np
import pytest
from PIL import Image

import reelqa
from reelqa import ReelqaError, cli
from reelqa.inference.joint_space import normalize_vectors
from reelqa.inference.moments import Moment, fuse_rankings
from reelqa.inference.row_search import RowSearch, iterate_spans
from reelqa.inference.word_search import WordSearch
from reelqa.store import Layout, MemoryFeature, open_store
from reelqa.util.cue_text import Cue
from tests.inference.conftest import write_subtitles
from tests.inference.joint_store import compute_cosines, extract_rows, save_siglip, write_video
from tests.support import store_rows

CUES = {
    "kitchen": [Cue(0, 2, "Where is the"), Cue(2, 4, "blue kettle?"), Cue(30, 31, "the cat")],
    "garden": [
        Cue(5, 6, "The CAFÉ is closed"),
        Cue(20, 22, "He was running"),
        Cue(40, 41, "自行车"),
    ],
}


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    directory = tmp_path_factory.mktemp("search")
    (directory / "clips").mkdir()
    for seed, name in enumerate(("one", "two")):
        write_video(directory / f"clips/{name}.mp4", 12, seed)
    extract_rows(directory / "clips", directory / "store", save_siglip(directory / "siglip"))
    return directory


def create_row_search(rows_by_clip):
    width = next(iter(rows_by_clip.values())).shape[1]
    feature = MemoryFeature("frames", Layout.dense(width))
    for clip, rows in rows_by_clip.items():
        feature.add_clip(clip, {"values": rows, "times": np.arange(len(rows), dtype=float)})
    return RowSearch(feature, list(rows_by_clip))


def find_words(text):
    moments = WordSearch("subtitles", CUES.items()).find_moments(text, 10, 0)
    return [(moment.clip, moment.start_seconds, moment.end_seconds) for moment in moments]


def test_a_clips_best_frame_is_that_of_plain_transformers(workspace):
    cosines = compute_cosines(workspace / "siglip", workspace / "clips/two.mp4", "a man")
    moments = reelqa.search(workspace / "store", "a man", clip="two.mp4")
    assert {moment.clip for moment in moments} == {"two"}
    assert cosines.argmax() in [moment.peak_seconds for moment in moments]


def test_queries_that_share_a_call_get_their_own_results(workspace):
    texts = ["a man", "the dog"]
    index = reelqa.SearchIndex(workspace / "store")
    for text, moments in zip(texts, index.search(texts), strict=True):
        expected = [moment.score for moment in reelqa.search(workspace / "store", text)]
        assert [moment.score for moment in moments] == pytest.approx(expected, abs=1e-5)


def test_matching_rows_form_one_span_across_a_brief_dip():
    rows = np.tile([0.0, 1.0], (100, 1))
    rows[40:50] = 1, 0
    rows[44] = 0, 1
    rows[80:83] = 1, 1
    (moments,) = create_row_search({"a": rows}).find_moments(np.float32([[1, 0]]), 10)
    assert [(each.start_seconds, each.end_seconds) for each in moments] == [(40, 50), (80, 83)]


@pytest.mark.parametrize("seed", range(10))
def test_spans_never_touch(seed):
    scores = np.random.default_rng(seed).normal(0, 0.02, 300).cumsum()
    spans = sorted(iterate_spans(np.arange(300.0), scores))
    assert all(scores[peak] == scores[first : last + 1].max() for peak, first, last in spans)
    assert all(previous[2] + 1 < following[1] for previous, following in pairwise(spans))


@pytest.mark.parametrize("is_indexed", [False, True])
def test_each_query_finds_its_planted_row(is_indexed, monkeypatch):
    monkeypatch.setattr("reelqa.inference.row_search._BLOCK_ROW_COUNT", 100)
    generator = np.random.default_rng(0)
    rows = {f"{index}": generator.normal(size=(1 + index % 30, 64)) for index in range(300)}
    clips = ["0", "149", "150", "299"]
    row_search = create_row_search(rows)
    if is_indexed:
        row_search.build_index()
    rankings = row_search.find_moments(normalize_vectors(np.array([rows[c][-1] for c in clips])), 1)
    actual = [(moment.clip, moment.peak_seconds) for (moment,) in rankings]
    assert actual == [(clip, len(rows[clip]) - 1) for clip in clips]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("cafe", ("garden", 5, 6)),
        ("runs", ("garden", 20, 22)),
        ("自行车", ("garden", 40, 41)),
        ("where is the blue kettle", ("kitchen", 0, 4)),
        ('NOT "kettle OR * text:', ("kitchen", 2, 4)),
    ],
)
def test_words_are_found(text, expected):
    assert find_words(text)[0] == expected


def test_a_phrase_does_not_run_across_clips():
    assert set(find_words("cat cafe")) == {("kitchen", 30, 31), ("garden", 5, 6)}


def test_a_moment_that_matches_twice_ranks_first():
    frames = [Moment(clip, 0, 5, 0.1, 1, {"frames": 0.1}) for clip in "abc"]
    words = [Moment("c", 4, 8, 1, 6, {"transcript": 1}, "hello")]
    best, *others = fuse_rankings([frames, words])
    assert (best.clip, best.end_seconds, set(best.matches)) == ("c", 8, {"frames", "transcript"})
    assert [moment.clip for moment in others] == ["a", "b"]


def test_the_command_says_which_feature_matched(workspace, tmp_path, capsys):
    write_subtitles(tmp_path / "texts/two.srt", "the dog")
    arguments = ["search", str(workspace / "store"), "the dog", "--json", "--top-k", "3"]
    arguments += ["--subtitles", str(tmp_path / "texts"), "--out", str(tmp_path / "sheet.png")]
    assert cli.main(arguments) == 0
    moments = json.loads(capsys.readouterr().out)
    best = moments[0]
    assert (best["clip"], best["text"], best["matches"]["subtitles"]) == ("two", "the dog", 1)
    assert all(first["score"] >= second["score"] for first, second in pairwise(moments))
    assert Image.open(tmp_path / "sheet.png").width > 700


def test_a_sheet_is_drawn_without_a_deleted_clip(workspace, tmp_path, capsys):
    clip = shutil.copy(workspace / "clips/one.mp4", tmp_path / "gone.mp4")
    extract_rows(clip, tmp_path / "store", workspace / "siglip")
    clip.unlink()
    out = tmp_path / "sheet.png"
    assert cli.main(["search", str(tmp_path / "store"), "a man", "--out", str(out)]) == 0
    assert out.exists() and "gone" in capsys.readouterr().err


@pytest.mark.parametrize("text", ["", " ?", "a man " * 10, "x" * 1001])
def test_an_empty_or_long_query_is_refused(workspace, text):
    with pytest.raises(ReelqaError, match=repr(text)[:20].replace("?", r"\?")):
        reelqa.search(workspace / "store", text)


def test_an_unknown_clip_is_refused(workspace):
    with pytest.raises(ReelqaError, match="'three'"):
        reelqa.search(workspace / "store", "a man", clip="three")


def test_other_weights_are_refused(workspace, tmp_path):
    other = shutil.copytree(workspace / "siglip", tmp_path / "other")
    (other / "config.json").write_text((other / "config.json").read_text() + "\n")
    with pytest.raises(ReelqaError, match=str(other)):
        reelqa.search(workspace / "store", "a man", weights=str(other))


def test_the_suggested_command_makes_a_store_searchable(workspace, tmp_path):
    store = tmp_path / "store"
    store_rows(store, "frames", Layout.dense(2), {"one": {"values": np.ones((3, 2))}})
    with pytest.raises(ReelqaError, match="reelqa extract") as caught:
        reelqa.search(store, "a man")
    command = str(caught.value).split("`")[1].replace("CLIPS", str(workspace / "clips"))
    weights = ["--frames-weights", str(workspace / "siglip"), "--workers", "0"]
    assert cli.main([*command.split()[1:], *weights]) == 0
    assert open_store(store)["frames"].width == 2 and reelqa.search(store, "a man")
