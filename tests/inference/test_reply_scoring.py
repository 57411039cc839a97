"""How a generative model's replies become a score."""

import shutil
from dataclasses import replace

import pytest

import reelqa
from reelqa import ReelqaError
from reelqa.cli import main
from reelqa.experiments.zero_shot import AnswerOptions, zero_shot
from tests.features import tiny
from tests.inference.conftest import CHOICES, GOOD, create_choice_rows, write_table

CLIP = GOOD / "whole_seconds.mp4"
SWITCHABLE_THINKING = (
    "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
)


@pytest.fixture
def blind(data):
    return replace(data, blind=True, frame_count=None)


def copy_with_template_suffix(model, suffix, directory):
    shutil.copytree(model, directory)
    with (directory / "chat_template.jinja").open("a") as file:
        file.write(suffix)
    return directory


def count_adjustments(evaluation, keyword):
    adjustments = evaluation.scores["adjustments"]
    return sum(count for description, count in adjustments.items() if keyword in description)


def test_reply_scoring_reads_the_final_choice(model, blind, script_replies, tmp_path):
    indices_by_reply = {
        "Option B, a dog, does not fit. The answer is A.": 0,
        "Answer: C\nOn a second look that is not so.\nAnswer: B": 1,
        "<answer>C</answer>": 2,
        "\\boxed{B}": 1,
        "The answer is A since it purrs.": 0,
        "Option B is correct.": 1,
        "The correct answer is c.": 2,
        "(c)": 2,
        "<think>The answer is A. No.</think>B": 1,
    }
    replies = list(indices_by_reply)
    questions = [f"#{index}" for index in range(len(replies))]
    write_table(blind.annotations / "val.csv", create_choice_rows(["one"], questions))
    script_replies(model, lambda prompt: replies[int(prompt.partition("#")[2][0])])
    options = replace(blind, scoring="reply", max_new_tokens=80)
    evaluation = zero_shot(model, options, tmp_path / "run")
    assert evaluation.columns["prediction"] == list(indices_by_reply.values())


@pytest.mark.parametrize(
    ("reply", "answer"),
    [("Yes, they are.", "yes"), ("Two.", "2"), ("<think>A cat?</think>\nA dog.", "dog")],
)
def test_an_open_reply_is_parsed_before_the_metric(
    reply, answer, model, blind, script_replies, tmp_path
):
    rows = [{"clip": "one", "question": "What?", "answer": word} for word in (answer, "other")]
    write_table(blind.annotations / "val.csv", rows)
    script_replies(model, lambda prompt: reply)
    evaluation = zero_shot(model, replace(blind, max_new_tokens=40), tmp_path / "run")
    assert evaluation.columns["marks"][""] == [1, 0]


def test_letter_scoring_disables_thinking(chat_model, data, script_replies, tmp_path):
    model = copy_with_template_suffix(chat_model("qwen3"), SWITCHABLE_THINKING, tmp_path / "model")
    script_replies(model, lambda prompt: "B" if prompt.endswith("</think>") else "Also")
    assert zero_shot(model, data, tmp_path / "run").scores["accuracy"] == 1


def test_reasoning_opened_by_the_template_is_no_answer(model, script_replies, tmp_path):
    model = copy_with_template_suffix(model, "<think>", tmp_path / "model")
    script_replies(model, lambda prompt: "B. No, wait, not that one.</think>C")
    options = AnswerOptions(blind=True, scoring="reply", max_new_tokens=60)
    assert reelqa.ask(model, CLIP, "Who?", CHOICES, options=options).answer == CHOICES[2]
    with pytest.raises(ReelqaError, match="--max-new-tokens"):
        reelqa.ask(model, CLIP, "Who?", CHOICES, options=replace(options, max_new_tokens=2))


def test_ask_refuses_improbable_letters(model, script_replies):
    script_replies(model, lambda prompt: "<think>")
    with pytest.raises(ReelqaError, match="--scoring reply"):
        reelqa.ask(model, CLIP, "Who?", CHOICES, options=AnswerOptions(blind=True))


def test_a_run_stops_early_on_improbable_letters(model, blind, script_replies, tmp_path):
    rows = [
        row for index in range(40) for row in create_choice_rows([f"c{index}"], [f"Who {index}?"])
    ]
    write_table(blind.annotations / "val.csv", rows)
    script_replies(model, lambda prompt: "so B")
    with pytest.raises(ReelqaError, match="--scoring reply"):
        zero_shot(model, blind, tmp_path / "run")
    script_replies(model, lambda prompt: "B")
    evaluation = zero_shot(model, replace(blind, scoring="reply"), tmp_path / "run")
    assert evaluation.scores["accuracy"] == 1


def test_a_few_improbable_letters_are_counted(model, blind, script_replies, tmp_path):
    write_table(
        blind.annotations / "val.csv", create_choice_rows(["one"], ["Who?", "Why?", "When?"])
    )
    script_replies(model, lambda prompt: "so" if "Who?" in prompt else "B")
    assert count_adjustments(zero_shot(model, blind, tmp_path / "run"), "letters") == 1


def test_ask_does_not_label_choices_twice(model, script_replies):
    prompts = script_replies(model, lambda prompt: "A")
    options = AnswerOptions(blind=True, rotate=True)
    reelqa.ask(model, CLIP, "Which?", ["A. green", "B. red"], options=options)
    assert "Which?\nA. red\nB. green\n" in prompts[-1]


def test_a_rotated_run_does_not_label_choices_twice(model, blind, script_replies, tmp_path):
    choices = {"choice1": "A. green", "choice2": "B. red", "answer": "B"}
    write_table(blind.annotations / "val.csv", [{"clip": "one", "question": "Which?", **choices}])
    prompts = script_replies(model, lambda prompt: "A")
    zero_shot(model, replace(blind, rotate=True), tmp_path / "run")
    assert "Which?\nA. red\nB. green\n" in prompts[-1]


def assert_ties_ignore_position(model, options, words, run_directory):
    """Every question has the correct answer in its first column."""
    choices = {"choice1": words[0], "choice2": words[1], "answer": words[0]}
    rows = [{"clip": "one", "question": f"who {index}", **choices} for index in range(30)]
    write_table(options.annotations / "val.csv", rows)
    evaluation = zero_shot(model, options, run_directory)
    assert 0.2 < evaluation.scores["accuracy"] < 0.8
    assert count_adjustments(evaluation, "tie") == 30


def test_rotation_ties_ignore_position(model, blind, script_replies, tmp_path):
    script_replies(model, lambda prompt: "A")
    options = replace(blind, rotate=True)
    assert_ties_ignore_position(model, options, ("red", "blue"), tmp_path / "run")


def test_joint_encoder_ties_ignore_position(data, tmp_path):
    tiny.save_joint_model(tmp_path / "model", "Siglip")
    unknown_words = ("zzz", "qqq")
    assert_ties_ignore_position(tmp_path / "model", data, unknown_words, tmp_path / "run")


@pytest.mark.parametrize(
    ("flags", "is_gold"), [([], True), (["--no-timestamps"], False), (["--blind"], False)]
)
def test_a_score_names_gold_spans(flags, is_gold, model, data, tmp_path, capsys):
    write_table(data.annotations / "val.csv", create_choice_rows(["one"], start=0, end=1))
    command = ["zero-shot", str(model), "--dataset", "custom", "--out", str(tmp_path / "run")]
    command += ["--annotations", str(data.annotations), "--clips", str(data.clips[0]), *flags]
    assert main(command) == 0
    printed = capsys.readouterr().out
    assert "majority baseline 100.00%" in printed
    assert ("gold spans" in printed) == is_gold
