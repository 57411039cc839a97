"""What a model is shown under each benchmark's protocol. The indices are worked out by hand."""

import json
import shutil

import av
import numpy as np
import pytest
from PIL import Image

from reelqa.datasets import DatasetOptions, open_dataset
from reelqa.datasets.readers.mvbench import MLVU, MVBench
from reelqa.datasets.reply_parser import parse_choice
from reelqa.experiments.zero_shot import (
    ServerOptions,
    ZeroShotOptions,
    evaluate_zero_shot,
    zero_shot,
)
from reelqa.runs.run import Run
from reelqa.util.errors import ReelqaError
from tests.inference.mock_server import run_mock_server

FRAME_COUNT = 100
FPS = 10


def create_frame(index):
    return np.full((16, 16, 3), 2 * index + 20, np.uint8)


def list_prompt_parts(request):
    """Each text, and each frame's index."""
    return [
        part if isinstance(part, str) else round((part.mean() - 20) / 2) for part in request.parts
    ]


def write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content))


@pytest.fixture
def server():
    with run_mock_server() as mock_server:
        yield mock_server


@pytest.fixture
def run_benchmark(server, tmp_path):
    (tmp_path / "clips").mkdir()
    with av.open(tmp_path / "clips/v.mp4", "w") as container:
        stream = container.add_stream("libx264rgb", FPS, {"crf": "0"}, width=16, height=16)
        stream.codec_context.pix_fmt = "rgb24"
        for index in range(FRAME_COUNT):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(create_frame(index), "rgb24")))
        container.mux(stream.encode())

    def run(dataset, split="test", **changes):
        paths = {"annotations": tmp_path / "qa", "clips": (tmp_path / "clips",)}
        options = ZeroShotOptions(dataset=dataset, frame_count=4, **paths, **changes)
        server_options = ServerOptions(base_url=server.url)
        return zero_shot("vlm", options, tmp_path / "run", split, server=server_options)

    return run


@pytest.fixture
def video_mme(tmp_path):
    groups = dict.fromkeys(("duration", "domain", "sub_category", "task_type"), "x")
    options = ["A. Red.", "B. Blue.", "C. Green.", "D. Grey."]
    row = {"question_id": "1", "videoID": "v", "question": "Which?", "options": options}
    write_json(tmp_path / "qa/videomme.json", [row | groups | {"answer": "B"}])
    (tmp_path / "qa/subtitle").mkdir()
    (tmp_path / "qa/subtitle/v.srt").write_text(
        "1\n00:00:01,000 --> 00:00:03,300\nends at a frame\n\n"
        "2\n00:00:03,300 --> 00:00:07,000\ncovers two\n\n"
        "3\n00:00:08,000 --> 00:00:09,000\nbetween\n\n"
        "4\n00:00:09,500 --> 00:00:11,000\nlast\n"
    )


def test_video_mme_shows_no_subtitles_by_default(server, run_benchmark, video_mme):
    result = run_benchmark("video-mme")
    *frames, text = list_prompt_parts(server.requests[0])
    assert frames == [0, 33, 66, 99]
    assert text.startswith("Select the best answer")
    assert text.endswith("\nWhich?\nA. Red.\nB. Blue.\nC. Green.\nD. Grey.\nThe best answer is:")
    assert result.scores["protocol"] == {"name": "Video-MME", "departures": []}


def test_video_mme_shows_the_sampled_frames_subtitles(server, run_benchmark, video_mme):
    result = run_benchmark("video-mme", speech="subtitles")
    assert "listed below: \ncovers two\nlast\nSelect" in server.requests[0].text
    assert result.scores["protocol"]["departures"] == []


def test_departures_are_recorded(run_benchmark, video_mme, tmp_path):
    result = run_benchmark("video-mme", rotate=True, prompt="{question} {choices}")
    assert result.scores["protocol"]["departures"] == ["another prompt", "rotated choices"]
    assert "modified protocol" in Run.open(tmp_path / "run").record.label


def test_finished_run_is_scored_without_its_clips(server, run_benchmark, video_mme, tmp_path):
    scores = run_benchmark("video-mme", speech="subtitles").scores
    shutil.rmtree(tmp_path / "clips")
    assert evaluate_zero_shot(tmp_path / "run", "test").scores == scores


def test_run_that_predates_protocols_resumes_without_one(
    server, run_benchmark, video_mme, tmp_path
):
    run_benchmark("video-mme", protocol="none")
    *frames, text = list_prompt_parts(server.requests[0])
    assert frames == [12, 37, 62, 87]
    assert "between" in text
    record = json.loads((tmp_path / "run/run.json").read_text())
    del record["options"]["protocol"]
    write_json(tmp_path / "run/run.json", record)
    assert run_benchmark("video-mme").scores["protocol"]["departures"]
    assert len(server.requests) == 1
    with pytest.raises(ReelqaError, match="protocol"):
        run_benchmark("video-mme", protocol="published")


def test_longvideobench_interleaves_subtitles(server, run_benchmark, tmp_path):
    row = {"id": "1", "video_path": "v.mp4", "question": "Which?", "candidates": ["a", "b"]}
    row |= {"subtitle_path": "v.json", "starting_timestamp_for_subtitles": 100, "duration": 9.5}
    write_json(tmp_path / "qa/lvb_val.json", [row | {"correct_choice": 1}])
    cues = {"before": (97, 101), "between": (101, 102), "short": (102.5, 102.6), "end": (106, 109)}
    items = [{"timestamp": times, "text": text} for text, times in cues.items()]
    write_json(tmp_path / "qa/subtitles/v.json", items)
    assert run_benchmark("longvideobench", "val").scores["accuracy"] == 1
    *parts, text = list_prompt_parts(server.requests[0])
    assert parts == ["\nbefore\n", 0, 23, "\nshort\n", 46, 69, "\nend\n"]
    assert text.startswith("Question: Which?\nA. a\nB. b\n")


