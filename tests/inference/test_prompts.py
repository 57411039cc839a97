from reelqa.inference.prompts import format_question


def test_braces_in_a_question_stay_text():
    text = format_question("{question}\n{choices}", "Is {choices} {0}?", ["{question}", "b"])
    assert text == "Is {choices} {0}?\nA. {question}\nB. b"
