"""MVBench and MLVU. Both have a file for each task, whose rows give the answer as text."""

import re
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from reelqa.datasets.clip_names import remove_extension
from reelqa.datasets.file_dataset import FileDataset, FileNames
from reelqa.datasets.protocols import BenchmarkProtocol, select_midpoint_frames
from reelqa.datasets.question import Question
from reelqa.datasets.rows import Record
from reelqa.datasets.text_files import get_stem
from reelqa.util.errors import ReelqaError, format_truncated_list

_PROMPT = "Question: {question}\nOptions:\n{bracketed_choices}\nOnly give the best option."
_MVBENCH_INSTRUCTION = (
    "Carefully watch the video and pay attention to the cause and sequence of events, the detail "
    "and movement of objects, and the action and pose of persons. Based on your observations, "
    "select the best option that accurately addresses the question.\n"
)
_MVBENCH_TASKS_BY_DIRECTORY = {
    "star/Charades_v1_480": "action_sequence action_prediction object_interaction",
    "clevrer/video_validation": "object_existence moving_direction moving_count moving_attribute "
    "counterfactual_inference",
    "perception/videos": "object_shuffle action_count state_change character_order",
    "ssv2_video": "action_antonym",
    "Moments_in_Time_Raw/videos": "fine_grained_action",
    "FunQA_test/test": "unexpected_action",
    "sta/sta_video": "action_localization",
    "scene_qa/video": "scene_transition",
    "nturgbd": "fine_grained_pose",
    "vlnqa": "egocentric_navigation",
    "tvqa/frames_fps3_hq": "episodic_reasoning",
}
_MVBENCH_DIRECTORIES = {
    task: directory
    for directory, tasks in _MVBENCH_TASKS_BY_DIRECTORY.items()
    for task in tasks.split()
}
_MVBENCH_SPAN_TASKS = (
    *("action_sequence", "action_prediction", "object_interaction"),
    *("action_localization", "episodic_reasoning"),
)
_CUT_CLIP_SUFFIX = re.compile(r"(_[0-9]+(\.[0-9]+)?){2}$")
_MLVU_FILES = (
    *("1_plotQA.json", "2_needle.json", "3_ego.json", "4_count.json", "5_order.json"),
    *("6_anomaly_reco.json", "7_topic_reasoning.json"),
)


class _TaskFileDataset(FileDataset):
    """A split consists of all its `files`, since a score on some of them is not comparable."""

    def find_files(self) -> dict[str, Path]:
        paths = {
            split: self.file_index.find_all_files(names) for split, names in self.files.items()
        }
        return {split: split_paths[0] for split, split_paths in paths.items() if split_paths}

    def read(self, split: str) -> Iterable[Question]:
        paths = {name: self.file_index.find_file([name]) for name in self.files[split]}
        if missing_names := [name for name, path in paths.items() if path is None]:
            listed = format_truncated_list(missing_names)
            raise ReelqaError(f"{self.folder} lacks the task files {listed} of {self.name}")
        return [question for path in paths.values() if path for question in self.read_file(path)]

    def parse(self, record: Record) -> Question:
        """Some released choices and questions are blank. Of equal choices, the last is correct."""
        choices = record.get_texts("candidates")
        indices = {choice: index for index, choice in enumerate(choices)}
        answer = (
            indices.get(record.text("answer", blank=True)) if "answer" in record.fields else None
        )
        clip = remove_extension(record.text("video"))
        return Question("", clip, record.text("question", blank=True), choices, answer)


class MVBench(_TaskFileDataset):
    files: ClassVar[FileNames] = {"test": tuple(f"{task}.json" for task in _MVBENCH_DIRECTORIES)}

    def get_protocol(self) -> BenchmarkProtocol:
        prompt = _MVBENCH_INSTRUCTION + _PROMPT
        return BenchmarkProtocol(
            name="MVBench", prompt=prompt, select_frames=select_midpoint_frames
        )

    def parse(self, record: Record) -> Question:
        question = super().parse(record)
        if question.answer is None:
            raise record.error("answer", f"{record.text('answer')!r} is not among the candidates")
        task = get_stem(record.path)
        span = None
        # Another release has clips that are already cut, and named VIDEO_START_END.
        if task in _MVBENCH_SPAN_TASKS and not _CUT_CLIP_SUFFIX.search(question.clip):
            span = record.seconds("start"), record.seconds("end")
        clip = f"{_MVBENCH_DIRECTORIES[task]}/{question.clip}"
        return replace(
            question, clip=clip, span=span, groups=(task,), aliases=(f"data0613/{clip}",)
        )


class MLVU(_TaskFileDataset):
    """The multiple-choice tasks. The dev set is the val split."""

    files: ClassVar[FileNames] = {"val": _MLVU_FILES, "test": ("test_question.json",)}
    averages_groups = True

    def get_protocol(self) -> BenchmarkProtocol:
        return BenchmarkProtocol(name="MLVU", prompt=_PROMPT)

    def parse(self, record: Record) -> Question:
        question_id = record.optional_text("question_id")
        groups = (record.text("question_type"),)
        return replace(super().parse(record), id=question_id, groups=groups)

    def read(self, split: str) -> Iterable[Question]:
        questions = list(super().read(split))
        return [q for q in questions if q.answer is not None or split == "test"]

    def notes(self, split: str) -> dict[str, int]:
        omitted_count = len(list(super().read(split))) - len(self.own_questions(split))
        omitted = {"more were left out, since their answer is none of their choices": omitted_count}
        return super().notes(split) | (omitted if omitted_count else {})
