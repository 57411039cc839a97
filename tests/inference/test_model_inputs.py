"""The frames, speech and processor options that reach a pretrained model."""

import shutil
from dataclasses import replace
from functools import partial

import pytest
import torch
import transformers

import reelqa
from reelqa import ReelqaError
from reelqa.experiments.zero_shot import AnswerOptions, evaluate_zero_shot, zero_shot
from reelqa.extract import ExtractOptions, extract
from reelqa.store import Layout, PartWriter, cue_rows, write_feature
from tests.features import tiny
from tests.inference.conftest import (
    CHOICES,
    CLIPS,
    GOOD,
    create_choice_rows,
    write_subtitles,
    write_table,
)
from tests.support import write_clip

CLIP = GOOD / "whole_seconds.mp4"


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    directory = tmp_path_factory.mktemp("siglip")
    tiny.save_joint_model(directory, "Siglip")
    return directory


def extract_frames(siglip, tmp_path, **options):
    settings = ExtractOptions(
        features=("frames",), frames_weights=str(siglip), workers=0, **options
    )
    extract([tmp_path / "clips"], tmp_path / "store", settings)
    return tmp_path / "store"


def get_confidences(evaluation):
    return pytest.approx(evaluation.columns["confidence"], abs=1e-5)


@pytest.fixture
def frame_data(data, tmp_path):
    """One frame directory of 2 s at 25 FPS, with a question about its last half second."""
    shutil.rmtree(tmp_path / "clips")
    write_clip(tmp_path / "clips/one", range(50))
    write_table(
        data.annotations / "val.csv", create_choice_rows(["one"], ["Who?"], start=1.5, end=2)
    )
    return data


@pytest.mark.parametrize("names_clips", [False, True])
def test_a_frame_directory_is_read_at_the_stored_rate(
    names_clips, model, siglip, frame_data, tmp_path
):
    expected = zero_shot(model, replace(frame_data, folder_fps=25), tmp_path / "explicit")
    store = extract_frames(siglip, tmp_path, folder_fps=25)
    options = replace(frame_data, store=store, clips=frame_data.clips if names_clips else ())
    evaluation = zero_shot(model, options, tmp_path / "run")
    assert evaluation.columns["confidence"] == get_confidences(expected)

    answer = reelqa.ask(tmp_path / "run", tmp_path / "clips/one", "Who?", CHOICES, span=(1.5, 2))
    assert [max(answer.probabilities)] == get_confidences(expected)
    shutil.rmtree(store)
    assert evaluate_zero_shot(tmp_path / "run").columns["confidence"] == get_confidences(expected)


def test_stored_tokens_record_the_frame_rate(model, frame_data, tmp_path):
    options = replace(frame_data, store=tmp_path / "store")
    expected = zero_shot(model, replace(options, folder_fps=25), tmp_path / "explicit")
    shutil.rmtree(tmp_path / "clips")
    evaluation = zero_shot(model, replace(options, clips=()), tmp_path / "run")
    assert evaluation.columns["confidence"] == get_confidences(expected)


def test_a_frame_directory_is_read_with_the_stored_file_selection(
    model, siglip, frame_data, tmp_path
):
    expected = zero_shot(model, frame_data, tmp_path / "plain")
    for frame in list((tmp_path / "clips/one").iterdir()):
        frame.rename(frame.with_name(f"rgb_{5 * int(frame.stem)}.png"))
    shutil.copy(GOOD / "frames_png/frame_0001.png", tmp_path / "clips/one/flow_1.png")
    store = extract_frames(siglip, tmp_path, folder_pattern="rgb_*", folder_numbering="any")
    evaluation = zero_shot(model, replace(frame_data, store=store, clips=()), tmp_path / "run")
    assert evaluation.columns["confidence"] == get_confidences(expected)


@pytest.fixture
def other_clips(data, tmp_path):
    """The same names, with different content for the clip "one"."""
    directory = shutil.copytree(tmp_path / "clips", tmp_path / "other")
    shutil.copy(GOOD / "hevc.mp4", directory / "one.mp4")
    return (directory,)


def test_another_file_does_not_replace_stored_tokens(model, data, other_clips, tmp_path):
    options = replace(data, store=tmp_path / "store")
    expected = zero_shot(model, options, tmp_path / "first")
    with pytest.raises(ReelqaError, match=r"other/one\.mp4"):
        zero_shot(model, replace(options, clips=other_clips), tmp_path / "second")
    evaluation = zero_shot(model, replace(options, clips=()), tmp_path / "third")
    assert evaluation.columns["confidence"] == get_confidences(expected)


def test_stored_rows_of_another_file_are_refused(siglip, data, other_clips, tmp_path):
    write_table(data.annotations / "val.csv", create_choice_rows(questions=["who"]))
    options = replace(data, store=extract_frames(siglip, tmp_path))
    assert zero_shot(siglip, options, tmp_path / "first").scores["questions"] == 3
    with pytest.raises(ReelqaError, match=r"other/one\.mp4"):
        zero_shot(siglip, replace(options, clips=other_clips), tmp_path / "second")


