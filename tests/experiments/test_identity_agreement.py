"""Resume, sweeps and reports agree on whether a change to any option makes another run.

Each case really runs both commands, on a copy of the synthetic data in tests/format2.
"""

import shutil
from contextlib import chdir
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import NamedTuple

import pytest

from reelqa import ReelqaError
from reelqa.cluster import ClusterOptions
from reelqa.experiments.report import build_report
from reelqa.experiments.sweep.grid import Grid
from reelqa.experiments.sweep.planning import Planner, assign_directories
from reelqa.experiments.zero_shot import ZeroShotOptions, zero_shot
from reelqa.extract import TextOptions, embed
from reelqa.runs.run import Run
from reelqa.train import TrainOptions, train
from tests.features import tiny
from tests.inference import tiny_chat
from tests.support import ROOT

IN_PROCESS = ClusterOptions(workers=0)
DATASET_SOURCE = """
from dataclasses import dataclass
from reelqa.datasets import Dataset, Question

@dataclass(kw_only=True)
class Colours(Dataset):
    unused: int = 0
    folds = 2

    def own_splits(self):
        return ["train", "val"]

    def read(self, split):
        for index in range(2) if split == "train" else range(2, 4):
            yield Question(f"q{index}", f"c{index}", "Which?", ("red", "blue"), index % 2)

    def extra_questions(self, directory, classes):
        return []
"""

SAME = "same"
DIFFERENT = "different"
CONTINUATION = "continuation"  # another run, into which the first can be resumed


class Case(NamedTuple):
    option: str
    value: object
    expected: str = DIFFERENT
    base: tuple[tuple[str, object], ...] = ()
    """Options of both runs, without which `option` does not apply."""


OUTSIDE_DATASET = (("dataset", "colours.py:Colours"),)
MLB = (("fusion", "mlb"), ("fusion_dim", 4))
DCCA = (("fusion", "dcca"),)
HME = (("model", "hme"),)
TRANSFORMER = (
    ("model", "transformer"),
    ("width", 8),
    ("model_options", ("pair_buckets=32",)),
    ("word_vectors", "none"),
)
DATASET_CASES = [
    Case("dataset", "colours.py:Colours"),
    Case("dataset_options", ("unused=1",), base=OUTSIDE_DATASET),
    Case("fold", 1, base=OUTSIDE_DATASET),
    Case("annotations", Path("table-copy"), SAME),
    Case("annotations", Path("table-edited")),
    Case("encoding", "latin-1", SAME),
    Case("columns", ("question=question",), SAME),
    Case("verbatim_cells", True, SAME),
    Case("store", Path("store-copy"), SAME),
    Case("blind", True),
    Case("no_timestamps", True),
    Case("folds", 3, base=(("folds", 2),)),
]
CLIPS = (("clips", (Path("clips"),)), ("frame_count", 1))
FINE_TUNED = (("model", "chat"), ("streams", ()), ("text", None), ("width", None), *CLIPS)
GENERATIVE = (("weights", "chat"), ("store", None), *CLIPS)


def list_frame_cases(base):
    """The options that zero-shot and fine-tuned runs share."""
    return [
        Case("frame_count", 2, base=base),
        Case("frame_selection", "query", base=(*base, ("store", Path("store")))),
        Case("frames_as", "images", base=base),
        Case("frame_size", 8, base=base),
        Case("folder_fps", 5, base=base),
        Case("processor_options", ("do_normalize=false",), base=base),
        Case("prompt", "Select: {question} {choices}", base=base),
        Case("max_new_tokens", 2, base=base),
        Case("speech", "none", base=base),
        Case("clips", (Path("clips-copy"),), SAME, base),
        Case("relative_names", True, SAME, base),
    ]


