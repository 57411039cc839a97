import random
from dataclasses import replace

import pytest

from reelqa import ReelqaError
from reelqa.datasets import DATASETS, Dataset, Question, check_dataset
from tests.datasets.helpers import open_directory, write_json
from tests.support import ROOT

EXAMPLE = f"{ROOT}/examples/folder_dataset.py:ClassFolders"


def create_row(number):
    """One question, under every column name that a built-in dataset reads."""
    numbers = "id qid key video video_id image_id question_id qa_id vid_id"
    names = "vid_name gif_name videoid video_name video_path"
    texts = "q question cam duration domain sub_category task_type answer_type"
    return {
        **dict.fromkeys(numbers.split(), number),
        **dict.fromkeys(names.split(), f"v{number}"),
        **dict.fromkeys(texts.split(), "X"),
        **dict.fromkeys(["answer", "answer_idx", "label", "correct_choice", "start", "end"], 1),
        **{f"a{index}": f"choice {index}" for index in range(6)},
        "candidates": ["0", "1"],
        "multiple_choices": ["0", "2"],
        "multiple_choice_answer": "1",
        "answers": [{"answer": "1"}] * 10,
        "type": 3,
    }


def write_table(path, rows):
    lines = [rows[0].keys(), *(item.values() for item in rows)]
    path.write_text("\n".join("\t".join(map(str, line)) for line in lines))


def write_synthetic_dataset(name, directory):
    """Training or test questions, in the layout of a built-in dataset."""
    file = directory / next(iter(DATASETS[name].files.values()))[0]
    rows = [create_row(number) for number in range(6)]
    if name == "custom":
        write_table(file, [{"clip": item["id"], "question": "X", "answer": 1} for item in rows])
    elif name in ("nextqa", "intentqa"):
        write_table(file, [{**item, "type": "CW"} for item in rows])
    elif name == "video-mme":
        options = {"options": ["A. x", "B. y"], "answer": "B"}
        write_json(directory / "videomme.json", [item | options for item in rows])
    elif name == "egoschema":
        options = {f"option {index}": index for index in range(5)}
        write_json(directory / "questions.json", [{"q_uid": "v", "question": "X", **options}])
    elif name in ("mvbench", "mlvu"):
        for index, task_file in enumerate(next(iter(DATASETS[name].files.values()))):
            write_json(directory / task_file, [create_row(index) | {"question_type": "X"}])
    elif name.startswith("tempcompass"):
        write_json(file, {"v": {"speed": [{"question": "X\nA. x\nB. y", "answer": "B. y"}]}})
    elif name.startswith("vqa"):
        write_json(file, {"data_subtype": "train2014", "questions": rows})
        answers = file.name.replace("OpenEnded_", "").replace("questions", "annotations")
        write_json(directory / answers, {"annotations": rows})
    elif name == "visual-genome":
        write_json(file, [{"qas": rows}])
        write_json(directory / "image_data.json", rows)
    elif name == "visual7w":
        splits = zip(rows, ["train", "val", "test"] * 2, strict=True)
        write_json(file, {"images": [{**r, "split": s, "qa_pairs": [r]} for r, s in splits]})
    elif name == "flickr30k-entities":
        box = "".join(f"<{edge}>2</{edge}>" for edge in ("xmin", "ymin", "xmax", "ymax"))
        annotation = f"<a><object><name>1</name><bndbox>{box}</bndbox></object></a>"
        for relative_path, text in (
            ("Sentences/7.txt", "[/EN#1/people Al]"),
            ("Annotations/7.xml", annotation),
        ):
            (directory / relative_path).parent.mkdir()
            (directory / relative_path).write_text(text)
        file.write_text("7")
    elif file.suffix == ".csv":
        write_table(file, rows)
    else:
        write_json(file, rows)
        write_json(directory / "train_a.json", rows)
        write_json(directory / "data_split.json", [[["0_X"], ["1_X"], ["2_X"]]] * 3)


@pytest.mark.parametrize("name", DATASETS)
def test_every_built_in_dataset_conforms(name, tmp_path):
    write_synthetic_dataset(name, tmp_path)
    assert (
        0
        < sum(check_dataset(name, tmp_path).values())
        <= (20 if name in ("mvbench", "mlvu") else 6)
    )


@pytest.mark.parametrize(
    ("change", "pattern"),
    [
        ({"answer": 2}, "answer.*index.*got 2"),
        ({"answer": "y"}, "answer.*index.*got 'y'"),
        ({"answer": None}, "train.*without answers"),
        ({"choices": ["x", "y"]}, r"tuples.*\['x', 'y'\]"),
        ({"choices": (1, 2)}, "choices.*strings"),
        ({"choices": ()}, "fixed_task.*got 1"),
        ({"id": 7}, "strings.*got 7"),
        ({"id": "same"}, "ids same"),
        ({"span": (2, 1)}, "span ends before"),
        ({"span": (0, float("nan"))}, r"span.*\(0, nan\)"),
        ({"clip": "c"}, "2 of the 2 .* val"),
        ({"colour": 1}, r"TypeError.*test_conformance\.py, line"),
    ],
)
def test_contract_violation_is_reported(change, pattern, tmp_path):
    class Broken(Dataset):
        def read(self, split):
            return [replace(Question("", split, text, ("x", "y"), 1), **change) for text in "pq"]

    with pytest.raises(ReelqaError, match=pattern):
        check_dataset(Broken, tmp_path)


def test_nondeterministic_dataset_is_rejected(tmp_path):
    rng = random.Random(0)

    class Nondeterministic(Dataset):
        def read(self, split):
            return [Question("1", split, str(rng.random()), answer="x")]

    with pytest.raises(ReelqaError, match=r"train.*differs"):
        check_dataset(Nondeterministic, tmp_path)


def test_task_must_be_declared_as_fixed_task(tmp_path):
    class MisnamedTask(Dataset):
        task = "count"

        def read(self, split):
            return [Question("1", split, "How many?", answer=1)]

    with pytest.raises(ReelqaError, match="fixed_task"):
        check_dataset(MisnamedTask, tmp_path)


@pytest.fixture
def class_directories(tmp_path):
    for number in range(20):
        clip = tmp_path / "train" / ("ice_hockey", "tennis")[number % 2] / f"{number}.mp4"
        clip.parent.mkdir(parents=True, exist_ok=True)
        clip.touch()
    return tmp_path


def test_example_dataset_conforms(class_directories):
    assert check_dataset(EXAMPLE, class_directories, question="Which?") == {"train": 18, "val": 2}


def test_example_choices_are_directory_names(class_directories):
    [question, *_] = open_directory(class_directories, EXAMPLE).load("train")
    assert question.choices == ("ice hockey", "tennis")


@pytest.mark.parametrize(
    ("text", "expected"),
    [("Which sport?", {"question": "Which sport?"}), ("What is happening?", {})],
)
def test_settings_omit_defaults(text, expected, tmp_path):
    dataset = open_directory(tmp_path, EXAMPLE, dataset_options=(f"question={text}",))
    assert dataset.settings() == expected


def test_unknown_dataset_option_is_rejected(tmp_path):
    with pytest.raises(ReelqaError, match=r"colour.*question"):
        open_directory(tmp_path, EXAMPLE, dataset_options=("colour=red",))
