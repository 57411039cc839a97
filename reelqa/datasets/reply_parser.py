"""Parse a generative model's free-text reply into a choice, a count or an open answer."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from string import ascii_uppercase

from reelqa.datasets.answers import (
    find_choice_index,
    normalize_answer,
    normalize_spelling,
    replace_number_words,
)
from reelqa.datasets.question import Question
from reelqa.util.cue_text import normalize_unicode

_REASONING_TAG = r"(?:think|thinking|thought|reasoning)"
_REASONING_START = re.compile(rf"[<\[◁]{_REASONING_TAG}[>\]▷]", re.IGNORECASE)
_REASONING_END = re.compile(rf"[<\[◁]/{_REASONING_TAG}[>\]▷]", re.IGNORECASE)
_LATEX_TEXT = re.compile(r"\\(?:text|math)[a-z]*\{([^{}]*)\}")
_ANSWER_MARKUP = re.compile(
    r"<answer>(.*?)(?:</answer>|\Z)|\\boxed\{([^{}]*)\}|<\|begin_of_box\|>(.*?)<\|end_of_box\|>"
    r'|"answer"\s*:\s*(?:"([^"]*)"|([0-9.]+))',
    re.IGNORECASE | re.DOTALL,
)
_EMPHASIS = re.compile(r"[*`]+|(?<!\w)__?(?=\w)|(?<=[^\W_])__?(?!\w)")
_ANSWER_STATEMENT = re.compile(
    r"\b(?:answer(?: is:?| would be:?| ?:)|(?:best|correct) (?:option|choice)(?: is:?|:))\s*",
    re.IGNORECASE,
)
_NEGATION = re.compile(r"\b(?:not|wrong|incorrect)\b[\w ]{0,12}$|n't [\w ]{0,12}$", re.IGNORECASE)
_RETRACTION = re.compile(
    r"\b(?:wait|actually|correction|on (?:a )?(?:second|closer) \w+)[,:.!]", re.IGNORECASE
)
_SENTENCE_END = re.compile(r"(?<!\bmr)(?<!\bdr)(?<!\bmrs)[.!?;]\s|,? (?:because|since) ", re.I)
_YES_OR_NO = re.compile(
    r"(yes|no)(?: ?[,:\u2013\u2014]| -| (?:i|it|he|she|they|we|there|this|that)\b)"
    r"|(yes) (?!and\b|or\b)",
    re.IGNORECASE,
)
_COPULAS = {"is", "are", "was", "were", "it's", "he's", "she's", "they're", "that's", "there's"}
_SUBJECT_WORDS = {"it", "he", "she", "they", "this", "that", "there", "a", "an", "the"}
_NUMBER = r"(?<![\w.])([0-9]{1,15}(?:\.[0-9]+)?)(?![0-9]|st|nd|rd|th)"
_COUNT_WORDS = {"once": "1 times", "twice": "2 times", "thrice": "3 times", "none": "0"}

_LETTER = (
    r"(?<![\w'-])(?P<prefix>(?:option|choice|letter)s?[ _:]*)?(?P<bracket>[(\[])?"
    r"(?P<letter>(?a:[a-z]))(?![\w']|-\w|\.[a-z]\.)[)\]]?"
)
_LABEL_GAP = re.compile(r"[ .:,)(\"'\u2013\u2014-]*(?:(?:an?|the) )?", re.IGNORECASE)
_CONJUNCTION_GAP = re.compile(r"[,)\"]* *(?:and|or|nor|/|&) *(?:an? |the )?\"?", re.IGNORECASE)
_NAMED_LABEL = re.compile(r"(?:Option|Sentence|Caption) ([1-9A-Z]): (.+)", re.DOTALL)
_CONTEXT_LENGTH = 80


def parse_reply(reply: str, question: Question, task: str) -> int | float | str | None:
    """Return the prediction for `task`, or None. A custom task gets the reply's whole text."""
    if task == "choice":
        return parse_choice(reply, question.choices)
    if task == "count":
        return parse_count(reply)
    if task == "word":
        return parse_open_answer(reply, question)
    return strip_reasoning(reply) or None


def strip_reasoning(reply: str) -> str:
    """Remove thinking blocks. A chat template may open one, and a token limit may cut one off."""
    after_reasoning = _REASONING_END.split(reply)[-1]
    return _REASONING_START.split(after_reasoning)[0].strip()


