import json

import pytest

from reelqa.datasets import Question
from reelqa.datasets.reply_parser import parse_choice, parse_count, parse_open_answer

CHOICES = ("a cat", "a dog", "the door", "two birds")


@pytest.mark.parametrize(
    "reply",
    [
        "B",
        "(b)",
        "b) a dog",
        "**B**",
        "B. a dog",
        "B a dog",
        "B: It barks.",
        "B\nIt is not A.",
        "B. Option A shows a cat.",
        "A dog",
        "It looks like a dog to me.",
        "It is not a cat, it is a dog.",
        "The answer is **B**.",
        "The answer is a dog.",
        "The correct answer is b.",
        "The answer is B because a cat would not bark",
        "The best option is (B) a dog, rather than (A) a cat.",
        "Answer:\nB",
        "Option B is correct.",
        "B is the right one; C is wrong.",
        "I would go with B.",
        "I think it\N{RIGHT SINGLE QUOTATION MARK}s B",
        "B, not A.",
        "Not A. B.",
        "The answer is not A, it is B.",
        "I don't think the answer is A. B fits.",
        "A is incorrect. B is correct.",
        "A, C and D are wrong, so B.",
        "Option A, a cat, does not fit. The answer is B.",
        "The answer is B. Option A is incorrect.",
        "The answer is B. If the answer were A, it would purr.",
        "Answer: C\nOn a second look that is not so.\nAnswer: B",
        "The answer is A. Wait, no, it's B.",
        "A. a cat: incorrect\nB. a dog: correct\nC. the door: incorrect",
        "The one that is not shown is B.",
        "<think>The answer is A.</think>\nB",
        "The answer is A, I guess.</think>B",
        "A looks likely. <answer> B </answer>",
        r"So $\boxed{\text{B}}$",
        '```json\n{"reason": "not A", "answer": "B"}\n```',
    ],
)
def test_reply_selects_the_second_choice(reply):
    assert parse_choice(reply, CHOICES) == 1


@pytest.mark.parametrize(
    "reply",
    [
        "",
        "E",
        "\N{LATIN CAPITAL LETTER I WITH DOT ABOVE}",
        "A horse",
        "A. a dog",
        "I cannot tell.",
        "I cannot tell if it is a dog.",
        "It has vitamin C.",
        "Option B is wrong.",
        "The answer is not B.",
        "I don't think the answer is B.",
        "The answer is A or B.",
        "The answer is E.",
        "A cat or a dog.",
        "A. a cat\nB. a dog\nC. the door",
        "<think>The answer is B",
    ],
)
def test_reply_selects_no_choice(reply):
    assert parse_choice(reply, CHOICES) is None


def test_choice_text_may_differ_in_number_spelling():
    assert parse_choice("2 birds.", CHOICES) == 3


def test_letter_inside_a_choice_text_is_not_a_label():
    choices = ("C is cooking.", "C is reading.", "C is asleep.")
    assert parse_choice("I see that C is reading.", choices) == 1


def test_reported_replies(shared):
    directory = shared / "inputs/reported"
    rows = json.loads((directory / "replies.json").read_text())
    expected = json.loads((directory / "expected.json").read_text())["replies.json"]["answers"]
    assert [parse_choice(row["reply"], row["choices"]) for row in rows] == expected


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        ("3.", 3),
        ("Twice", 2),
        ("someone jumps four times", 4),
        ("The 2 men jump twenty-one times.", 21),
        ("One hundred and five", 105),
        ("<think>1, 2</think>I saw 2 at first. Answer: 3", 3),
        ("many", None),
    ],
)
def test_parse_count(reply, expected):
    assert parse_count(reply) == expected


@pytest.mark.parametrize(
    ("question_text", "reference", "reply", "expected"),
    [
        ("Are they out?", "yes", "Yes, they are.", "yes"),
        ("Are they out?", "yes", "No they aren't.", "no"),
        ("Are they out?", "yes", "Yes and no.", "yes and no"),
        ("Who is out?", "no", "No one.", "no one"),
        ("Who is out?", "dog", "The Dog.\nIt barks.", "dog"),
        ("Who is out?", "dog", '**Answer:** "A dog".', "dog"),
        ("Who is out?", "dog", "It is not a dog.", "not dog"),
        ("Who is out?", "dog", "A dog or a cat.", "dog or cat"),
        ("Who is out?", "dog", "<think>A dog", None),
        ("Why is he out?", "he is hot", "He is hot.", "he is hot"),
        ("What is the man playing?", "guitar", "The man is playing a guitar.", "guitar"),
        ("Is it red or dark red?", "red", "It is dark red.", "dark red"),
        ("How many dogs are out?", "two", "2", "two"),
        ("How many dogs are out?", "2", "There are two dogs.", "2"),
        ("How many dogs are out?", "2", "Two or three.", "two or three"),
        ("How many dogs are out?", None, "Two.", "2"),
    ],
)
def test_parse_open_answer(question_text, reference, reply, expected):
    assert parse_open_answer(reply, Question("", "", question_text, answer=reference)) == expected
