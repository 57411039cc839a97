"""VQA's accuracy metric: an answer gets full credit if three of the other annotators gave it."""

import re
from collections.abc import Sequence
from functools import lru_cache

_NUMBERS = "zero one two three four five six seven eight nine ten"
_PUNCTUATION = ';/[]"{}()=+\\_-><@`,?!'
# The contractions whose missing apostrophe the official evaluator restores, by their ending.
_CONTRACTED = {
    "n't": "ai are ca could did does do had has have is might must need ought sha "
    "should was were wo would",
    "n't've": "could had might should would",
    "'ve": "could might must not should they we what where who would you",
    "'d": "he how it someone something there they where who you",
    "'d've": "he it she somebody someone something there they we who you y'all",
    "'ll": "how it somebody someone something they what who why you y'all",
    "'re": "there they what why you",
    "'s": "he how somebody someone that there what when where who why",
    "": "ma'am o'clock 'ow's'at 'twas y'all",
}
_SPELLINGS = {
    **{
        word[: gap.start()] + word[gap.end() :]: word
        for word in (
            stem + ending for ending, stems in _CONTRACTED.items() for stem in stems.split()
        )
        for gap in re.finditer("'", word)
    },
    "somebody'd": "somebodyd",  # reversed in the evaluator, which still merges the two
    "none": "0",
    **{word: str(number) for number, word in enumerate(_NUMBERS.split())},
}


@lru_cache(2**18)
def _normalize_answer(answer: str) -> str:
    has_thousands = re.search(r"\d,\d", answer)
    cleaned = answer
    for mark in _PUNCTUATION:
        is_next_to_space = f"{mark} " in answer or f" {mark}" in answer
        cleaned = cleaned.replace(mark, "" if is_next_to_space or has_thousands else " ")
    words = re.sub(r"\.(?!\d)", "", cleaned).lower().split()
    return " ".join(_SPELLINGS.get(word, word) for word in words if word not in ("a", "an", "the"))


def compute_vqa_accuracy(prediction: str, answers: Sequence[str]) -> float:
    prediction = _flatten_whitespace(prediction)
    references = list(map(_flatten_whitespace, answers))
    if len(set(references)) > 1:  # the evaluator does not normalize unanimous answers
        prediction = _normalize_answer(prediction)
        references = list(map(_normalize_answer, references))
    match_count = references.count(prediction)
    # The credit is the mean over the subsets that exclude one annotator.
    credit_without_match = match_count * min(1, (match_count - 1) / 3)
    credit_without_other = (len(references) - match_count) * min(1, match_count / 3)
    return (credit_without_match + credit_without_other) / len(references)


def _flatten_whitespace(text: str) -> str:
    return re.sub("[\n\t]", " ", text).strip()
