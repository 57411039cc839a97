"""A generative model's zero-shot run from stored tokens, against one plain `generate` a question.

    python -m benchmarks.zero_shot --annotations DIRECTORY --clips DIRECTORY [--baseline CHECKOUT]

The questions are all those about the first clips of a custom dataset's test split. A run is timed
as a whole, and again without the cost of a one-question run, which loads and checks the model.
A plain call decodes and encodes its clip, with the model already loaded. It costs the same for each
question, so only the first few are timed, and their answers are compared with reelqa's. lmms-eval
is timed too if it is installed.
"""

import argparse
import csv
import importlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import Mock

import numpy as np
import torch
import transformers
from PIL import Image
from transformers.video_utils import VideoMetadata

from benchmarks import zero_shot_calls
from reelqa import accel, datasets
from reelqa.datasets import Question
from reelqa.decode import sample_frames
from reelqa.extract.clips import find_clips
from reelqa.inference import prompts
from reelqa.inference.zero_shot import PredictorSpec, find_predictor
from reelqa.runs.zero_shot_options import AnswerOptions


class Item(NamedTuple):
    question: Question
    video: str

    @property
    def text(self) -> str:
        question = self.question
        template = prompts.GENERATIVE.resolve(None, "choice" if question.choices else "word")
        return prompts.format_question(template, question.text, question.choices)

    @property
    def max_new_tokens(self) -> int:
        return 1 if self.question.choices else 16


def select_items(annotations: Path, clip_directory: Path, question_count: int) -> list[Item]:
    """Whole clips until there are `question_count` distinct questions, in a run's order."""
    paths = find_clips((clip_directory,), False, False)
    items_by_clip: dict[str, dict[tuple[str, ...], Item]] = {}
    for question in datasets.load("custom", annotations, "test"):
        clip_items = items_by_clip.setdefault(question.clip, {})
        clip_items[question.text, *question.choices] = Item(question, paths[question.clip])
    items: list[Item] = []
    for clip_items in items_by_clip.values():
        if len(items) < question_count:
            items += clip_items.values()
    return items