TRAINING_CASES = [
    *DATASET_CASES,
    *list_frame_cases(FINE_TUNED),
    Case("feature", "frames-copy", base=(*FINE_TUNED, ("frame_selection", "query"))),
    Case("select_metric", "macro_f1", base=(*HME, ("annotations", Path("table-classes")))),
    Case("balance_classes", True),
    Case("tag_all_cues", True, base=(("streams", ("S",)),)),
    Case("tag_all_cues", True, SAME),
    Case("model", "hme"),
    Case("model_options", ("hidden_scorer=true",)),
    Case("fusion", "no-question"),
    Case("fusion_options", ("output_dropout=0.3",), base=MLB),
    Case("streams", ("S",)),
    Case("text", "glove"),
    Case("word_vectors", "bert", base=TRANSFORMER),
    Case("joint_text", False, base=TRANSFORMER),
    Case("extra_data", Path("table"), base=OUTSIDE_DATASET),
    Case("skip_missing", True),
    Case("rename", ("frames=frames",), SAME),
    Case("seed", 1),
    Case("epochs", 2, CONTINUATION),
    Case("epochs", 2, base=(("schedule", "cosine"),)),
    Case("patience", 1000, CONTINUATION),
    Case("keep", "last"),
    Case("validate_every", 5000),
    Case("batch_size", 64),
    Case("accumulate", 2, SAME),
    Case("accumulate", 2, base=DCCA),
    Case("optimizer", "adam"),
    Case("learning_rate", 0.01),
    Case("weight_decay", 0.5),
    Case("schedule", "linear"),
    Case("warmup_epochs", 0.5),
    Case("clip_norm", 2.5),
    Case("label_smoothing", 0.2),
    Case("average_epochs", 0.5),
    Case("precision", "fp32"),
    Case("trackers", ("tensorboard",), SAME),
    Case("checkpoint_seconds", 10, SAME),
    Case("init_from", Path("initial")),
    Case("width", 4),
    Case("fusion_dim", 6, base=MLB),
    Case("fusion_dim", 6, SAME),
    Case("slots", 2, base=HME),
    Case("glimpses", 3, SAME),
    Case("hidden_scorer", True),
    Case("dcca_weight", 0.5, base=DCCA),
    Case("max_rows", 2),
    Case("max_regions", 2),
    Case("max_tokens", 50),
    Case("thinning", "egovqa"),
    Case("unit_rows", False),
]
ZERO_SHOT_CASES = [
    *(case for case in DATASET_CASES if case.option != "blind"),
    *list_frame_cases(GENERATIVE),
    Case("protocol", "none", SAME, GENERATIVE),
    Case("blind", True, base=GENERATIVE),
    Case("tag_all_cues", True, base=GENERATIVE),
    Case("precision", "bfloat16", base=GENERATIVE),
    Case("frame_count", 2),
    Case("prompt", "a video of {answer}"),
    Case("scoring", "reply", base=GENERATIVE),
    Case("rotate", True, base=GENERATIVE),
    Case("captions", ("red=a red square",)),
    Case("feature", "frames-copy", SAME),
    Case("sample", 1000, SAME),
    Case("skip_missing", True, SAME),
]
TABLE = {"dataset": "custom", "annotations": Path("table"), "store": Path("store")}
TRAINING = {
    "model": "tvqa",
    "streams": ("I",),
    "text": "learned",
    "width": 2,
    "epochs": 1,
    "trackers": ("none",),
}


def create_training_options(changes):
    return TrainOptions(**TABLE | TRAINING | changes)


def run_training(changes, directory):
    train(create_training_options(changes), directory)


def run_zero_shot(changes, directory):
    options = TABLE | changes
    weights = options.pop("weights", "encoder")
    zero_shot(weights, ZeroShotOptions(**options), directory, "val", IN_PROCESS)


