import json
import shutil

import pytest

from reelqa.runs.run import Run
from reelqa.train import TrainOptions, evaluate, train
from tests.support import write_tiny_dataset


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("trained")
    (data := directory / "data").mkdir()
    options = TrainOptions(
        dataset="tvqa",
        annotations=data,
        store=write_tiny_dataset(data),
        streams=("V", "I"),
        width=8,
        epochs=2,
        trackers=("none",),
    )
    run = train(options, directory / "run")
    evaluate(run.path, "test")
    return run


@pytest.fixture
def variant(trained, tmp_path):
    """Write the record and results of a run with other options, or other correct answers.

    `val` and `test` are the indices of its correct answers, among 15 and 10 questions. `record`
    replaces keys of run.json, `result` edits each result, and `overrides` extends its departures.
    """

    def write_variant(
        name, val=range(9), test=range(5), record=None, result=None, overrides=(), **options
    ):
        path = tmp_path / "runs" / name
        shutil.copytree(trained.path, path, ignore=shutil.ignore_patterns("*.safetensors"))
        for split, correct_indices in (("test", test), ("val", val)):
            content = trained.read_json(f"results-{split}")
            marks = [int(index in correct_indices) for index in range(len(content["id"]))]
            content["marks"][""] = marks
            content["scores"]["accuracy"] = sum(marks) / len(marks)
            content["scores"].pop("warnings", None)
            if result:
                result(content)
            (path / f"results-{split}.json").write_text(json.dumps(content))
        stored = trained.read_json("run")
        stored["val"] = content["scores"]
        stored["options"] |= options
        stored["departures"] += overrides
        (path / "run.json").write_text(json.dumps(stored | (record or {})))
        return Run.open(path)

    return write_variant
