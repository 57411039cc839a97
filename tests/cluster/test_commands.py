"""Whole commands with clips and stores in a bucket, on a worker that has its own directories."""

import json

import numpy as np
import pytest
from PIL import Image

from reelqa import open_store
from reelqa.cli import main
from reelqa.store import text_key
from tests.extract.test_own_extractor import write_extractor
from tests.support import ROOT

pytestmark = pytest.mark.slow

PREDICTOR = f"{ROOT}/examples/brightness_predictor.py:Brightness"
COLOURS = f"{ROOT}/examples/colour_extractor.py:Colours"
LEVELS = {"night": 0, "day": 255}
TEXT_EXTRACTOR = """
    source = "text"

    def __init__(self, weights):
        self.layouts = {"own": Layout.dense(1, timed=False)}

    def compute(self, texts):
        return {"own": [[[len(text)]] for text in texts]}
"""


def run_reelqa(*arguments):
    assert main(list(map(str, arguments))) == 0


@pytest.fixture
def clips(bucket, tmp_path):
    for name, level in LEVELS.items():
        Image.new("RGB", (8, 8), (level,) * 3).save(tmp_path / "frame.png")
        for number in (1, 2):
            (bucket / f"clips/{name}/{number}.png").upload_file(tmp_path / "frame.png")
    return bucket / "clips"


@pytest.fixture
def dataset_flags(tmp_path):
    rows = ["clip,question,a0,a1,answer", *(f"{name},When?,night,day,{name}" for name in LEVELS)]
    (tmp_path / "questions").mkdir()
    (tmp_path / "questions/val.csv").write_text("\n".join(rows))
    return ["--dataset", "custom", "--annotations", tmp_path / "questions"]


def test_a_worker_extracts_from_a_bucket_to_a_store_in_it(clips, bucket, joined):
    flags = ["--features", COLOURS, "--scheduler", joined.scheduler]
    run_reelqa("extract", clips, "--store", bucket / "store", *flags)
    store = open_store(bucket / "store")
    assert {name: np.mean(store.read("colours", name)) for name in LEVELS} == {"night": 0, "day": 1}


def test_a_worker_embeds_text_into_a_store_in_a_bucket(dataset_flags, bucket, joined, tmp_path):
    flags = ["--text", write_extractor(tmp_path, TEXT_EXTRACTOR), "--scheduler", joined.scheduler]
    run_reelqa("embed", *dataset_flags, "--store", bucket / "store", *flags)
    assert open_store(bucket / "store").read("own", text_key("When?")).tolist() == [[5]]


@pytest.mark.parametrize("clip_input", ["{clips}", "@{clips}/list.txt"])
def test_a_worker_answers_about_clips_in_a_bucket(
    clip_input, clips, dataset_flags, joined, s3_server, tmp_path, capsys
):
    (clips / "list.txt").write_bytes("\n".join(LEVELS).encode())
    flags = ["--clips", clip_input.format(clips=clips), "--scheduler", joined.scheduler]
    run_reelqa("zero-shot", PREDICTOR, *dataset_flags, *flags, "--out", tmp_path / "run")
    assert "accuracy 100.00% (2 questions)" in capsys.readouterr().out

    s3_server.requests.clear()
    run_reelqa("evaluate", tmp_path / "run", "--split", "val", "--trust-code")
    assert not [r for r in s3_server.requests if r.method == "GET" and r.path.endswith(".png")]


def test_ask_reads_a_clip_in_a_bucket(clips, capsys):
    run_reelqa("ask", PREDICTOR, clips / "day", "When?", "--choices", "night", "day", "--json")
    assert json.loads(capsys.readouterr().out)["answer"] == "day"


def test_show_draws_a_clip_in_a_bucket(clips, tmp_path):
    run_reelqa("extract", clips, "--store", tmp_path / "s", "--features", COLOURS, "--workers", 0)
    run_reelqa("show", tmp_path / "s", "night", "--out", tmp_path / "sheet.png")
    black_share = np.mean(np.asarray(Image.open(tmp_path / "sheet.png").convert("L")) == 0)
    assert black_share > 0.2
