import random
from collections import Counter

import pytest
from sklearn.utils.class_weight import compute_sample_weight

from reelqa import ReelqaError
from reelqa.datasets import Question
from reelqa.datasets.classes import compute_class_weights
from reelqa.datasets.groups import compute_group_keys
from tests.datasets.helpers import open_directory

SPLITS = ("train", "val", "test")


def write_table(path, rows, header="clip,question,answer,group"):
    path.write_text("\n".join([header, *(",".join(map(str, row)) for row in rows)]))


def create_rows(group_count, seed=0):
    rng = random.Random(seed)
    return [
        (f"c{group}-{clip}", "What?", rng.choices(["cat", "dog", "owl"], [6, 3, 2])[0], f"g{group}")
        for group in range(group_count)
        for clip in range(rng.randint(3, 9))
    ]


def load_folds(directory, fold_count):
    datasets = [open_directory(directory, folds=fold_count, fold=n) for n in range(fold_count)]
    return [{split: dataset.load(split) for split in SPLITS} for dataset in datasets]


def get_groups(questions):
    return {question.split_group for question in questions}


@pytest.mark.parametrize("heading", ["group", "Source", "subject_id", "speaker", "source video"])
def test_holdout_separates_no_group(heading, tmp_path):
    write_table(tmp_path / "train.csv", create_rows(20), f"clip,question,answer,{heading}")
    train, val = map(open_directory(tmp_path).load, ("train", "val"))
    assert len(get_groups(train)) + len(get_groups(val)) == 20
    assert 1 <= len(get_groups(val)) <= 3


def test_runs_with_verbatim_cells_keep_their_holdout_by_clip(tmp_path):
    write_table(tmp_path / "train.csv", create_rows(20))
    verbatim = open_directory(tmp_path, verbatim_cells=True).load("val")
    assert verbatim == open_directory(tmp_path, columns=("ignore=group",)).load("val")


def test_holdout_from_one_group_is_refused(tmp_path):
    write_table(tmp_path / "train.csv", create_rows(1))
    with pytest.raises(ReelqaError, match="g0"):
        open_directory(tmp_path).load("val")


def test_two_possible_group_columns_are_refused(tmp_path):
    write_table(tmp_path / "train.csv", [("a", "Who?", "x", "y")], "clip,question,source,speaker")
    with pytest.raises(ReelqaError, match=r"'source'.*'speaker'"):
        open_directory(tmp_path).load("train")


def test_groups_that_share_a_clip_are_merged():
    pairs = [("a", "ann"), ("b", "bo"), ("c", "cy"), ("videos/a.mp4", "bo"), ("b", ""), ("d", "")]
    keys = compute_group_keys([Question("", clip, "?", split_group=name) for clip, name in pairs])
    assert keys == ["group bo", "group bo", "group cy", "group bo", "group bo", "clip d"]


def test_groups_shared_between_given_splits_are_counted(tmp_path):
    write_table(tmp_path / "train.csv", [("a", "Who?", "x", "Ann"), ("b", "Who?", "x", "Bo")])
    write_table(tmp_path / "val.csv", [("c", "Who?", "x", "Cy")])
    test_rows = zip("defg", ["Who?"] * 4, "xxxx", ["ann", "Ann", "Cy", "Di"], strict=True)
    write_table(tmp_path / "test.csv", test_rows)
    assert open_directory(tmp_path).notes("test") == {
        "from groups that are also in train": 2,
        "from groups that are also in val": 1,
    }


@pytest.mark.parametrize("name", ["questions.csv", "labels.csv"])
def test_split_column_divides_one_table(name, tmp_path):
    rows = [(1, "a", "Train"), (1, "b", "validation"), (2, "c", "test"), (2, "d", "train")]
    write_table(tmp_path / name, [(*row, "Who?") for row in rows], "id,clip,split,question")
    dataset = open_directory(tmp_path)
    clips = {split: [q.clip for q in dataset.load(split)] for split in dataset.splits()}
    assert clips == {"train": ["a", "d"], "val": ["b"], "test": ["c"]}


@pytest.mark.parametrize("value", ["trian", "trainval", ""])
def test_unknown_split_value_is_refused(value, tmp_path):
    rows = [("a", "Who?", "train"), ("b", "Who?", value)]
    write_table(tmp_path / "questions.csv", rows, "clip,question,split")
    with pytest.raises(ReelqaError, match=f"line 3, field 'split'.*{value}"):
        open_directory(tmp_path)