def parse_choice(reply: str, choices: Sequence[str], *, text_first: bool = False) -> int | None:
    """Return the index of the choice that `reply` gives as its final answer.

    With `text_first`, a reply that is both a choice's text and a letter is read as the text.
    """
    labels = [match for choice in choices if (match := _NAMED_LABEL.fullmatch(choice))]
    if len(labels) == len(choices) > 0:
        return _parse_labelled_choice(reply, labels)
    text = _extract_final_text(reply)
    statement = _extract_statement(text)
    for candidate in filter(None, (normalize_unicode(reply.strip()), text, statement)):
        index = find_choice_index(candidate, choices, text_first=text_first)
        if index is not None:
            return index
    keys = [normalize_answer(choice) for choice in choices]
    key = normalize_answer(statement)
    if key and keys.count(key) == 1:
        return keys.index(key)
    plain_choices = [_remove_emphasis(choice) for choice in choices]
    _, *corrections = _RETRACTION.split(text)
    for passage in (*corrections[-1:], text):
        index = _select_mentioned_choice(passage, plain_choices)
        if index is not None:
            return index
    return None


def _parse_labelled_choice(reply: str, labels: Sequence[re.Match[str]]) -> int | None:
    """Rewrite each label that the choices carry, such as "Caption 2", as its position's letter."""
    for letter, match in zip(ascii_uppercase, labels, strict=False):
        named = rf"\b(?i:option|sentence|caption) {match[1]}\b"
        bare_number = rf"|^\W*{match[1]}(?=\W*$|[.:)] )" if match[1].isdigit() else ""
        reply = re.sub(named + bare_number, f"({letter})", reply)
    return parse_choice(reply, [match[2] for match in labels])


def parse_count(reply: str) -> float | None:
    """Return the N of "N times" in `reply`, or else its first number."""
    text = replace_number_words(_extract_statement(_extract_final_text(reply)).lower())
    text = re.sub(r"[a-z]+", lambda word: _COUNT_WORDS.get(word[0], word[0]), text)
    text = re.sub(r"(?<=[0-9]),(?=[0-9]{3}\b)", "", text)
    match = re.search(rf"{_NUMBER} times?\b", text) or re.search(_NUMBER, text)
    if not match:
        return None
    return float(match[1]) if "." in match[1] else int(match[1])


def parse_open_answer(reply: str, question: Question) -> str | None:
    """Extract the short answer from `reply`.

    Metrics compare spellings, and datasets differ in theirs ("two" or "2"). An answer that equals
    a reference under `normalize_answer` is therefore returned in the spelling of that reference.
    """
    references = [text for text, _ in Counter(question.answers).most_common()]
    if isinstance(question.answer, str):
        references.append(question.answer)
    if reply in references:
        return reply
    references_by_key = {normalize_answer(text): text for text in reversed(references)}
    forms = _list_answer_forms(reply, question.text)
    for form in forms:
        if (key := normalize_answer(form)) in references_by_key:
            return references_by_key[key]
    key = normalize_answer(forms[-1])
    return key if key.isdecimal() else normalize_spelling(forms[-1]) or None


def _list_answer_forms(reply: str, question_text: str) -> list[str]:
    """List progressively shorter forms, since a reference may be a word or a whole sentence."""
    text = _extract_final_text(reply)
    line = _extract_statement(text).partition("\n")[0]
    sentence = _SENTENCE_END.split(line)[0].rstrip(".! ").strip("\"'\u201c\u201d")
    forms = [reply, text, line, *_remove_subject(line, question_text), sentence]
    if yes_or_no := _YES_OR_NO.match(sentence):
        return [*forms, yes_or_no[1] or yes_or_no[2]]
    forms += _remove_subject(sentence, question_text)
    is_one_number = len(re.findall(_NUMBER, replace_number_words(forms[-1].lower()))) <= 1
    if "how many" in question_text.lower() and is_one_number:
        count = parse_count(forms[-1])
        forms += [] if count is None else [str(count)]
    return forms


def _remove_subject(sentence: str, question_text: str) -> list[str]:
    """List `sentence` without "It is" or "The man is", and without the question's verb too."""
    question_words = set(re.findall(r"[\w']+", question_text.lower())) - {"not", "no"}
    skippable = question_words | _SUBJECT_WORDS | _COPULAS
    words = sentence.lower().split()
    skipped_count = 0
    while skipped_count < len(words) - 1 and words[skipped_count] in skippable:
        skipped_count += 1
    copula_indices = [index for index in range(skipped_count) if words[index] in _COPULAS]
    if not copula_indices:
        return []
    predicate = " ".join(words[copula_indices[0] + 1 :])
    # Without a verb to repeat, a word of the question may belong to the answer: "a toy car".
    repeats_verb = words[copula_indices[0] + 1].endswith("ing")
    if not repeats_verb or "or" in question_words:
        return [predicate]
    return [predicate, " ".join(words[skipped_count:])]


def _extract_final_text(reply: str) -> str:
    """Return the last marked-up answer, or else the reply without reasoning and emphasis."""
    text = _LATEX_TEXT.sub(r"\1", normalize_unicode(strip_reasoning(reply)))
    while matches := list(_ANSWER_MARKUP.finditer(text)):
        text = "".join(filter(None, matches[-1].groups()))
    return _remove_emphasis(text).strip()


