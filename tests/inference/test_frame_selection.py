"""Frame selection: the rule, selectors of one's own, listed times, and `ask --store`."""

import json
import math
import shutil
from dataclasses import replace
from itertools import pairwise

import av
import numpy as np
import pytest

import reelqa
from reelqa import ReelqaError, cli
from reelqa.datasets import Question
from reelqa.experiments.zero_shot import AnswerOptions, evaluate_zero_shot, zero_shot
from reelqa.features.segments import VideoSegment
from reelqa.inference.cache_strategy import StrategyCheck
from reelqa.inference.frame_selection import QuerySelector, select_relevant_rows
from reelqa.inference.joint_space import QueryEncoder
from reelqa.inference.split_selection import find_marked_spans
from reelqa.store import Source, open_store
from reelqa.util.errors import AbortedError, ClipError
from tests.inference.conftest import CHOICES, create_choice_rows, write_table
from tests.inference.joint_store import compute_cosines, extract_rows, save_siglip, write_video

SELECTOR = """
from reelqa.inference import FrameSelector

class Custom(FrameSelector):
    def select_times(self, question, source, frame_count):
        assert question.answer is None and question.span is None
        return {}
"""


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A tiny SigLIP, a video of 30 s and the store of its rows."""
    directory = tmp_path_factory.mktemp("selection")
    write_video(directory / "long.mp4", 30)
    extract_rows(directory / "long.mp4", directory / "store", save_siglip(directory / "siglip"))
    return directory


@pytest.fixture
def options(workspace, data):
    rows = create_choice_rows(["long"], ["who opens", "a man"], start=3, end=6)
    write_table(data.annotations / "val.csv", rows)
    return replace(data, clips=(), store=workspace / "store", frame_selection="query")


def write_selector(directory, expression):
    (directory / "selector.py").write_text(SELECTOR.format(expression))
    return f"{directory}/selector.py:Custom"


def get_expected_times(workspace, text, count=2):
    cosines = compute_cosines(workspace / "siglip", workspace / "long.mp4", text)
    return [float(row) for row in select_relevant_rows(np.arange(30.0), cosines, count)]


def ask_with_selection(workspace, video=None, **settings):
    options = AnswerOptions(frame_count=2, frame_selection="query")
    video = video or workspace / "long.mp4"
    siglip = workspace / "siglip"
    return reelqa.ask(siglip, video, "who opens", CHOICES, options=options, **settings)


@pytest.mark.parametrize("seed", range(30))
def test_selected_rows_cover_every_interval(seed):
    generator = np.random.default_rng(seed)
    count = int(generator.integers(1, 17))
    times = np.arange(generator.integers(count + 1, 500)) / generator.choice([0.2, 1, 3])
    scores = generator.normal(size=len(times)).cumsum()
    rows = select_relevant_rows(times, scores, count)
    assert rows == sorted(set(rows)) and len(rows) == count
    for start, end in pairwise(np.linspace(0, times[-1], math.ceil(count / 2) + 1)):
        assert any(start - 1e-6 <= time <= end + 1e-6 for time in times[rows])


def test_a_second_moment_is_preferred_to_the_best_rows_neighbours():
    scores = np.zeros(600)
    scores[[99, 100, 101]] = 0.9, 1, 0.9
    scores[200] = 0.5
    assert {100, 200} <= set(select_relevant_rows(np.arange(600.0), scores, 4))


def test_explicit_times_decode_the_frames_on_screen(workspace):
    path = workspace / "long.mp4"
    segment = VideoSegment("long", Source(path=str(path)), frame_times=(0.0, 7.6, 29.5))
    batch = segment.read_frames(8, None, 3)
    with av.open(path) as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    expected = np.array([frames[0], frames[15], frames[59]], float)
    assert np.abs(np.array(batch.frames) - expected).mean() < 2  # colour conversion rounds
    assert (batch.times, batch.duration_seconds) == ((0, 7.6, 29.5), 30)


def test_a_time_after_the_clip_is_refused(workspace):
    segment = VideoSegment("long", Source(path=str(workspace / "long.mp4")), frame_times=(1, 31))
    with pytest.raises(ClipError, match="31"):
        segment.read_frames(2, None, 3)


def test_frame_times_are_part_of_the_segment_key():
    keys = {VideoSegment("a", frame_times=times).key for times in (None, (1, 2), (1, 3))}
    assert len(keys) == 3 and "a" in keys


def test_query_selection_searches_outside_the_annotated_span(workspace, options, tmp_path):
    result = zero_shot(workspace / "siglip", options, tmp_path / "run")
    expected = [get_expected_times(workspace, text) for text in result.columns["question"]]
    assert [list(times) for times in result.columns["frame_times"]] == expected
    hits = [any(3 <= time <= 6 for time in times) for times in expected]
    assert result.scores["frame_hit_rate"] == pytest.approx(np.mean(hits))


def test_a_generative_model_gets_the_selected_frames(workspace, options, model, tmp_path):
    store = shutil.copytree(options.store, tmp_path / "store")
    result = zero_shot(model, replace(options, store=store), tmp_path / "run")
    expected = [get_expected_times(workspace, text) for text in result.columns["question"]]
    assert [list(times) for times in result.columns["frame_times"]] == expected


def test_a_run_keeps_its_selected_times(workspace, options, tmp_path, monkeypatch):
    first = zero_shot(workspace / "siglip", options, tmp_path / "run")
    monkeypatch.setattr(QuerySelector, "select_times", lambda *_: [0.0])
    assert evaluate_zero_shot(tmp_path / "run").data == first.data


def test_a_run_refuses_another_selection(workspace, options, tmp_path):
    zero_shot(workspace / "siglip", options, tmp_path / "run")
    with pytest.raises(ReelqaError, match="frame_selection"):
        uniform = replace(options, frame_selection="uniform")
        zero_shot(workspace / "siglip", uniform, tmp_path / "run")


def test_missing_rows_give_the_extract_command(workspace, data, tmp_path):
    options = replace(data, store=tmp_path / "new", frame_selection="query")
    with pytest.raises(
        ReelqaError, match=f"reelqa extract {data.clips[0]} --store {options.store}"
    ):
        zero_shot(workspace / "siglip", options, tmp_path / "run")


def test_a_long_question_is_embedded_to_its_end(workspace):
    encoder = QueryEncoder(open_store(workspace / "store")["frames"].record)
    first, second = encoder.embed_texts(["a man " * 20 + "cat", "a man " * 20 + "dog"])
    assert not np.allclose(first, second, atol=1e-4)


@pytest.mark.parametrize("has_store", [False, True])
def test_an_outside_selector_chooses_the_times(workspace, options, tmp_path, has_store):
    selector = write_selector(tmp_path, "[source.end_seconds - 1, 2]")
    if not has_store:
        options = replace(options, store=None, clips=(workspace / "long.mp4",))
    options = replace(options, frame_selection=selector)
    result = zero_shot(workspace / "siglip", options, tmp_path / "run")
    assert [list(times) for times in result.columns["frame_times"]] == [[2, 29]] * 2


@pytest.mark.parametrize("expression", ["[]", "[-1]", "[1, 2, 3]", "[float('nan')]", "3", "1 / 0"])
def test_an_invalid_selection_is_refused(workspace, options, tmp_path, expression):
    options = replace(options, frame_selection=write_selector(tmp_path, expression))
    with pytest.raises(ReelqaError, match="Custom on 'long'"):
        zero_shot(workspace / "siglip", options, tmp_path / "run")


def test_a_runs_selector_needs_trust(workspace, options, tmp_path):
    options = replace(options, frame_selection=write_selector(tmp_path, "[4]"))
    zero_shot(workspace / "siglip", options, tmp_path / "run")
    arguments = tmp_path / "run", workspace / "long.mp4", "a man", CHOICES
    with pytest.raises(ReelqaError, match="--trust-code"):
        evaluate_zero_shot(tmp_path / "run")
    with pytest.raises(ReelqaError, match="--trust-code"):
        reelqa.ask(*arguments)
    assert reelqa.ask(*arguments, trust_code=True).frame_times == (4,)


def test_an_edited_selector_cannot_resume_a_run(workspace, options, tmp_path):
    options = replace(options, frame_selection=write_selector(tmp_path, "[4]"))
    zero_shot(workspace / "siglip", options, tmp_path / "run")
    write_selector(tmp_path, "[5]")
    with pytest.raises(ReelqaError, match="frame_selection"):
        zero_shot(workspace / "siglip", options, tmp_path / "run")


def run_with_listed_times(workspace, options, directory, cell):
    rows = create_choice_rows(["long"], ["a man"], frame_times=cell)
    write_table(options.annotations / "val.csv", rows)
    return zero_shot(workspace / "siglip", replace(options, frame_selection="uniform"), directory)


def test_an_edit_of_the_listed_times_is_answered_again(workspace, options, tmp_path):
    first = run_with_listed_times(workspace, options, tmp_path / "run", "9 1 20")
    second = run_with_listed_times(workspace, options, tmp_path / "run", "9 2")
    times = [list(result.columns["frame_times"][0]) for result in (first, second)]
    assert times == [[1, 9, 20], [2, 9]]
    assert first.data["shown"] != second.data["shown"]


def test_a_listed_time_after_the_stored_rows_is_refused(workspace, options, tmp_path):
    with pytest.raises(AbortedError, match="9000"):
        run_with_listed_times(workspace, options, tmp_path / "run", "1 9000")


def test_ask_computes_the_rows_without_a_store(workspace, capsys):
    siglip = str(workspace / "siglip")
    arguments = ["ask", siglip, str(workspace / "long.mp4"), "who opens", "--json"]
    arguments += ["--choices", *CHOICES, "--frame-count", "2", "--frame-selection", "query"]
    assert cli.main([*arguments, "--weights", f"frames={siglip}"]) == 0
    answer = json.loads(capsys.readouterr().out)
    assert answer["frame_times"] == get_expected_times(workspace, "who opens")


def test_ask_selects_within_its_span(workspace):
    times = ask_with_selection(workspace, store=workspace / "store", span=(10, 20)).frame_times
    assert len(times) == 2 and all(10 <= time <= 20 for time in times)


def test_ask_keeps_rows_that_extract_accepts(workspace, tmp_path):
    weights = {"frames": str(workspace / "siglip")}
    ask_with_selection(workspace, store=tmp_path / "store", weights=weights)
    summary = extract_rows(workspace / "long.mp4", tmp_path / "store", workspace / "siglip")
    assert (summary.stored, summary.unchanged) == (0, 1)


def test_ask_refuses_the_rows_of_another_file_of_that_name(workspace, tmp_path):
    store = shutil.copytree(workspace / "store", tmp_path / "rows")
    write_video(tmp_path / "long.mp4", 10)
    with pytest.raises(ReelqaError, match=str(tmp_path / "long.mp4")):
        ask_with_selection(workspace, tmp_path / "long.mp4", store=store)


def test_ask_adds_dense_rows_to_a_store_of_too_few(workspace, tmp_path):
    extract_rows(workspace / "long.mp4", tmp_path / "store", workspace / "siglip", frame_count=2)
    weights = {"frames": str(workspace / "siglip")}
    answer = ask_with_selection(workspace, store=tmp_path / "store", weights=weights)
    assert list(answer.frame_times) == get_expected_times(workspace, "who opens")


def test_ask_selects_as_its_run_did(workspace, options, tmp_path):
    columns = zero_shot(workspace / "siglip", options, tmp_path / "run").columns
    answer = reelqa.ask(tmp_path / "run", workspace / "long.mp4", columns["question"][0], CHOICES)
    assert list(answer.frame_times) == list(columns["frame_times"][0])


def test_only_a_second_question_runs_the_self_check(workspace, model, monkeypatch):
    strategies = []
    select_strategy = StrategyCheck.select_strategy

    def record_strategy(check):
        strategies.append(select_strategy(check))
        return strategies[-1]

    monkeypatch.setattr(StrategyCheck, "select_strategy", record_strategy)
    options = AnswerOptions(frame_count=2, frame_selection="query")
    video = workspace / "long.mp4"
    with reelqa.asking(model, video, options=options, store=workspace / "store") as session:
        first = session.ask("who opens", CHOICES)
        assert strategies == []
        second = session.ask("who opens", CHOICES)
    assert [strategy.kind for strategy in strategies] == ["tokens"]
    assert list(first.frame_times) == get_expected_times(workspace, "who opens")
    assert first.probabilities == pytest.approx(second.probabilities, abs=1e-5)


def test_marked_frames_become_spans_at_the_videos_rate(workspace):
    question = Question("id", "long", "who", marked_frames=(20,))
    segments = {"id": VideoSegment("long", Source(path=str(workspace / "long.mp4")))}
    assert find_marked_spans([question], segments, includes_spans=True) == {"id": [(8, 12)]}
