import json
import random

import pytest

from reelqa import ReelqaError
from reelqa.datasets import Question, leakage, load
from reelqa.datasets.clip_names import resolve_clips
from tests.datasets.helpers import open_directory, write_questions

CLIPS = [f"c{number}" for number in range(30)]


def create_questions(*clips):
    return [Question("", clip, "What?") for clip in clips]


def test_one_custom_file_holds_out_whole_clips(tmp_path):
    rows = [{"clip": f"c{n % 20}", "question": "What?", "answer": "Dog"} for n in range(60)]
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
    train, val = (load("custom", tmp_path, split) for split in ("train", "val"))
    assert (len(train), len({q.clip for q in val}), val[0].answer) == (54, 2, "dog")


@pytest.fixture
def respelled_dataset(tmp_path):
    """A dataset without a val split, which spells each clip in two ways."""
    spellings = [form.format(clip) for clip in CLIPS for form in ("{}", "videos/{}.mp4")]
    write_questions(tmp_path / "train.csv", spellings)
    return open_directory(tmp_path)


def test_holdout_has_every_spelling_of_its_clips(respelled_dataset):
    clips = [question.clip for question in respelled_dataset.load("val")]
    assert clips[1::2] == [f"videos/{clip}.mp4" for clip in clips[::2]]


def test_holdout_is_reported(respelled_dataset, capsys):
    assert respelled_dataset.notes("val") == {"held out from train (a tenth of its clips)": 6}
    assert "6 of the 60" in capsys.readouterr().err


def test_unknown_fold_is_rejected(tmp_path):
    with pytest.raises(ReelqaError, match="fold 1"):
        load("custom", tmp_path, "val", fold=1)


@pytest.mark.parametrize("other_split", ["train", "val"])
@pytest.mark.parametrize("spelling", ["{}", "{}.avi", "/data/videos/{}.MP4", r".\videos\{}.mp4"])
def test_a_split_that_repeats_another_is_refused(other_split, spelling, tmp_path):
    write_questions(tmp_path / f"{other_split}.csv", CLIPS)
    write_questions(tmp_path / "test.csv", map(spelling.format, CLIPS[:2]))
    with pytest.raises(ReelqaError, match=rf"2 of the 2 .*{other_split}\.csv"):
        load("custom", tmp_path, "test")


def test_a_small_overlap_is_counted(tmp_path, capsys):
    write_questions(tmp_path / "train/train.csv", CLIPS)
    write_questions(tmp_path / "splits/val.csv", ["c1", "new", "newer"])
    assert len(load("custom", tmp_path, "val")) == 3
    assert "1 clips and 1 of the 3 questions" in capsys.readouterr().err


def test_notes_count_differences_from_train(tmp_path):
    (tmp_path / "train.csv").write_text("clip,question,answer,ts\na,Who?,Al,0-2\nb,Who?,Bo,0-2")
    (tmp_path / "val.csv").write_text("clip,question,answer,ts\na.mp4,Who?,Al,1-2\nc,Who?,Bo,0-2")
    (tmp_path / "test.csv").write_text("clip,question,answer\nd,Who?,Al\ne,Who?,Bo")
    dataset = open_directory(tmp_path)
    assert dataset.notes("train") == {}
    assert dataset.notes("val") == {"about clips that are also in train": 1}
    assert dataset.notes("test") == {"in a table without spans, unlike train's": 2}


@pytest.mark.parametrize(("choice_split", "open_split"), [("train", "val"), ("val", "train")])
def test_splits_of_two_kinds_are_refused(choice_split, open_split, tmp_path):
    (tmp_path / f"{choice_split}.csv").write_text("clip,question,A,B,answer\na,Who?,Al,Bo,Al")
    (tmp_path / f"{open_split}.csv").write_text("clip,question,answer\nb,Who?,Al")
    with pytest.raises(
        ReelqaError, match=rf"{choice_split}\.csv has choices.*{open_split}\.csv has none"
    ):
        load("custom", tmp_path, "val")