def _remove_emphasis(text: str) -> str:
    return _EMPHASIS.sub("", text).replace("\N{RIGHT SINGLE QUOTATION MARK}", "'")


def _extract_statement(text: str) -> str:
    """Return the text after the last "Answer:" or "the answer is", or else all of `text`."""
    *preceding, statement = _ANSWER_STATEMENT.split(text)
    is_denied = preceding and _NEGATION.search(preceding[-1])
    return text if is_denied else statement


def _compile_prefix(pattern: str) -> re.Pattern[str]:
    """Compile a pattern that matches the words directly before a mention."""
    return re.compile(rf"(?:{pattern})[\s:=,\"'(-]*(?:(?:an?|the) )?\Z", re.IGNORECASE)


_ADVERBS = r"(?: (?:most|likely|probably|clearly|definitely|actually|therefore|thus|then|still))*"
_ANSWER_PREFIX = _compile_prefix(
    rf"\b(?:answer|(?:best|correct|right|final|my) (?:option|choice|one))\b"
    rf"(?: (?:here|to (?:the|this|your) question))?{_ADVERBS}"
    rf"(?: is| (?:would|should|must|will) be| seems to be)?{_ADVERBS}"
    r"|\b(?:choose|select|pick|go with)|答案[是为]?\uff1a?"
)
_CONCLUSION_PREFIX = _compile_prefix(
    rf"\b(?:so|therefore|thus|hence|leaves|it's|it is|must be|say|think){_ADVERBS}"
)
_REJECTION_PREFIX = _compile_prefix(
    r"(?:n't|\b(?:not|cannot|never|neither|nor|rather than|instead of|unlike|whether|if|except"
    r"|rul(?:e[sd]?|ing) out|eliminat\w+|exclud\w+|reject\w*|(?:wrong|incorrect) \w+))"
    r"(?: (?:be|is|was|were|it|it's|that|the|answer|think|believe|say|choose|select|pick|sure))*"
)
_LETTER_PREFIX = _compile_prefix(
    r"(?:\A|[\n.,:;!?/\u2014-]|\b(?:is|be|was|but|and|or|to|with|between|both|either|while))"
    + _ADVERBS
)
_ANSWER_SUFFIX = re.compile(
    rf"[ ,)\"]*(?:(?:is|seems|seems to be){_ADVERBS} (?:the |my )?(?:most \w+|correct|right|best"
    r"|answer)\b(?! (?:only )?if)|fits\b)",
    re.IGNORECASE,
)
_REJECTION_SUFFIX = re.compile(
    r"[ ,.:)\"(\u2013\u2014-]*(?:(?:which|that|this) )?"
    r"(?:(?:is|are|was|does|do|did|can|ca|could|would) ?(?:not|n't)\b"
    r"|(?:(?:is|are|was|seems|can be|would be) (?:\w+ly |also |both |all )?)?"
    r"(?:wrong|incorrect|unlikely|impossible|ruled out|eliminated|excluded)\b)|\? no\b",
    re.IGNORECASE,
)
# What follows a letter, as opposed to the article in "A dog" or the name in "C opens a door".
_LETTER_SUFFIX = re.compile(
    r" *(?:\Z|[^\w ]|(?:because|since|as|and|or|nor|but|given|based|which)\b)", re.IGNORECASE
)


class _Strength(IntEnum):
    """The strength of the evidence that a mention is the reply's answer."""

    REJECTED = 0
    TEXT = 1
    LETTER = 2
    LINE_LABEL = 3
    CONCLUSION = 4
    STATED_ANSWER = 5


@dataclass(frozen=True)
class _Mention:
    start: int
    end: int
    indices: frozenset[int]
    """More than one for "A or B", and for a letter followed by another choice's text."""
    has_letter: bool


def _select_mentioned_choice(reply: str, choices: Sequence[str]) -> int | None:
    """Return the index of the strongest mention that the reply does not later reject."""
    candidates: list[tuple[_Strength, frozenset[int]]] = []
    for mention in _merge_lists(reply, _find_mentions(reply, choices)):
        strength = _get_strength(reply, mention)
        if strength != _Strength.REJECTED:
            candidates.append((strength, mention.indices))
        elif mention.has_letter:
            candidates = [pair for pair in candidates if not pair[1] <= mention.indices]
    if not candidates:
        return None
    max_strength = max(strength for strength, _ in candidates)
    strongest = [indices for strength, indices in candidates if strength == max_strength]
    if max_strength >= _Strength.CONCLUSION:  # the last statement overrides the others
        strongest = strongest[-1:]
    index, *other_indices = frozenset[int]().union(*strongest)
    return None if other_indices or index >= len(choices) else index