def test_a_transcript_of_another_file_is_refused(model, siglip, data, other_clips, tmp_path):
    frames = reelqa.open_store(extract_frames(siglip, tmp_path))["frames"]
    store = tmp_path / "transcripts"
    with (
        write_feature(store, "transcript", {}) as writer,
        PartWriter(writer.destination(Layout.cues(), {})) as part,
    ):
        for clip in CLIPS:
            part.append(cue_rows([(0, 1, "Hello")]))
            part.commit(clip, frames.entry(clip).source)
    options = replace(data, store=store, speech="transcript")
    with pytest.raises(ReelqaError, match=r"other/one\.mp4"):
        zero_shot(model, replace(options, clips=other_clips), tmp_path / "first")
    assert zero_shot(model, options, tmp_path / "second").scores["questions"] == 6


def test_ask_needs_the_subtitles_that_a_run_was_scored_with(model, data, tmp_path):
    subtitles = write_subtitles(data.annotations / "subtitles/one.srt", "The dog left")
    columns = zero_shot(model, data, tmp_path / "run").columns
    arguments = tmp_path / "run", tmp_path / "clips/one.mp4", columns["question"][0], CHOICES
    with pytest.raises(ReelqaError, match="--subtitles"):
        reelqa.ask(*arguments)
    answer = reelqa.ask(*arguments, subtitles=subtitles)
    assert max(answer.probabilities) == pytest.approx(columns["confidence"][0], abs=1e-5)


def test_ask_transcribes_with_the_checkpoint_of_the_run(model, data, tmp_path):
    whisper = {"features": ("transcript",), "transcript_weights": "openai/whisper-tiny"}
    clip = tmp_path / "clips/one.mp4"
    shutil.copy(GOOD / "audio_first.mp4", clip)
    extract([clip], tmp_path / "store", ExtractOptions(workers=0, **whisper))
    write_table(data.annotations / "val.csv", create_choice_rows(["one"], ["Who?"]))
    options = replace(data, store=tmp_path / "store", speech="transcript")
    expected = zero_shot(model, options, tmp_path / "run")
    shutil.rmtree(tmp_path / "store")
    answer = reelqa.ask(tmp_path / "run", clip, "Who?", CHOICES)
    assert [max(answer.probabilities)] == get_confidences(expected)
    with pytest.raises(ReelqaError, match="made the transcript"):
        reelqa.ask(tmp_path / "run", clip, "Who?", CHOICES, weights={"transcript": str(model)})


@pytest.mark.parametrize(
    ("family", "option"),
    [
        ("qwen3", "fps=2"),
        ("qwen3", "max_pixels=1024"),
        ("qwen2_5", "num_frames=4"),
        ("smolvlm", "do_image_splitting=true"),
    ],
)
def test_a_processor_option_without_effect_is_refused(family, option, chat_model, data, tmp_path):
    name = option.partition("=")[0]
    with pytest.raises(ReelqaError, match=name):
        zero_shot(chat_model(family), replace(data, processor_options=(option,)), tmp_path / "run")
    with pytest.raises(ReelqaError, match=name):
        reelqa.ask(
            chat_model(family), CLIP, "Who?", options=AnswerOptions(processor_options=(option,))
        )


@pytest.mark.parametrize(
    ("family", "frames_as", "option"),
    [
        ("qwen3", "images", "max_pixels=1024"),
        ("qwen3", "video", 'size={"shortest_edge": 1024, "longest_edge": 200000}'),
        ("smolvlm", "images", "do_image_splitting=false"),
    ],
)
def test_an_applicable_processor_option_is_accepted(family, frames_as, option, chat_model):
    options = AnswerOptions(frame_count=2, frames_as=frames_as, processor_options=(option,))
    assert reelqa.ask(chat_model(family), CLIP, "Who?", CHOICES, options=options).answer in CHOICES


def test_half_precision_keeps_the_time_between_frames(chat_model, monkeypatch):
    intervals = []
    generate = transformers.GenerationMixin.generate

    def record_interval(self, **arguments):
        intervals.extend(torch.as_tensor(arguments.get("second_per_grid_ts", [])).tolist())
        return generate(self, **arguments)

    monkeypatch.setattr(transformers.GenerationMixin, "generate", record_interval)
    options = AnswerOptions(frame_count=4, precision="bfloat16", max_new_tokens=1)
    ask = partial(reelqa.ask, chat_model("qwen2_5"), CLIP, "Who?", span=(0, 1.7))
    ask(options=options)
    half_precision_intervals = set(intervals)
    intervals.clear()
    ask(options=replace(options, precision="float32"))
    assert half_precision_intervals == set(intervals)
    assert intervals[0] != torch.tensor(intervals[0]).bfloat16().item()
