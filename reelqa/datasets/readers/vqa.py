"""VQA v1 and v2 (open-ended, real images), Visual Genome's questions, and Visual7W telling."""

import json
import logging
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import ClassVar

from reelqa.datasets.file_dataset import FileDataset, FileNames
from reelqa.datasets.file_search import find_file, get_series_key, require_companion_file
from reelqa.datasets.options import DatasetOptions
from reelqa.datasets.question import SPLITS, Question, shuffle_choices
from reelqa.datasets.rows import Record
from reelqa.datasets.submissions import Submission, SubmissionContent
from reelqa.datasets.vqa_accuracy import compute_vqa_accuracy
from reelqa.util.errors import ReelqaError

logger = logging.getLogger(__name__)

_SUBSETS = {"train": "train2014", "val": "val2014", "test": "test2015"}
# Visual Genome answers "On the grass." where VQA answers "grass". MCB drops these words.
_STOP_WORDS = {
    *("a", "the", "it", "is", "on", "in", "inside", "at", "with"),
    *("near", "behind", "front", "of", "next", "to"),
}


_Annotation = tuple[str, tuple[str, ...], tuple[str]]
"""The most frequent answer, all ten answers, and the answer type as a group."""


class _ResultsSubmission(Submission):
    def write(self, path: Path, content: SubmissionContent) -> None:
        answers = content.predictions["test"].items()
        rows = [{"question_id": int(number), "answer": word} for number, word in answers]
        path.write_text(json.dumps(rows))

    def is_submission_file(self, path: Path) -> bool:
        return all(row.keys() == {"question_id", "answer"} for row in json.loads(path.read_bytes()))


def _get_file_names(prefix: str) -> dict[str, tuple[str, ...]]:
    pattern = prefix + "OpenEnded_mscoco_{}_questions.json"
    files: dict[str, tuple[str, ...]] = {
        split: (pattern.format(subset),) for split, subset in _SUBSETS.items()
    }
    files["test"] += (pattern.format("test-dev2015"),)
    return files


class _ImageQuestions(FileDataset):
    family = "vqa"
    words = "vqa"
    max_answers = 3000

    def _read_document(self, path: Path) -> Record:
        return Record.from_file(path, self.options.encoding)


class VQAv1(_ImageQuestions):
    files: ClassVar[FileNames] = _get_file_names("")
    reads_shards = True
    submission = _ResultsSubmission()

    def read_file(self, path: Path, split: str = "") -> Iterator[Question]:
        return self._read_shards(path, split) if get_series_key(path) else self._read_json(path)

    def _read_shards(self, path: Path, split: str) -> Iterator[Question]:
        """The Hub's release has each annotation in its question's row."""
        for record in self.records(path):
            annotation = _parse_annotation(record) if record.fields.get("answers") else None
            yield _create_question(record, _SUBSETS[split or "val"], annotation)

    def _read_json(self, path: Path) -> Iterator[Question]:
        document = self._read_document(path)
        subset = document.text("data_subtype").replace("-dev", "")
        is_test = subset.startswith("test")
        annotations = {} if is_test else self._read_annotations(path)
        for record in document.iter_children("questions"):
            question_id = record.integer("question_id")
            if not is_test and question_id not in annotations:
                raise record.error("question_id", f"{question_id} has no annotation")
            yield _create_question(record, subset, annotations.get(question_id))

    def _read_annotations(self, path: Path) -> dict[int, _Annotation]:
        name = re.sub(r"(?i)OpenEnded_(.*)_questions\.json.*", r"\1_annotations.json", path.name)
        file = find_file(path.parent, [name]) or find_file(path.parent.parent, [name])
        if not file:
            raise ReelqaError(f"{path} needs its answers, {name}, in the same directory")
        return {
            record.integer("question_id"): _parse_annotation(record)
            for record in self._read_document(file).iter_children("annotations")
        }

    def answer_key(self, text: str) -> str:
        return text  # the evaluator normalises only if annotators disagree; see `credit`

    def credit(self, question: Question, answer: str) -> float:
        return compute_vqa_accuracy(answer, question.answers)

    def extra_questions(self, folder: Path, answers: Collection[str]) -> list[Question]:
        """Return Visual Genome's questions with one-word answers, except on evaluation images."""
        evaluation_splits = [split for split in self.splits() if split != "train"]
        evaluation_clips = {
            question.clip for split in evaluation_splits for question in self.load(split)
        }
        extra = VisualGenome(DatasetOptions(dataset="visual-genome", annotations=folder))
        candidates = extra.load("train")
        one_word_answers = {answer for answer in answers if " " not in answer}
        usable = [question for question in candidates if question.answer in one_word_answers]
        selected = [
            question for question in usable if evaluation_clips.isdisjoint(question.aliases)
        ]
        logger.info(
            f"Adding {len(selected):,} of Visual Genome's {len(candidates):,} questions; "
            f"{len(usable) - len(selected):,} more are about validation or test images"
        )
        return selected