def write_table(directory: Path, items: Sequence[Item]) -> None:
    """The answers are placeholders, since replies are compared and not scored."""
    directory.mkdir()
    choice_columns = [f"choice{index}" for index, _ in enumerate(items[0].question.choices, 1)]
    with (directory / "val.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["clip", "question", "answer", *choice_columns])
        for question, _ in items:
            answer = question.choices[0] if question.choices else "unscored"
            writer.writerow([question.clip, question.text, answer, *question.choices])


def write_inputs(scratch: Path, items: Sequence[Item]) -> None:
    items_by_video = {item.video: item for item in items}
    write_table(scratch / "all", items)
    write_table(scratch / "first", list(items_by_video.values()))
    (scratch / "clips").mkdir()
    for video in items_by_video:
        shutil.copy(video, scratch / "clips")


def load_network(model: PredictorSpec) -> Any:
    return transformers.AutoModelForImageTextToText.from_pretrained(
        model.weights.path,
        dtype=getattr(torch, model.options.precision),
        device_map=accel.default_device(),
    )


def load_plain_transformers(model: PredictorSpec, frame_count: int) -> Callable[[Item], str]:
    """Return a function from a question to the reply, or to the most probable choice."""
    processor: Any = transformers.AutoProcessor.from_pretrained(model.weights.path)
    network = load_network(model)

    def answer(item: Item) -> str:
        samples = list(sample_frames(item.video, count=frame_count))
        seconds = round(samples[0].time_seconds + samples[-1].time_seconds, 3)
        metadata = VideoMetadata(
            total_num_frames=round(1000 * seconds),
            fps=1000,
            duration=seconds,
            frames_indices=[round(1000 * sample.time_seconds) for sample in samples],
        )
        video = {"type": "video", "video": np.stack([sample.rgb for sample in samples])}
        inputs = processor.apply_chat_template(
            [{"role": "user", "content": [video, {"type": "text", "text": item.text}]}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs={"video_metadata": [metadata], "do_sample_frames": False},
        )
        output = network.generate(
            **inputs.to(network.device, network.dtype),
            max_new_tokens=item.max_new_tokens,
            do_sample=False,
            output_logits=True,
            return_dict_in_generate=True,
        )
        choices = item.question.choices
        if not choices:
            reply_ids = output.sequences[0, inputs.input_ids.shape[1] :]
            return processor.decode(reply_ids, skip_special_tokens=True).strip()
        odds = output.logits[0][0].double().softmax(0).cpu().numpy()
        letter_odds = []
        for letter in prompts.LETTERS[: len(choices)]:
            ids = processor.tokenizer([letter, f" {letter}"], add_special_tokens=False).input_ids
            letter_odds.append(odds[list({spelling[-1] for spelling in ids})].sum())
        return choices[np.argmax(letter_odds)]

    return answer


def load_lmms_eval(model: PredictorSpec, frame_count: int) -> Callable[[Item], object]:
    """Its `huggingface` model, given the same frames as images, each as one tile."""
    wrappers = importlib.import_module("lmms_eval.models.chat.huggingface")
    device = str(accel.default_device())
    harness = wrappers.Huggingface(model.weights.path, device=device, device_map=device)
    # Version 0.7.3 falls back on AutoModel, which cannot generate.
    harness._model = load_network(model)
    processor = harness.processor
    processor.image_processor.do_image_splitting = False

    def call_without_empty_media(**arguments: Any) -> Any:
        """Version 0.7.3 always passes `audios`, which transformers no longer takes."""
        return processor(**{name: value for name, value in arguments.items() if value})

    harness.processor = Mock(wraps=processor, side_effect=call_without_empty_media)

    def create_messages(item: Item) -> list[dict[str, Any]]:
        samples = sample_frames(item.video, count=frame_count)
        images = [{"type": "image", "url": Image.fromarray(sample.rgb)} for sample in samples]
        return [{"role": "user", "content": [*images, {"type": "text", "text": item.text}]}]

    def answer(item: Item) -> object:
        harness.task_dict = {"task": {"val": [item]}}
        arguments = (
            item.text,
            create_messages,
            {"max_new_tokens": item.max_new_tokens},
            0,
            "task",
            "val",
        )
        return harness.generate_until([argparse.Namespace(args=arguments)])

    return answer


def time_answers(answer: Callable[[Item], Any], items: Sequence[Item]) -> tuple[float, list[Any]]:
    """Return the seconds for each question, and the answers."""
    start_time = time.perf_counter()
    answers = [answer(item) for item in items]
    return (time.perf_counter() - start_time) / len(items), answers


def read_replies(run_directory: Path) -> list[str]:
    lines = (run_directory / "replies.jsonl").read_text().splitlines()
    return [json.loads(line)["text"] for line in lines if line]


def print_agreement(name: str, replies: Sequence[str], expected: Sequence[str]) -> None:
    differences = [pair for pair in zip(replies, expected, strict=False) if pair[0] != pair[1]]
    equal_count = len(expected) - len(differences)
    print(f"  {equal_count} of {len(expected)} answers equal those of {name}", *differences[:5])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weights", default="HuggingFaceTB/SmolVLM2-256M-Video-Instruct")
    parser.add_argument("--annotations", type=Path, required=True)
    parser.add_argument("--clips", type=Path, required=True)
    parser.add_argument("--baseline", type=Path, help="a checkout of an earlier reelqa")
    parser.add_argument("--questions", type=int, default=90, help="rounded up to whole clips")
    parser.add_argument("--plain", type=int, default=3, help="questions for each plain contender")
    parser.add_argument("--frame-count", type=int, default=4)
    arguments = parser.parse_args()
    frame_count = arguments.frame_count
    model = find_predictor(arguments.weights, AnswerOptions(frame_count=frame_count))
    items = select_items(arguments.annotations, arguments.clips, arguments.questions)

    names = ["reelqa", "baseline"] if arguments.baseline else ["reelqa"]
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        write_inputs(scratch, items)
        if arguments.baseline:  # it runs first, since it may not read a newer store
            command = [sys.executable, zero_shot_calls.__file__, model.weights.source]
            environment = os.environ | {"PYTHONPATH": str(arguments.baseline)}
            subprocess.run(
                [*command, str(frame_count), directory, "baseline"], env=environment, check=True
            )
        zero_shot_calls.time_calls(model.weights.source, frame_count, scratch, "reelqa")
        seconds = {
            name: json.loads((scratch / name / "seconds.json").read_text()) for name in names
        }
        replies = {name: read_replies(scratch / name / "all") for name in names}
        route = json.loads((scratch / "reelqa/all/run.json").read_text())["route"]

    question_seconds = {
        name: (each["all"] - each["one"]) / (len(items) - 1) for name, each in seconds.items()
    }
    plain_items = items[: arguments.plain]
    with accel.tuned_process():
        answer = load_plain_transformers(model, frame_count)
        question_seconds["transformers"], replies["transformers"] = time_answers(
            answer, plain_items
        )
        if importlib.util.find_spec("lmms_eval"):
            answer_by_harness = load_lmms_eval(model, frame_count)
            question_seconds["lmms-eval"], _ = time_answers(answer_by_harness, plain_items)

    clip_count = len({item.video for item in items})
    print(
        f"\n{Path(model.weights.source).name} in {model.options.precision}: {len(items)} questions "
        f"about {clip_count} clips of {frame_count} frames; {route}"
    )
    for name, call_seconds in seconds.items():
        calls = ", ".join(f"{call} {value:.1f} s" for call, value in call_seconds.items())
        print(f"  Whole runs of {name}: {calls}")
    for name, value in question_seconds.items():
        ratio = value / question_seconds["reelqa"]
        print(f"  {name:<14}{value:8.4f} s a question, {ratio:.1f}x the time of reelqa")
    for name, expected in replies.items():
        if name != "reelqa":
            print_agreement(name, replies["reelqa"], expected)


if __name__ == "__main__":
    main()
