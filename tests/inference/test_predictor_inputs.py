"""What a predictor from outside the package can read, and what it may return."""

import json
from dataclasses import replace

import numpy as np
import pytest

import reelqa
from reelqa import ReelqaError
from reelqa.decode import sample_frames
from reelqa.experiments.zero_shot import evaluate_zero_shot, zero_shot
from reelqa.extract import ExtractOptions, extract
from reelqa.util.errors import AbortedError
from tests.inference.conftest import CHOICES, create_choice_rows, write_subtitles, write_table
from tests.support import ROOT

SOURCE = """
import numpy as np
from reelqa.inference import Prediction, ZeroShotPredictor

class Custom(ZeroShotPredictor):
    {declaration}
    def predict(self, questions, source):
        return [{expression} for question in questions]
"""
COLOUR_EXTRACTOR = f"{ROOT}/examples/colour_extractor.py:Colours"


@pytest.fixture
def write_predictor(tmp_path):
    def write(expression, declaration=""):
        path = tmp_path / "custom.py"
        path.write_text(SOURCE.format(expression=expression, declaration=declaration))
        return f"{path}:Custom"

    return write


def test_frames_are_those_of_the_span(write_predictor, data, tmp_path):
    write_table(data.annotations / "val.csv", create_choice_rows(["one"], ["Who?"], start=1, end=2))
    name = write_predictor("Prediction(0, confidence=np.mean(source.read_frames(question).frames))")
    samples = sample_frames(tmp_path / "clips/one.mp4", count=2, between=(1, 2))
    expected = np.mean([sample.rgb for sample in samples])
    assert zero_shot(name, data, tmp_path / "run").columns["confidence"] == [expected]


def test_speech_is_that_of_the_clip(write_predictor, data, tmp_path):
    write_subtitles(data.annotations / "subtitles/two.srt", "The dog left")
    name = write_predictor(
        "Prediction(int('dog' in source.read_speech(question)))", "reads_speech = True"
    )
    assert zero_shot(name, data, tmp_path / "run").columns["prediction"] == [0, 0, 1, 1, 0, 0]


def test_answers_are_withheld(write_predictor, data, tmp_path):
    name = write_predictor("Prediction(question.answer)")
    assert zero_shot(name, data, tmp_path / "run").scores["accuracy"] == 0


def test_ask_computes_the_rows_that_the_store_holds(write_predictor, data, tmp_path):
    store = tmp_path / "store"
    extract([tmp_path / "clips"], store, ExtractOptions(features=(COLOUR_EXTRACTOR,), workers=0))
    name = write_predictor(
        "Prediction(0, confidence=source.read_rows(question).mean())", "reads_rows = True"
    )
    options = replace(data, clips=(), store=store, feature="colours", frame_count=None)
    expected = reelqa.open_store(store)["colours"].values("one").mean()
    assert zero_shot(name, options, tmp_path / "run").columns["confidence"][0] == expected
    clip = tmp_path / "clips/one.mp4"
    prediction = reelqa.ask(tmp_path / "run", clip, "Who?", CHOICES, trust_code=True)
    assert prediction.confidence == expected


def test_open_values_are_read_back_from_the_cache(write_predictor, data, tmp_path):
    rows = [{"clip": "one", "question": "Who?", "answer": "dog"}]
    write_table(data.annotations / "val.csv", rows)
    zero_shot(write_predictor("Prediction('dog')"), data, tmp_path / "run")
    assert evaluate_zero_shot(tmp_path / "run", trust_code=True).columns["prediction"] == ["dog"]


def test_a_numpy_index_is_stored_as_an_integer(write_predictor, data, tmp_path):
    zero_shot(write_predictor("Prediction(np.int64(1))"), data, tmp_path / "run")
    assert json.loads((tmp_path / "run/results-val.json").read_text())["prediction"] == [1] * 6


@pytest.mark.parametrize(
    ("expression", "value"),
    [("Prediction(-1)", "-1"), ("Prediction(3)", "3"), ("Prediction('a')", "'a'"), ("1", r"\[1")],
)
def test_an_invalid_prediction_is_not_scored(expression, value, write_predictor, data, tmp_path):
    with pytest.raises(AbortedError, match=f"got {value}"):
        zero_shot(write_predictor(expression), data, tmp_path / "run")


def test_a_moved_predictor_is_found_by_its_role(write_predictor, data, tmp_path):
    write_table(data.annotations / "test.csv", create_choice_rows(["two"], ["Where?"]))
    zero_shot(write_predictor("Prediction(1)"), data, tmp_path / "run")
    (tmp_path / "custom.py").rename(tmp_path / "moved.py")
    with pytest.raises(ReelqaError, match=r"custom\.py"):
        evaluate_zero_shot(tmp_path / "run", "test", trust_code=True)
    code = {"predictor": f"{tmp_path}/moved.py:Custom"}
    assert evaluate_zero_shot(tmp_path / "run", "test", code=code).scores["accuracy"] == 1


def test_an_edited_predictor_does_not_resume_the_run(write_predictor, data, tmp_path):
    zero_shot(write_predictor("Prediction(1)"), data, tmp_path / "run")
    with pytest.raises(ReelqaError, match=r"sources\.predictor"):
        zero_shot(write_predictor("Prediction(2)"), data, tmp_path / "run")
