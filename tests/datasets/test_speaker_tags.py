import json

import pytest

from reelqa.datasets import Question
from reelqa.streams.contexts import Contexts
from tests.datasets.helpers import open_directory

RELEASED_TEXTS = [" Ann : Hello.", "At 2 : 00.", " door slams "]


def build_context(directory, dataset, **options):
    contexts = Contexts({}, open_directory(directory, dataset).subtitles, **options)
    return contexts.get_text("subtitles", Question("", "clip", "Who?")).split("\n")


@pytest.fixture
def jsonl_directory(tmp_path):
    cues = [{"text": text, "start": n, "end": n + 1} for n, text in enumerate(RELEASED_TEXTS)]
    (tmp_path / "subtitles.jsonl").write_text(json.dumps({"vid_name": "clip", "sub": cues}))
    return tmp_path


def test_tvqa_jsonl_tags_only_cues_that_had_no_parenthesis(jsonl_directory):
    expected = ["Ann : Hello.", "UNKNAME : At 2 : 00.", "door slams"]
    assert build_context(jsonl_directory, "tvqa") == expected


def test_tvqa_srt_tags_only_cues_without_a_parenthesis(tmp_path):
    (tmp_path / "tvqa_subtitles").mkdir()
    (tmp_path / "tvqa_subtitles/clip.srt").write_text(
        "1\n00:00:01,000 --> 00:00:02,000\n(Ann:)Hello.\n\n"
        "2\n00:00:03,000 --> 00:00:04,000\nCome\nin.\n"
    )
    assert build_context(tmp_path, "tvqa") == ["(Ann:)Hello.", "UNKNAME : Come in."]


def test_custom_subtitles_get_no_tag(jsonl_directory):
    assert build_context(jsonl_directory, "custom") == [text.strip() for text in RELEASED_TEXTS]


@pytest.mark.parametrize("dataset", ["tvqa", "custom"])
def test_tag_all_cues_gives_the_contexts_of_older_runs(dataset, jsonl_directory):
    expected = [f"UNKNAME : {text.strip()}" for text in RELEASED_TEXTS]
    assert build_context(jsonl_directory, dataset, tag_all_cues=True) == expected


@pytest.mark.parametrize(
    ("tag_all_cues", "expected"), [(False, "Ann : Voil ."), (True, "UNKNAME : Ann : Voil\xc3\xa1.")]
)
def test_garbled_characters_are_dropped_except_for_older_runs(tag_all_cues, expected, tmp_path):
    cues = [{"text": " Ann : Voil\xc3\xa1.", "start": 0, "end": 1}]
    (tmp_path / "subtitles.jsonl").write_text(json.dumps({"vid_name": "clip", "sub": cues}))
    assert build_context(tmp_path, "tvqa", tag_all_cues=tag_all_cues) == [expected]
