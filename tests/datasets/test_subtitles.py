import json
import random

import pysubs2
import pytest

from reelqa import ReelqaError
from reelqa.datasets.subtitles import Cue, Subtitles, read_cues, select_cues_in_span
from tests.datasets.helpers import open_directory, write_questions
from tests.support import EXPECTED, INPUTS

TIMES = "00:00:01,000 --> 00:00:02,000"


def parse_cues(text, directory, name="a.srt"):
    (directory / name).write_text(text)
    return read_cues(directory / name)


def build_consecutive_cues(*texts):
    cues = (f"00:00:{n:02},000 --> 00:00:{n + 1:02},000\n{text}" for n, text in enumerate(texts))
    return "\n\n".join(cues)


@pytest.mark.parametrize("name", EXPECTED["subtitles"])
def test_subtitle_formats(name):
    expected = [
        (c["start_ms"] / 1000, c["end_ms"] / 1000, c["text"])
        for c in EXPECTED["subtitles"][name]["cues"]
    ]
    assert read_cues(INPUTS / name) == expected


def test_jsonl_cues_are_normalized(tmp_path):
    text = "Zoe\N{COMBINING DIAERESIS}\N{NO-BREAK SPACE}left"
    cues = [{"text": text, "start": 3, "end": 4}, {"text": " Hi ", "start": 1, "end": 2}]
    (tmp_path / "subtitles.jsonl").write_text(json.dumps({"vid_name": "a", "sub": cues}))
    assert Subtitles(tmp_path)["a"] == [(1, 2, "Hi"), (3, 4, "Zoë left")]


def test_webvtt_metadata_is_not_dialogue(tmp_path):
    text = "WEBVTT\n\n00:01.000 --> 00:02.000\n<v Al>R&amp;D <00:00:01.500>now\n\n"
    text += "NOTE x\n\nid-2\n00:03.000 --> 00:04.000\nNo"
    assert [cue.text for cue in parse_cues(text, tmp_path, "a.vtt")] == ["(Al:) R&D now", "No"]


def test_malformed_times_are_rejected(tmp_path):
    with pytest.raises(ReelqaError, match=r"a\.srt, line 6.*'00:03 --> 00:04'"):
        parse_cues(f"1\n{TIMES}\nHi\n\n2\n00:03 --> 00:04\nLost\n", tmp_path)


@pytest.mark.parametrize(
    ("span", "expected"),
    [
        ((15, 35), "bcd"),
        ((10, 30), "bc"),
        ((-1, 5), "a"),
        ((31, 32), "bcde"),
        ((1, 2), "ab"),
        (None, "abcde"),
    ],
)
def test_span_selects_cues_by_the_tvqa_rule(span, expected):
    cues = [Cue(10 * index, 10 * index + 5, text) for index, text in enumerate("abcde")]
    assert "".join(cue.text for cue in select_cues_in_span(cues, span)) == expected


@pytest.mark.parametrize("kind", ["srt", "vtt", "ass"])
def test_pysubs2_output_round_trips(kind, tmp_path):
    rng = random.Random(0)
    lines = ["(Al:)Hi", "Zoë", "at 10:30", "7", "1984", "a < b and c > d", "- No.", "1.5 -> 2"]
    for _ in range(100):
        file = pysubs2.SSAFile()
        expected = []
        for start in sorted(rng.sample(range(0, 30_000_000, 2000), rng.randint(1, 4))):
            text = "\n".join(rng.choices(lines, k=rng.randint(1, 3)))
            styled = rng.choice(["{}", r"{{\i1}}{}{{\i0}}"]).format(text.replace("\n", r"\N"))
            file.append(pysubs2.SSAEvent(start, start + 1230, styled))
            expected.append((start / 1000, (start + 1230) / 1000, text))
        assert parse_cues(file.to_string(kind), tmp_path, f"a.{kind}") == expected