def write_class_tables(directory):
    directory.mkdir()
    for split, clip in (("train", "c0"), ("val", "c6")):
        rows = [f"{clip},Is it {index}?,{('yes', 'no')[index % 2]}" for index in range(8)]
        (directory / f"{split}.csv").write_text("\n".join(["clip,question,answer", *rows]))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    directory = tmp_path_factory.mktemp("identity")
    with chdir(directory):
        for name in ("table", "store", "clips", "encoder"):
            ignore = shutil.ignore_patterns("tokens-*")
            shutil.copytree(ROOT / "tests/format2" / name, name, ignore=ignore)
        shutil.copytree("store/frames", "store/frames-copy")
        Path("colours.py").write_text(DATASET_SOURCE)
        Path("glove.txt").write_text("red 1 2\nblue 3 4\n")
        glove = TextOptions(text=("glove",), glove_weights="glove.txt")
        embed("custom", Path("table"), Path("store"), glove, IN_PROCESS)
        for name in ("table", "store", "clips"):
            shutil.copytree(name, f"{name}-copy")
        validation = shutil.copytree("table", Path("table-edited")) / "val.csv"
        validation.write_text("\n".join(validation.read_text().splitlines()[:-1]))
        write_class_tables(Path("table-classes"))
        tiny_chat.save("smolvlm", Path("chat"))
        tiny.save_bert(Path("bert"))
        run_training({}, Path("initial"))
    return directory


@pytest.fixture(scope="module")
def get_base_run(tmp_path_factory):
    @cache
    def create_run(run_command, base):
        directory = tmp_path_factory.mktemp("base") / "run"
        run_command(dict(base), directory)
        return directory

    return create_run


@pytest.fixture(autouse=True)
def _in_project(project, monkeypatch, without_gpu):
    monkeypatch.chdir(project)


def is_resumed(run_command, changes, first, directory):
    try:
        run_command(changes, shutil.copytree(first, directory))
    except ReelqaError as error:
        if str(directory) not in str(error):
            raise
        return False
    return True


def is_duplicate_in_report(first, second):
    try:
        sections = build_report([first, second])
    except ReelqaError as error:
        if f"{first} and {second}" not in str(error):
            raise
        return True
    is_fold = Run.open(first).record.settings.get("folds")  # one fold alone makes no row
    run_count = sum(len(row.seeds) for section in sections for row in section.rows)
    assert run_count == (0 if is_fold else 2)
    return False


def is_reused_by_sweep(changes, first):
    options = create_training_options(changes)
    planned = Planner().plan(Grid(seeds=(options.seed,)), options)
    directories, _ = assign_directories(planned, {"first": Run.open(first).record})
    return "first" in directories


def format_case(case):
    return f"{case.option}-{case.expected}"


@pytest.mark.parametrize(
    ("options_class", "cases"), [(TrainOptions, TRAINING_CASES), (ZeroShotOptions, ZERO_SHOT_CASES)]
)
def test_every_option_has_a_case(options_class, cases):
    assert {case.option for case in cases} == {field.name for field in fields(options_class)}


@pytest.mark.parametrize("case", TRAINING_CASES, ids=format_case)
@pytest.mark.slow
def test_trained_runs(case, get_base_run, tmp_path):
    first = get_base_run(run_training, case.base)
    changes = {**dict(case.base), case.option: case.value}
    run_training(changes, tmp_path / "second")
    assert {
        "resume": is_resumed(run_training, changes, first, tmp_path / "resumed"),
        "sweep": is_reused_by_sweep(changes, first),
        "report": is_duplicate_in_report(first, tmp_path / "second"),
    } == {
        "resume": case.expected != DIFFERENT,
        "sweep": case.expected == SAME,
        "report": case.expected == SAME,
    }


@pytest.mark.parametrize("case", ZERO_SHOT_CASES, ids=format_case)
def test_zero_shot_runs(case, get_base_run, tmp_path):
    """`sweep` only trains, so it has no verdict on these."""
    first = get_base_run(run_zero_shot, case.base)
    second = tmp_path / "second"
    changes = {**dict(case.base), case.option: case.value}
    run_zero_shot(changes, second)
    verdicts = {
        "resume": is_resumed(run_zero_shot, changes, first, tmp_path / "resumed"),
        "report": is_duplicate_in_report(first, second),
    }
    assert verdicts == dict.fromkeys(verdicts, case.expected == SAME)
