import gzip
import json
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest

from reelqa import ReelqaError
from reelqa.cli import main
from reelqa.datasets import Question, load
from reelqa.datasets.submissions import SubmissionContent
from tests.datasets.helpers import open_directory, write_json

REAL_FILES = [
    ("tvqa", "tvqa/tvqa_test_public.jsonl.gz", 3808),
    ("tvqa-plus", "tvqa_plus/tvqa_plus_val.json.gz", 1596),
    ("tvqa-plus", "tvqa_plus/hold_questions.json.gz", 886),
    ("tgif-action", "tgif_qa/Train_action_question.csv.gz", 20_471),
    ("tgif-action", "tgif_qa/Test_action_question.csv", 1159),
    ("tgif-count", "tgif_qa/Train_count_question.csv.gz", 26_839),
    ("tgif-count", "tgif_qa/Test_count_question.csv", 1826),
    ("tgif-transition", "tgif_qa/Test_transition_question.csv", 3196),
    ("tgif-frameqa", "tgif_qa/Test_frameqa_question.csv.gz", 7056),
    ("msvd-qa", "msvd_qa/train_qa.json.gz", 30_933),
    ("msvd-qa", "msvd_qa/val_qa.json", 6415),
    ("msvd-qa", "msvd_qa/test_qa.json", 6618),
    ("msrvtt-qa", "msrvtt_qa/val_qa.json", 6129),
    ("egovqa", "egovqa/qa_data.json", 488),
    ("egovqa", "egovqa/qa.csv", 488),
    ("youtube2text-qa", "youtube2text_qa/valid.json.gz", 6481),
    ("youtube2text-qa", "youtube2text_qa/test.json", 2279),
    ("nextqa", "nextqa/val.csv", 4996),
    ("nextqa", "nextqa/test.csv", 4433),
    ("activitynet-qa", "activitynet_qa/train_q.json.gz", 32_000),
    ("activitynet-qa", "activitynet_qa/val_q.json.gz", 18_000),
    ("activitynet-qa", "activitynet_qa/test_q.json.gz", 8000),
    ("intentqa", "intentqa/val.csv.gz", 2044),
    ("video-mme", "video_mme/videomme.json.gz", 2700),
    ("longvideobench", "longvideobench/lvb_val.json.gz", 1337),
]


def read_file(name, path):
    return list(open_directory(path.parent, name).read_file(path))


def score_predictions(predictions, name, directory, split, tmp_path, capsys):
    file = write_json(tmp_path / "predictions.json", predictions)
    flags = ["--dataset", name, "--annotations", str(directory), "--split", split, "--json"]
    assert main(["score", str(file), *flags]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(("dataset", "file", "rows"), REAL_FILES)
def test_real_files_load_whole(dataset, file, rows, shared):
    assert len(read_file(dataset, shared / "data" / file)) == rows


def test_egovqa_csv_equals_its_json(shared):
    directory = shared / "data/egovqa"
    from_csv = read_file("egovqa", directory / "qa.csv")
    assert from_csv == read_file("egovqa", directory / "qa_data.json")


@pytest.mark.parametrize("fold", range(3))
def test_egovqa_fold_partitions_the_recordings(fold, shared):
    dataset = open_directory(shared / "data/egovqa", "egovqa", fold=fold)
    clips = [{q.clip for q in dataset.load(split)} for split in ("train", "val", "test")]
    assert sum(map(len, clips)) == len(set.union(*clips)) == 16


def test_youtube2text_choices_are_shuffled(shared):
    questions = load("youtube2text-qa", shared / "data/youtube2text_qa", "val")
    answer_counts = Counter(question.answer for question in questions)
    assert all(1500 < answer_counts[index] < 1750 for index in range(4))


def test_msvd_alias_is_the_youtube_name(shared):
    assert load("msvd-qa", shared / "data/msvd_qa", "train")[0].aliases == ("-4wsuPCjDBc_5_15",)


def test_tgif_holds_out_a_tenth_of_the_clips(shared):
    dataset = open_directory(shared / "data/tgif_qa", "tgif-action")
    train, val = dataset.load("train"), dataset.load("val")
    assert len(train) + len(val) == 20_471
    assert not {q.clip for q in train} & {q.clip for q in val}
    assert 0.08 < len(val) / 20_471 < 0.12


def test_missing_split_error_names_the_file(shared):
    with pytest.raises(ReelqaError, match=r"Train_transition_question\.csv"):
        load("tgif-transition", shared / "data/tgif_qa", "train")


def test_published_nextqa_predictions(shared, capsys):
    directory = shared / "data/nextqa"
    flags = ["--dataset", "nextqa", "--annotations", str(directory), "--json"]
    assert main(["score", str(directory / "HGA-bert-ft-h256-val.json"), *flags]) == 0
    scores = json.loads(capsys.readouterr().out)
    families = [scores["groups"][name] for name in ("causal", "temporal", "descriptive")]
    percentages = [round(100 * group["accuracy"], 2) for group in (scores, *families)]
    assert percentages == [49.74, 46.26, 50.74, 59.33]


def load_tvqa_rows(directory, *changes):
    row = {"qid": 9, "vid_name": "s1", "q": "Why? ", **{f"a{i}": str(i) for i in range(5)}}
    lines = [json.dumps(row | change) for change in changes]
    (directory / "tvqa_val.jsonl").write_text("\n\n".join(lines))
    return load("tvqa", directory, "val")


def test_tvqa_row_is_parsed(tmp_path):
    [question] = load_tvqa_rows(tmp_path, {"ts": "26.2-34.4", "answer_idx": 2})
    assert question == Question("9", "s1", "Why?", tuple("01234"), 2, (26.2, 34.4))


def test_tvqa_row_may_lack_span_and_answer(tmp_path):
    [question] = load_tvqa_rows(tmp_path, {"ts": "NaN-NaN"})
    assert (question.span, question.answer) == (None, None)


@pytest.mark.parametrize(
    ("change", "pattern"),
    [({"answer_idx": 5}, "line 3, field 'answer_idx'.*5"), ({}, "line 3.*id 9 .*line 1")],
)
def test_invalid_tvqa_row_is_rejected(change, pattern, tmp_path):
    with pytest.raises(ReelqaError, match=pattern):
        load_tvqa_rows(tmp_path, {}, change)


def test_activitynet_groups_free_answer_types(shared, tmp_path, capsys):
    directory = shared / "data/activitynet_qa"
    answers = json.loads(gzip.decompress((directory / "test_a.json.gz").read_bytes()))
    predictions = [{"question_id": row["question_id"], "answer": "yes"} for row in answers]
    scores = score_predictions(predictions, "activitynet-qa", directory, "test", tmp_path, capsys)
    free = [row["answer"] == "yes" for row in answers if row["type"] >= 3]
    assert scores["groups"]["free"] == {"accuracy": sum(free) / 5600, "questions": 5600}
    assert scores["groups"]["free: yes/no"]["questions"] == 2094


def test_activitynet_clip_has_the_download_prefix(shared):
    question = load("activitynet-qa", shared / "data/activitynet_qa", "test")[0]
    assert (question.clip, question.aliases) == ("v_1QIUV7WYKXg", ("1QIUV7WYKXg",))


def test_activitynet_requires_an_exact_match(tmp_path):
    dataset = open_directory(tmp_path, "activitynet-qa")
    question = Question("1", "clip", "Is it?", answer="no")
    assert [dataset.credit(question, answer) for answer in ("no", "No", "no.")] == [1, 0, 0]


def test_intentqa_merges_before_and_after(shared):
    questions = load("intentqa", shared / "data/intentqa", "val")
    assert Counter(q.groups[1] for q in questions) == {"CW": 1185, "CH": 334, "TN": 525}
    assert questions[0].id == "13884124143_1"


def test_video_mme_parquet_equals_its_json(shared, tmp_path):
    directory = shared / "data/video_mme"
    rows = json.loads(gzip.decompress((directory / "videomme.json.gz").read_bytes()))
    (tmp_path / "videomme").mkdir()
    release = tmp_path / "videomme/test-00000-of-00001.parquet"
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), release)
    questions = load("video-mme", tmp_path, "test")
    assert questions == load("video-mme", directory, "test")
    assert (questions[0].clip, questions[0].choices[2]) == ("fFjv93ACGo8", "Berries.")


