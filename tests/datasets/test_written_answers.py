"""`score` on reference answers that are rewritten as a generative model writes them."""

import lzma
from itertools import cycle
from string import ascii_uppercase

import pytest
from num2words import num2words

from reelqa.datasets import DatasetOptions, open_dataset
from reelqa.evaluation.prediction_files import score_file
from tests.datasets.helpers import write_json

SPLITS = [
    ("tvqa-plus", "tvqa_plus", "val"),
    ("tgif-action", "tgif_qa", "test"),
    ("tgif-transition", "tgif_qa", "test"),
    ("tgif-frameqa", "tgif_qa", "test"),
    ("msvd-qa", "msvd_qa", "test"),
    ("msrvtt-qa", "msrvtt_qa", "val"),
    ("egovqa", "egovqa", "test"),
    ("youtube2text-qa", "youtube2text_qa", "test"),
    ("nextqa", "nextqa", "test"),
    ("intentqa", "intentqa", "val"),
    ("activitynet-qa", "activitynet_qa", "test"),
    ("video-mme", "video_mme", "test"),
    ("longvideobench", "longvideobench", "val"),
    ("custom", "daquar", "test"),
]
CHOICE_TEMPLATES = [
    "{letter}.",
    "({lower})",
    "{letter}. {text}",
    "The best answer is **{letter}**.",
    "<think>Is it {other}?</think>\n\\boxed{{{letter}}}",
    "Answer: {other}\nThat is not so.\nAnswer: {letter}",
    "<answer>{letter}) {text}</answer>",
]
# Each of these compiles a pattern for its question's choices, so few questions get them.
PROSE_TEMPLATES = [
    "Option {other} does not fit. Option {letter} is correct.",
    "{letter}, not {other}",
]
OPEN_TEMPLATES = ["{}.", "The {}.", "Answer: {}", "<think>Hm.</think>\n**{}**", "It is {}!"]
DIGITS = {num2words(number): str(number) for number in range(21)}


def write_choice(question, index, template):
    letter = ascii_uppercase[index]
    other = ascii_uppercase[(index + 1) % len(question.choices)]
    text = question.choices[index]
    return template.format(letter=letter, lower=letter.lower(), other=other, text=text)


def write_open_answer(answer, template):
    if answer in ("yes", "no"):
        return {"yes": "Yes, they are.", "no": "No, it is not."}[answer]
    respelled = num2words(answer) if answer.isdecimal() else DIGITS.get(answer, answer)
    return template.format(respelled.replace("_", " ").capitalize())


def select_wrong_answer(answer):
    if answer in ("yes", "no"):
        return "no" if answer == "yes" else "yes"
    if answer.isdecimal() or answer in DIGITS:
        return str(int(DIGITS.get(answer, answer)) + 1)
    return f"1{answer}" if answer[0].isdigit() else f"toy {answer}"


def write_replies(questions, is_correct):
    if not questions[0].choices:
        answers = [q.answer if is_correct else select_wrong_answer(q.answer) for q in questions]
        return map(write_open_answer, answers, cycle(OPEN_TEMPLATES))
    indices = [(q.answer - (not is_correct)) % len(q.choices) for q in questions]
    return map(write_choice, questions, indices, cycle(CHOICE_TEMPLATES * 10 + PROSE_TEMPLATES))


def score_replies(options, split, questions, replies, directory):
    predictions = {q.id: reply for q, reply in zip(questions, replies, strict=True)}
    return score_file(write_json(directory / "replies/all.json", predictions), options, split)


def assert_only_correct_replies_score(options, split, directory):
    questions = open_dataset(options).load(split)
    for is_correct in (True, False):
        replies = write_replies(questions, is_correct)
        scores = score_replies(options, split, questions, replies, directory)
        assert scores["accuracy"] == is_correct
        assert not any("parsed" in name for name in scores["adjustments"])


@pytest.mark.parametrize(("dataset", "directory", "split"), SPLITS)
@pytest.mark.slow
def test_only_correct_replies_score(dataset, directory, split, shared, tmp_path):
    options = DatasetOptions(dataset=dataset, annotations=shared / "data" / directory)
    assert_only_correct_replies_score(options, split, tmp_path)


def test_only_correct_replies_score_on_tvqa(shared, tmp_path):
    with lzma.open(shared / "data/tvqa/tvqa_val.jsonl.xz") as file:
        (tmp_path / "tvqa_val.jsonl").write_bytes(b"".join(file.readlines(500_000)))
    assert_only_correct_replies_score(
        DatasetOptions(dataset="tvqa", annotations=tmp_path), "val", tmp_path
    )


def test_only_correct_replies_score_on_vqa(tmp_path):
    answers = ["yes", "no", "2", "red", "fire hydrant"]
    questions = [{"question_id": n, "image_id": n, "question": "What?"} for n in range(5)]
    annotations = [
        {"question_id": n, "multiple_choice_answer": answer, "answer_type": "other"}
        | {"answers": [{"answer": answer}] * 10}
        for n, answer in enumerate(answers)
    ]
    content = {"data_subtype": "val2014", "questions": questions}
    write_json(tmp_path / "OpenEnded_mscoco_val2014_questions.json", content)
    write_json(tmp_path / "mscoco_val2014_annotations.json", {"annotations": annotations})
    assert_only_correct_replies_score(
        DatasetOptions(dataset="vqa-v1", annotations=tmp_path), "val", tmp_path
    )


def test_written_counts_have_no_error(shared, tmp_path):
    options = DatasetOptions(dataset="tgif-count", annotations=shared / "data/tgif_qa")
    questions = open_dataset(options).load("test")
    replies = [f"{num2words(question.answer).capitalize()} times." for question in questions]
    assert score_replies(options, "test", questions, replies, tmp_path)["mse"] == 0


def test_reply_without_an_answer_is_counted_as_wrong(tmp_path):
    rows = [
        {"clip": clip, "question": "Q?", "choices": ["x", "y"], "answer": "x"} for clip in "abcd"
    ]
    write_json(tmp_path / "test.json", rows)
    options = DatasetOptions(dataset="custom", annotations=tmp_path)
    questions = open_dataset(options).load("test")
    scores = score_replies(options, "test", questions, ["A", "A", "A", "Who knows?"], tmp_path)
    assert (scores["accuracy"], list(scores["adjustments"].values())) == (0.75, [1])


def test_score_has_the_majority_baseline(tmp_path):
    rows = [{"clip": c, "question": "Q?", "answer": "yes" if c == "a" else "no"} for c in "abcd"]
    write_json(tmp_path / "test.json", rows)
    options = DatasetOptions(dataset="custom", annotations=tmp_path)
    questions = open_dataset(options).load("test")
    scores = score_replies(options, "test", questions, ["Yes."] * 4, tmp_path)
    assert scores["majority_baseline"]["accuracy"] == 0.75
