"""Hashes that identify the questions and the stream contents that a run read."""

import hashlib
from collections.abc import Iterable, Sequence

from reelqa.datasets.question import Question
from reelqa.streams.contexts import Contexts


def compute_fingerprints(contexts: Contexts, questions: Sequence[Question]) -> dict[str, str]:
    """Hash the questions, under the key "questions", and each stream's content for their clips."""
    clip_questions = {question.clip: question for question in questions}.values()
    fingerprints = {"questions": hash_questions(questions)}
    for stream in contexts.sources:
        contents = (_serialize_content(contexts, stream, question) for question in clip_questions)
        fingerprints[stream] = _hash_texts(contents)
    return fingerprints


def hash_questions(questions: Iterable[Question]) -> str:
    return _hash_texts(
        repr((q.row_id or q.id, q.clip, q.text, q.choices, q.answer, q.span)) for q in questions
    )


def _serialize_content(contexts: Contexts, stream: str, question: Question) -> str:
    clip = contexts.find_stored_clip_name(stream, question)
    if feature := contexts.features.get(stream):
        return repr(None if clip is None else feature.entry(clip).checksum)
    if clip is None:
        return "()"
    # Stored runs depend on this format. It equals the list's repr, which is three times slower.
    cues = [
        f"Cue(start_seconds={start!r}, end_seconds={end!r}, text={text!r})"
        for start, end, text in contexts.get_cues(stream, question)
    ]
    return f"[{', '.join(cues)}]"


def _hash_texts(texts: Iterable[str]) -> str:
    digest = hashlib.sha256()
    for text in texts:
        digest.update(text.encode())
    return digest.hexdigest()[:16]