def test_split_in_both_a_column_and_a_file_is_refused(tmp_path):
    for name in ("questions.csv", "test.csv"):
        write_table(tmp_path / name, [("a", "Who?", "test")], "clip,question,split")
    with pytest.raises(ReelqaError, match=r"test\.csv.*questions\.csv"):
        open_directory(tmp_path)


@pytest.mark.parametrize(("group_count", "fold_count"), [(4, 2), (5, 5), (9, 4), (46, 5)])
def test_folds_partition_the_groups(group_count, fold_count, tmp_path):
    rows = create_rows(group_count, seed=fold_count)
    write_table(tmp_path / "questions.csv", rows)
    folds = load_folds(tmp_path, fold_count)
    assert sorted(q.clip for fold in folds for q in fold["test"]) == sorted(row[0] for row in rows)
    for fold in folds:
        assert all(fold.values())
        assert sum(map(len, fold.values())) == len(rows)
        assert sum(len(get_groups(questions)) for questions in fold.values()) == group_count


def test_folds_are_stratified(tmp_path):
    rows = [(f"c{n}", "What?", "owl" if n < 10 else "cat", f"g{n // 2}") for n in range(100)]
    write_table(tmp_path / "questions.csv", rows)
    counts = [Counter(q.answer for q in fold["test"]) for fold in load_folds(tmp_path, 5)]
    assert counts == [{"owl": 2, "cat": 18}] * 5


def test_folds_do_not_depend_on_row_order(tmp_path):
    rows = create_rows(15)
    results = []
    for ordered_rows in (rows, rows[::-1]):
        write_table(tmp_path / "questions.csv", ordered_rows)
        results.append([list(map(set, fold.values())) for fold in load_folds(tmp_path, 3)])
    assert results[0] == results[1]


def test_folds_pool_the_answered_splits_with_distinct_ids(tmp_path):
    for split, answer in zip(SPLITS, ("cat", "cat", ""), strict=True):
        rows = [(number, f"{split}{number}", "What?", answer) for number in range(3)]
        write_table(tmp_path / f"{split}.csv", rows, "id,clip,question,answer")
    ids = {question.id for fold in load_folds(tmp_path, 3) for question in fold["test"]}
    assert ids == {f"{split}/{number}" for split in ("train", "val") for number in range(3)}


def test_fewer_groups_than_folds_are_named(tmp_path):
    write_table(tmp_path / "questions.csv", create_rows(3))
    with pytest.raises(ReelqaError, match=r"--folds 5.*g0, g1, g2"):
        load_folds(tmp_path, 5)


def test_class_in_one_group_is_refused(tmp_path):
    write_table(tmp_path / "questions.csv", [*create_rows(9), ("x", "What?", "emu", "g4")])
    with pytest.raises(ReelqaError, match=r"'emu'.*g4"):
        load_folds(tmp_path, 3)


def test_class_absent_from_a_test_fold_is_logged_and_always_trained_on(tmp_path, capsys):
    rare_rows = [("x", "What?", "emu", "g4"), ("y", "What?", "emu", "g7")]
    write_table(tmp_path / "questions.csv", create_rows(12) + rare_rows)
    folds = load_folds(tmp_path, 3)
    assert "'emu' is absent" in capsys.readouterr().err
    assert all("emu" in {question.answer for question in fold["train"]} for fold in folds)


def test_class_weights_equal_scikit_learns():
    labels = [row[2] for row in create_rows(10)]
    assert compute_class_weights(labels) == pytest.approx(compute_sample_weight("balanced", labels))


@pytest.mark.parametrize("cell", ["0.5 2", "0.5; 0:02", '"[0.5, 2]"', '"0.5,2"'])
def test_frame_times_are_parsed(cell, tmp_path):
    write_table(tmp_path / "test.csv", [("a", "Who?", cell)], "clip,question,frame_times")
    assert open_directory(tmp_path).load("test")[0].frame_times == (0.5, 2)


@pytest.mark.parametrize("cell", ["-1", "nan", "soon"])
def test_invalid_frame_time_is_refused(cell, tmp_path):
    write_table(tmp_path / "test.csv", [("a", "Who?", f"1 {cell}")], "clip,question,frame_times")
    with pytest.raises(ReelqaError, match=f"line 2.*{cell}"):
        open_directory(tmp_path).load("test")