def test_video_mme_results_file_is_scored(shared, tmp_path, capsys):
    directory = shared / "data/video_mme"
    rows = json.loads(gzip.decompress((directory / "videomme.json.gz").read_bytes()))
    results = [{"questions": [{**row, "response": "The best answer is C."}]} for row in rows]
    scores = score_predictions(results, "video-mme", directory, "test", tmp_path, capsys)
    long = [row["answer"] == "C" for row in rows if row["duration"] == "long"]
    assert scores["accuracy"] == sum(row["answer"] == "C" for row in rows) / 2700
    assert scores["groups"]["duration: long"] == {"accuracy": sum(long) / 900, "questions": 900}


def test_longvideobench_has_three_to_five_choices(shared):
    questions = load("longvideobench", shared / "data/longvideobench", "val")
    assert {len(question.choices) for question in questions} == {3, 4, 5}
    assert len({question.clip for question in questions}) == 753


@pytest.fixture
def longvideobench(tmp_path):
    def create_row(clip):
        question = {"id": clip, "question": "Why?", "candidates": ["x", "y", "z"]}
        files = {"video_path": f"{clip}.mp4", "subtitle_path": f"{clip}_en.json"}
        return {**question, **files, "starting_timestamp_for_subtitles": 60, "duration": 10.0}

    write_json(tmp_path / "lvb_test_wo_gt.json", list(map(create_row, ["a", "b", "silent"])))
    times = [("00:00:10.000", "00:00:12.000"), ("00:00:59.000", "00:01:02.500")]
    times += [("00:01:20.000", "00:01:21.000")]
    lines = [{"start": start, "end": end, "line": start} for start, end in times]
    write_json(tmp_path / "subtitles/a_en.json", lines)
    write_json(tmp_path / "subtitles/b_en.json", [{"timestamp": [63.0, None], "text": " Hi"}])
    return open_directory(tmp_path, "longvideobench")


def test_longvideobench_clip_may_lack_subtitles(longvideobench):
    names = longvideobench.resolve_clips(longvideobench.subtitles, "subtitles")
    assert names == {"a": "a", "b": "b"}


@pytest.mark.parametrize(("clip", "cue"), [("a", (0, 2.5, "00:00:59.000")), ("b", (3, 10, "Hi"))])
def test_longvideobench_cue_times_are_relative_to_the_clip(clip, cue, longvideobench):
    assert longvideobench.subtitles[clip] == [cue]


def test_longvideobench_test_split_has_no_answers(longvideobench):
    assert longvideobench.load("test")[0].answer is None


def test_longvideobench_submission_has_letters(longvideobench, tmp_path):
    path = tmp_path / "out.json"
    longvideobench.submission.write(path, SubmissionContent({"test": {"a": 2}}, None, True))
    assert json.loads(path.read_text()) == {"a": "C"}
    assert longvideobench.submission.is_submission_file(path)