def test_blank_answers_are_logged_by_line(tmp_path, capsys):
    (tmp_path / "test.csv").write_text("clip,question,answer\na,Who?,Al\nb,Who?,")
    load("custom", tmp_path, "test")
    assert "test.csv has no answer on line 3" in capsys.readouterr().err


def test_question_keys_match_by_path_suffix():
    keys = list(map(leakage.compute_question_key, create_questions("day1/cam.mp4", "game.cam1")))
    equivalent = create_questions("cam", "day1/cam", "/data/day1/cam.mkv", "game.cam1.mp4")
    different = create_questions("day2/cam.mp4", "game.cam2")
    assert leakage.find_repeated_questions(equivalent + different, keys) == equivalent


def test_question_key_ignores_formatting():
    first = Question("1", "c", "Who  is it?", ("Al", "Bo"), 0, (1, 2))
    second = Question("2", "c", "who is it", ("bo.", "al"), 1, (1.0, 2.0))
    assert leakage.compute_question_key(first) == leakage.compute_question_key(second)


def test_unread_tables_are_logged(tmp_path, capsys):
    for name in ("train.csv", "val.txt", "my_test.csv"):
        write_questions(tmp_path / name, CLIPS)
    load("custom", tmp_path, "train")
    assert "my_test.csv, val.txt" in capsys.readouterr().err


def test_broken_directory_link_is_logged(tmp_path, capsys):
    write_questions(tmp_path / "train.csv", CLIPS)
    (tmp_path / "splits").symlink_to(tmp_path / "gone")
    load("custom", tmp_path, "train")
    assert f"{tmp_path}/splits:" in capsys.readouterr().err


def test_broken_split_link_is_rejected(tmp_path):
    write_questions(tmp_path / "train.csv", CLIPS)
    (tmp_path / "val.csv").symlink_to(tmp_path / "gone.csv")
    with pytest.raises(ReelqaError, match=r"val\.csv.*gone\.csv"):
        load("custom", tmp_path, "val")


def test_two_files_for_one_split_are_rejected(tmp_path):
    write_questions(tmp_path / "train.csv", CLIPS)
    (tmp_path / "train.jsonl").touch()
    with pytest.raises(ReelqaError, match=r"train\.csv.*train\.jsonl"):
        load("custom", tmp_path, "train")


def test_default_ids_do_not_depend_on_the_order_of_rows(tmp_path):
    rng = random.Random(0)
    rows = [f"c{rng.randrange(5)},q{rng.randrange(3)},{rng.randrange(3)},1" for _ in range(40)]
    answers_by_id = []
    for _ in range(3):
        rng.shuffle(rows)
        (tmp_path / "test.csv").write_text("\n".join(["clip,question,answer,qid", *rows]))
        questions = load("custom", tmp_path, "test")
        answers_by_id.append({q.id: (q.clip, q.text, q.answer) for q in questions})
        assert [q.row_id for q in questions] == [f"test-{row}" for row in range(40)]
    assert len(answers_by_id[0]) == 40
    assert answers_by_id[0] == answers_by_id[1] == answers_by_id[2]


def test_clips_are_found_by_name_file_or_path():
    stored = {"a", "day1/cam", "cam", "b.mp4", "12", "game"}
    clips = ["a", "videos/a.mp4", r"C:\day1\cam.MOV", "cam.mp4", "b", "12.0", "game.cam2"]
    names = resolve_clips(create_questions(*clips), stored, "the store")
    assert list(map(names.get, clips)) == ["a", "a", "day1/cam", "cam", "b.mp4", "12", None]


@pytest.mark.parametrize("clips", [("day1/cam.mp4", "day2/cam.mp4"), ("cam.mp4", "cam.avi")])
def test_two_clips_never_read_one_stored_name(clips, tmp_path):
    write_questions(tmp_path / "train.csv", [*CLIPS, clips[0]])
    write_questions(tmp_path / "test.csv", [clips[1]])
    with pytest.raises(ReelqaError, match="'cam' in the store"):
        open_directory(tmp_path).resolve_clips({"cam"}, "the store")