@pytest.fixture
def mvbench(tmp_path):
    row = {"video": "v.mp4", "question": "Which?", "candidates": ["a", "b"], "answer": "b"}
    for name in MVBench.files["test"]:
        fields = {"question": name, "start": 2, "end": 6}
        if name == "episodic_reasoning.json":
            fields["video"] = "episode"
        write_json(tmp_path / "qa/json" / name, [row | fields])


def test_mvbench_samples_each_tasks_span(server, run_benchmark, mvbench, tmp_path):
    root = tmp_path / "clips"
    for name in {q.clip for q in load_questions("mvbench", tmp_path / "qa")}:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        if not name.endswith("episode"):
            shutil.copy(root / "v.mp4", root / f"{name}.mp4")
    (root / "v.mp4").unlink()
    directory = root / "tvqa/frames_fps3_hq/episode"
    directory.mkdir()
    for index in range(30):
        Image.fromarray(create_frame(index)).save(directory / f"{index + 1:05d}.png")
    result = run_benchmark("mvbench", relative_names=True)
    assert len(result.scores["groups"]) == 20
    indices = {
        request.text.split("\n")[1]: list_prompt_parts(request)[:-1] for request in server.requests
    }
    assert indices["Question: action_sequence.json"] == [25, 35, 45, 55]
    assert indices["Question: moving_count.json"] == [12, 37, 62, 86]
    assert indices["Question: episodic_reasoning.json"] == [6, 9, 12, 15]
    assert server.requests[0].text.endswith("Options:\n(A) a\n(B) b\nOnly give the best option.")


def load_questions(dataset, annotations, split="test"):
    return open_dataset(DatasetOptions(dataset=dataset, annotations=annotations)).load(split)


def test_mvbench_needs_every_task(mvbench, tmp_path):
    (tmp_path / "qa/json/moving_count.json").unlink()
    with pytest.raises(ReelqaError, match=r"moving_count\.json"):
        load_questions("mvbench", tmp_path / "qa")


def test_mvbench_clip_that_is_already_cut_has_no_span(mvbench, tmp_path):
    row = {"video": "v_2_6.5.mp4", "question": "?", "candidates": ["a", "b"], "answer": "b"}
    write_json(tmp_path / "qa/json/action_sequence.json", [row | {"start": 2, "end": 6.5}])
    assert load_questions("mvbench", tmp_path / "qa")[0].span is None


def test_mlvu_averages_its_tasks(run_benchmark, tmp_path):
    for index, name in enumerate(MLVU.files["val"]):
        row = {"video": "v.mp4", "candidates": ["a", "b", ""], "question_type": name}
        answers = ["a"] if index else ["b", "b", "b", "no choice"]
        rows = [row | {"question": f"{name} {n}", "answer": a} for n, a in enumerate(answers)]
        write_json(tmp_path / "qa" / name, rows)
    scores = run_benchmark("mlvu", "val").scores
    assert (scores["accuracy"], scores["group_mean_accuracy"]) == pytest.approx((3 / 9, 1 / 7))
    assert [n for cause, n in scores["adjustments"].items() if "left out" in cause] == [1]


def test_egoschema_val_is_the_answered_subset(tmp_path):
    options = {f"option {index}": f"C acts {index}." for index in range(5)}
    rows = [{"q_uid": clip, "question": "Why?", **options} for clip in ("u", "v")]
    write_json(tmp_path / "questions.json", rows)
    write_json(tmp_path / "subset_answers.json", {"v": 3})
    (question,) = load_questions("egoschema", tmp_path, "val")
    assert (question.clip, question.choices[question.answer]) == ("v", "C acts 3.")
    assert [question.answer for question in load_questions("egoschema", tmp_path)] == [None, None]


@pytest.mark.parametrize(
    ("dataset", "file", "question", "answer", "reply"),
    [
        ("tempcompass", "multi-choice", "How?\nA. up\nB. down", "B. down", "B"),
        ("tempcompass-yes-no", "yes_no", "Is it up?", "no", "No, it is not."),
        (
            "tempcompass-caption-matching",
            "caption_matching",
            "Which?\nOption 1: Up.\nOption 2: Down.",
            "Option 2: Down.",
            "Option 2",
        ),
    ],
)
def test_tempcompass_questions_are_shown_as_written(
    server, run_benchmark, tmp_path, dataset, file, question, answer, reply
):
    rows = {"v": {"direction": [{"question": question, "answer": answer}]}}
    write_json(tmp_path / f"qa/questions/{file}.json", rows)
    server.respond = lambda request: reply
    assert run_benchmark(dataset).scores["groups"]["direction"]["accuracy"] == 1
    assert server.requests[0].text.startswith(f"{question}\nPlease ")


@pytest.mark.parametrize(
    ("labels", "reply", "expected"),
    [
        (("Option 1", "Option 2"), "1.", 0),
        (("Option 1", "Option 2"), "The best is Option 2: 1 dog runs.", 1),
        (("Option 1", "Option 2"), "1 dog runs.", 1),
        (("Option 1", "Option 2"), "Option 1 or Option 2", None),
        (("Caption A", "Caption B"), "Caption A: A cat sits.", 0),
        (("Sentence A", "Sentence B"), "B", 1),
    ],
)
def test_reply_may_name_a_choices_own_label(labels, reply, expected):
    choices = [f"{labels[0]}: A cat sits.", f"{labels[1]}: 1 dog runs."]
    assert parse_choice(reply, choices) == expected