def test_sample_files_keep_every_word():
    directory = INPUTS / "everyday"
    for name, expected in json.loads((directory / "expected.json").read_text())[
        "subtitles"
    ].items():
        words = " ".join(cue.text for cue in read_cues(directory / name)).split()
        assert words == expected["words"].split()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1\n-00:00:02,000 --> 00:00:01,000\nHi", [(0, 1, "Hi")]),
        ("1\n00:00:-2,-500 --> 0:0:1.5\nHi", [(0, 1.5, "Hi")]),
        ("1\n00:00:01 --> 00:00:02 X1:10 X2:20\nHi", [(1, 2, "Hi")]),
        (f"1\n{TIMES}\nIn\n1984\n\n2\n{TIMES}\n7\n\n3\n", [(1, 2, "In\n1984"), (1, 2, "7")]),
        (f"1\n\n{TIMES}\n\nHi\n\n\n\n2\n\n{TIMES}\n\nHo\n", [(1, 2, "Hi"), (1, 2, "Ho")]),
        (f"{TIMES}\nIn\n1984\n\n{TIMES}\nHo", [(1, 2, "In\n1984"), (1, 2, "Ho")]),
        (f"1\n{TIMES}\n\n2\n{TIMES}\nHo", [(1, 2, "Ho")]),
        (
            f'1\n{TIMES}\n{{\\an8}}<font color="red">x <y and z> {{1}}</font>',
            [(1, 2, "x <y and z> {1}")],
        ),
    ],
)
def test_irregular_srt_loses_no_words(text, expected, tmp_path):
    assert parse_cues(text, tmp_path) == expected


@pytest.mark.parametrize(
    ("captions", "expected"),
    [
        (
            ["a", "a", "a\nb", "b", "b\nb", "b", "b\nc"],
            [(0, 2, "a"), (2, 4, "b"), (4, 6, "b"), (6, 7, "c")],
        ),
        (["a", "a\nb", "a\nb\nc", "b\nc\nd"], [(0, 1, "a"), (1, 2, "b"), (2, 3, "c"), (3, 4, "d")]),
        (["we", "we go", "we go on"], [(0, 3, "we go on")]),
        (["No", "No", "No way"], [(0, 1, "No"), (1, 2, "No"), (2, 3, "No way")]),
    ],
)
def test_rolling_captions_give_each_line_once(captions, expected, tmp_path):
    assert parse_cues(build_consecutive_cues(*captions), tmp_path) == expected


@pytest.fixture
def annotations(tmp_path):
    """Subtitle files with languages and extensions in their names. Each contains its name."""
    write_questions(tmp_path / "test.csv", ["a", "b.mp4", "c", "d", "e", "day1/f.mp4"])
    (tmp_path / "subtitles").mkdir()
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "subtitles/day1").symlink_to(tmp_path / "elsewhere")
    names = ["a.en-US.srt", "b.mp4.srt", "c.en.srt", "c.fr.srt", "d.top.srt", "e.sub", "day1/f.srt"]
    for name in names:
        (tmp_path / "subtitles" / name).write_text(f"{TIMES}\n{name}")
    return tmp_path


def test_file_name_may_have_a_language_or_video_extension(annotations):
    dataset = open_directory(annotations)
    names = dataset.resolve_clips(dataset.subtitles, "subtitles")
    assert list(names) == ["a", "b.mp4", "c", "day1/f.mp4"]
    assert dataset.subtitles["a"][0].text == "a.en-US.srt"


def test_unsupported_subtitle_file_is_logged(annotations, capsys):
    list(open_directory(annotations).subtitles)
    assert "e.sub" in capsys.readouterr().err


def test_two_languages_are_ambiguous(annotations):
    with pytest.raises(ReelqaError, match=r"c\.en\.srt.*c\.fr\.srt.*subtitle_language"):
        open_directory(annotations).subtitles["c"]


def test_subtitle_language_selects_files(annotations):
    french = open_directory(annotations, dataset_options=("subtitle_language=fr",)).subtitles
    assert french["c"][0].text == "c.fr.srt"
    assert "a" not in french


def test_a_link_to_missing_subtitles_is_refused(tmp_path):
    (tmp_path / "subtitles").symlink_to(tmp_path / "gone")
    with pytest.raises(ReelqaError, match=r"subtitles .*gone"):
        list(Subtitles(tmp_path))


@pytest.fixture
def cp1252_file(tmp_path):
    (tmp_path / "a.srt").write_text(f"1\r\n{TIMES}\r\nZoë", encoding="cp1252")
    return tmp_path / "a.srt"


def test_wrong_encoding_is_rejected(cp1252_file):
    with pytest.raises(ReelqaError, match=r"a\.srt, line 3.*UTF-8.*--encoding"):
        read_cues(cp1252_file, "utf-8")


def test_encoding_is_applied(cp1252_file):
    assert read_cues(cp1252_file, "cp1252") == [(1, 2, "Zoë")]
