import gzip
import json

import pyarrow
import pyarrow.csv
import pyarrow.parquet
import pytest

from reelqa import ReelqaError
from reelqa.datasets import load
from tests.datasets.helpers import open_directory, write_json

TWO_QUESTIONS = [("k.mp4", "Who?", "ann"), ("k.mp4", "Why?", "fun")]


def create_turns(role_key, text_key, *turns):
    return [{role_key: role, text_key: text} for role, text in turns]


def load_content(directory, content, *columns):
    write_json(directory / "test.json", content)
    return open_directory(directory, columns=columns).load("test")


def write_shards(directory, split_name, rows, count=2):
    directory.mkdir(parents=True, exist_ok=True)
    table = pyarrow.Table.from_pylist(rows)
    size = -(-len(rows) // count)
    for index in range(count):
        path = directory / f"{split_name}-{index:05}-of-{count:05}.parquet"
        pyarrow.parquet.write_table(table.slice(index * size, size), path)


def read_gzipped_json(path):
    return json.loads(gzip.decompress(path.read_bytes()))


PAIRS = [{"question": "Who?", "answer": "Ann"}, {"question": "Why?", "answer": "fun"}]
LLAVA_TURNS = [("human", "<video>\nWho?"), ("gpt", "Ann"), ("human", "Why?"), ("gpt", "fun")]
CHAT_TURNS = [
    ("system", "Be brief."),
    ("user", [{"type": "video", "video": "k.mp4"}, {"type": "text", "text": "Who?"}]),
    ("assistant", "Ann"),
    ("user", "Why?"),
    ("assistant", [{"type": "text", "text": "fun"}]),
]


@pytest.mark.parametrize(
    "content",
    [
        [{"id": 1, "video": "k.mp4", "conversations": create_turns("from", "value", *LLAVA_TURNS)}],
        [{"videos": ["k.mp4"], "conversations": create_turns("from", "value", *LLAVA_TURNS)}],
        [{"messages": create_turns("role", "content", *CHAT_TURNS)}],
        [{"id": 1, "video": "k.mp4", "questions": PAIRS}],
        {"video": "k.mp4", "qa": PAIRS},
        {"k": {"metadata": {"video_id": "k.mp4", "num_frames": 9}, "qa": PAIRS}},
        [{"id": n, "data": {"video": "k.mp4", **pair}} for n, pair in enumerate(PAIRS)],
        [{"video": {"path": "k.mp4", "fps": 30}, **pair} for pair in PAIRS],
    ],
)
def test_nested_layouts_need_no_option(content, tmp_path):
    assert [(q.clip, q.text, q.answer) for q in load_content(tmp_path, content)] == TWO_QUESTIONS


def test_conversation_out_of_order_is_refused(tmp_path):
    turns = create_turns("from", "value", ("human", "Who?"), ("human", "Why?"))
    with pytest.raises(ReelqaError, match=r"item 1, field 'conversations': turn 2.*'human'"):
        load_content(tmp_path, [{"video": "k", "conversations": turns}])


def test_columns_takes_dotted_paths(tmp_path):
    row = {
        "task": {"film": "k.mp4", "ask": "Who?", "replies": [{"name": "Al"}, {"name": "Bo"}]},
        "results": [{"value": {"picked": ["Bo"], "range": [1, 2]}}],
        "log": {"start": "noon"},
    }
    columns = ["clip=task.film", "question=task.ask", "choices=task.replies.name", "ignore=log"]
    columns += ["answer=results.0.value.picked.0", "span=results.0.value.range"]
    [q] = load_content(tmp_path, [row], *columns)
    expected = ("k.mp4", "Who?", ("Al", "Bo"), 1, (1, 2))
    assert (q.clip, q.text, q.choices, q.answer, q.span) == expected


def test_dotted_path_into_a_list_of_questions(tmp_path):
    items = [{"ask": "Who?", "reply": "Ann"}, {"ask": "Why?", "reply": "fun"}]
    content = [{"video": "k.mp4", "items": items}]
    questions = load_content(tmp_path, content, "question=items.ask", "answer=items.reply")
    assert [(q.clip, q.text, q.answer) for q in questions] == TWO_QUESTIONS


def test_dotted_path_into_json_in_a_csv_cell(tmp_path):
    (tmp_path / "test.csv").write_text('clip,data\nk,"{""ask"": ""Who?""}"')
    assert open_directory(tmp_path, columns=["question=data.ask"]).load("test")[0].text == "Who?"


def test_absent_dotted_path_is_refused(tmp_path):
    with pytest.raises(ReelqaError, match=r"data\.kind"):
        load_content(tmp_path, [{"data": {"clip": "k", "question": "Who?"}}], "type=data.kind")


def test_parquet_structs_may_be_null(tmp_path):
    video = {"bytes": b"\0", "path": "k.mp4"}
    spans = [{"start": 1.5, "end": 2}, None]
    rows = [{"video": video, "question": "Who?", "options": ["x", "y"], "span": s} for s in spans]
    write_shards(tmp_path, "test", rows, count=1)
    questions = [(q.clip, q.choices, q.span) for q in load("custom", tmp_path, "test")]
    assert questions == [("k.mp4", ("x", "y"), (1.5, 2)), ("k.mp4", ("x", "y"), None)]


def test_shards_are_read_in_order(tmp_path):
    rows = [{"clip": str(number), "question": "Who?"} for number in range(6)]
    write_shards(tmp_path / "data", "validation", rows, count=3)
    assert [question.clip for question in load("custom", tmp_path, "val")] == list("012345")


@pytest.mark.parametrize("index", [0, 2])
def test_missing_shard_is_refused(index, tmp_path):
    write_shards(tmp_path, "test", [{"clip": c, "question": "Who?"} for c in "abc"], count=3)
    (tmp_path / f"test-{index:05}-of-00003.parquet").unlink()
    with pytest.raises(ReelqaError, match=r"of-00003.*3 shards"):
        load("custom", tmp_path, "test")


def test_id_repeated_in_another_shard_is_refused(tmp_path):
    write_shards(tmp_path, "test", [{"id": 7, "clip": c, "question": "Who?"} for c in "ab"])
    with pytest.raises(ReelqaError, match=r"id 7 .*test-00000"):
        load("custom", tmp_path, "test")


def test_nextqa_hub_release(shared, tmp_path):
    rows = pyarrow.csv.read_csv(shared / "data/nextqa/test.csv").to_pylist()
    write_shards(tmp_path / "MC", "test", rows, count=1)
    write_shards(tmp_path / "OE", "test", [{"video": 1, "question": "Who?", "answer": "Al"}], 1)
    assert load("nextqa", tmp_path, "test") == load("nextqa", shared / "data/nextqa", "test")


def test_activitynet_hub_release(shared, tmp_path):
    directory = shared / "data/activitynet_qa"
    questions, answers = (read_gzipped_json(directory / f"test_{x}.json.gz") for x in "qa")
    rows = [q | a | {"type": str(a["type"])} for q, a in zip(questions, answers, strict=True)]
    write_shards(tmp_path / "data", "test", rows)
    assert load("activitynet-qa", tmp_path, "test") == load("activitynet-qa", directory, "test")


def test_longvideobench_hub_release(shared, tmp_path):
    directory = shared / "data/longvideobench"
    rows = read_gzipped_json(directory / "lvb_val.json.gz")
    for row in rows:
        padded_choices = [*row.pop("candidates"), "N/A", "N/A"][:5]
        row |= {f"option{index}": choice for index, choice in enumerate(padded_choices)}
    write_shards(tmp_path, "validation", rows)
    assert load("longvideobench", tmp_path, "val") == load("longvideobench", directory, "val")


def test_vqa_hub_release(tmp_path):
    row = {"question_id": 5, "image_id": 42, "question": "Who?", "answer_type": "other"}
    row |= {"multiple_choice_answer": "al", "answers": [{"answer": "al", "answer_id": 1}] * 10}
    write_shards(tmp_path, "validation", [row | {"image": {"bytes": b"\0", "path": None}}], 1)
    [question] = load("vqa-v2", tmp_path, "val")
    assert (question.clip, question.answers) == ("COCO_val2014_000000000042", ("al",) * 10)
