import numpy as np
import pytest

from reelqa.datasets import Question
from reelqa.datasets.subtitles import Cue
from reelqa.datasets.tokens import RESERVED, Vocabulary, hash_stem
from reelqa.streams.contexts import Contexts
from reelqa.streams.speech import SpeechEncoder

WORDS = [*RESERVED, *(f"w{index}" for index in range(8))]
CUES = [Cue(10 * index, 10 * index + 5, f"w{index}") for index in range(8)]


def encode_speech(span, cues=CUES, max_tokens=300):
    encoder = SpeechEncoder(Contexts({}, {"clip": cues}), Vocabulary(WORDS), max_tokens)
    return encoder.encode("subtitles", Question("q", "clip", "who?", span=span))


def decode_words(sequence):
    return [WORDS[index] for index in sequence.rows if index >= len(RESERVED)]


def test_selected_cues_have_a_margin(monkeypatch):
    monkeypatch.setattr("reelqa.streams.speech.MARGIN_CUE_COUNT", 1)
    assert decode_words(encode_speech((35, 45))) == ["w2", "w3", "w4", "w5"]


def test_cue_offsets_are_relative_to_both_ends_of_the_span():
    assert encode_speech((35, 45)).cues.span_offsets[4].tolist() == [5, -5, 10, 0]


def test_without_a_span_every_cue_lies_inside():
    offsets = encode_speech(None).cues.span_offsets
    assert (np.sign(offsets) == [1, -1, 1, -1]).all()


@pytest.mark.parametrize("max_tokens", [1, 2, 3, 7, 100])
def test_the_cue_table_covers_the_words_after_truncation(max_tokens):
    sequence = encode_speech(None, max_tokens=max_tokens)
    assert sequence.cues.word_counts.sum() == len(sequence.rows) == min(max_tokens, 16)
    assert len(sequence.cues.span_offsets) == len(sequence.cues.word_counts)


def test_a_clip_without_speech_gives_one_empty_cue():
    assert encode_speech((0, 1), cues=[]).cues.word_counts.tolist() == [1]


@pytest.mark.parametrize(
    "words", ["hug hugs hugged hugging", "move moves moved", "carry carries carried"]
)
def test_inflections_share_a_stem(words):
    assert len(set(map(hash_stem, words.split()))) == 1


def test_different_names_have_different_stems():
    names = ["ross", "rachel", "ted", "house", "howard", "amy", "raj"]
    assert len(set(map(hash_stem, names))) == len(names)