def _find_mentions(reply: str, choices: Sequence[str]) -> list[_Mention]:
    """Find each letter and choice text. A label and the text after it form one mention."""
    mentions: list[_Mention] = []
    label_index = None
    for match in _compile_mention_pattern(choices).finditer(reply):
        if match["letter"]:
            if _is_choice_letter(match, choices):
                label_index = ord(match["letter"].lower()) - ord("a")
                mentions.append(_Mention(*match.span(), frozenset({label_index}), True))
            continue
        indices = _find_text_indices(match, choices)
        if label_index is not None and _LABEL_GAP.fullmatch(reply, mentions[-1].end, match.start()):
            indices = {label_index} if label_index in indices else {label_index, *indices}
            mentions[-1] = replace(mentions[-1], end=match.end(), indices=frozenset(indices))
        else:
            mentions.append(_Mention(*match.span(), frozenset(indices), False))
        label_index = None
    return mentions


def _compile_mention_pattern(choices: Sequence[str]) -> re.Pattern[str]:
    """Longer texts match first, since a choice may contain a letter or another choice."""
    patterns = []
    for index in sorted(range(len(choices)), key=lambda index: -len(choices[index])):
        text = _strip_choice_text(choices[index])
        if len(text) > 1 or text.isdigit():
            words = r"\s+".join(map(re.escape, text.split()))
            patterns.append(rf"(?P<text{index}>(?<![\w'])(?:(?:an?|the) )?{words}(?![\w']))")
    return re.compile("|".join([*patterns, _LETTER]), re.IGNORECASE)


def _strip_choice_text(choice: str) -> str:
    """Remove a leading article and end punctuation."""
    return re.sub(r"(?i)^(?:an?|the) +", "", choice.strip()).rstrip(".!? ")


def _find_text_indices(match: re.Match[str], choices: Sequence[str]) -> set[int]:
    """Return the indices of all choices that have the matched text."""
    matched_choice = choices[int(str(match.lastgroup).removeprefix("text"))]
    key = normalize_answer(matched_choice)
    return {index for index, choice in enumerate(choices) if normalize_answer(choice) == key}


def _is_choice_letter(match: re.Match[str], choices: Sequence[str]) -> bool:
    letter = match["letter"]
    before, after = _get_context(match.string, *match.span())
    is_stated = bool(_ANSWER_PREFIX.search(before))
    ends_phrase = bool(_LETTER_SUFFIX.match(after))
    if not 0 <= ord(letter.lower()) - ord("a") < len(choices):
        return is_stated and ends_phrase
    if match["prefix"] or match["bracket"]:
        return True
    if is_stated:
        return ends_phrase or letter not in "AaIi" or after.startswith(" is ")
    if letter.islower() and not _is_line_start(before):
        return ends_phrase and bool(_CONCLUSION_PREFIX.search(before))
    if _ANSWER_SUFFIX.match(after) or _REJECTION_SUFFIX.match(after):
        return True
    prefixes = (_LETTER_PREFIX, _CONCLUSION_PREFIX, _REJECTION_PREFIX)
    return ends_phrase and any(prefix.search(before) for prefix in prefixes)


def _merge_lists(reply: str, mentions: Sequence[_Mention]) -> list[_Mention]:
    """Merge "A, B or C" into one mention, since its context applies to each item."""
    merged: list[_Mention] = []
    for mention in reversed(mentions):
        if merged and mention.has_letter == merged[-1].has_letter:
            following = merged[-1]
            gap = reply[mention.end : following.start]
            extends_list = gap.strip() == "," and len(following.indices) > 1
            if extends_list or _CONJUNCTION_GAP.fullmatch(gap):
                indices = mention.indices | following.indices
                merged[-1] = replace(following, start=mention.start, indices=indices)
                continue
        merged.append(mention)
    return merged[::-1]


def _get_strength(reply: str, mention: _Mention) -> _Strength:
    before, after = _get_context(reply, mention.start, mention.end)
    if _REJECTION_PREFIX.search(before) or _REJECTION_SUFFIX.match(after):
        return _Strength.REJECTED
    if _ANSWER_PREFIX.search(before) or _ANSWER_SUFFIX.match(after):
        return _Strength.STATED_ANSWER
    if not mention.has_letter:
        return _Strength.TEXT
    if _CONCLUSION_PREFIX.search(before):
        return _Strength.CONCLUSION
    is_label = _is_line_start(before) and _LETTER_SUFFIX.match(after)
    return _Strength.LINE_LABEL if is_label else _Strength.LETTER


def _get_context(reply: str, start: int, end: int) -> tuple[str, str]:
    return reply[max(0, start - _CONTEXT_LENGTH) : start], reply[end : end + _CONTEXT_LENGTH]


def _is_line_start(before: str) -> bool:
    return not before.rpartition("\n")[2].strip(" -#>")