def _create_question(record: Record, subset: str, annotation: _Annotation | None) -> Question:
    question_id = str(record.integer("question_id"))
    image = f"COCO_{subset}_{record.integer('image_id'):012}"
    answer, answers, groups = annotation or (None, (), ())
    text = record.text("question")
    return Question(question_id, image, text, answer=answer, answers=answers, groups=groups)


def _parse_annotation(record: Record) -> _Annotation:
    answer = record.text("multiple_choice_answer", blank=True)
    return answer, record.get_texts_by_key("answers", "answer"), (record.text("answer_type"),)


class VQAv2(VQAv1):
    files: ClassVar[FileNames] = _get_file_names("v2_")


class VisualGenome(_ImageQuestions):
    files: ClassVar[FileNames] = {"train": ("question_answers.json",)}

    def read_file(self, path: Path, split: str = "") -> Iterator[Question]:
        coco_names = self._read_coco_names(path)
        for image in self.records(path):
            for record in image.iter_children("qas"):
                words = re.sub("[.!]", " ", record.text("answer", blank=True).lower()).split()
                number = record.integer("image_id")
                yield Question(
                    id=f"vg{record.integer('qa_id')}",
                    clip=str(number),
                    text=record.text("question", blank=True),
                    answer=" ".join(word for word in words if word not in _STOP_WORDS),
                    aliases=coco_names.get(number, ()),
                )

    def _read_coco_names(self, path: Path) -> dict[int, tuple[str, ...]]:
        """Map image ids to COCO names, which identify the images of VQA's evaluation splits."""
        names = {}
        for image in self.records(require_companion_file(path, "image_data.json")):
            if image.has("coco_id"):
                number = image.integer("image_id" if image.has("image_id") else "id")
                coco_id = image.integer("coco_id")
                names[number] = tuple(f"COCO_{name}_{coco_id:012}" for name in _SUBSETS.values())
        return names


class Visual7W(_ImageQuestions):
    files: ClassVar[FileNames] = dict.fromkeys(SPLITS, ("dataset_v7w_telling.json", "dataset.json"))

    def read_file(self, path: Path, split: str = "") -> Iterator[Question]:
        document = self._read_document(path)
        if document.has("boxes"):  # both tasks download as dataset.json
            raise ReelqaError(f"{path} is Visual7W's pointing task; reelqa reads its telling task")
        for image in document.iter_children("images"):
            if split and image.text("split") != split:
                continue
            for record in image.iter_children("qa_pairs"):
                number = record.integer("qa_id")
                answer = record.text("answer")
                choices = shuffle_choices([answer, *record.get_texts("multiple_choices")], number)
                yield Question(
                    id=str(number),
                    clip=f"v7w_{image.integer('image_id')}",
                    text=record.text("question"),
                    choices=choices,
                    answer=choices.index(answer),
                    groups=(record.text("type"),),
                    aliases=(str(image.integer("image_id")),),  # the image's name in Visual Genome
                )
