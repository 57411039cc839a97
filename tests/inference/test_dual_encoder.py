"""The joint encoder's ranking, against the model's own logits."""

import shutil
from dataclasses import replace

import pytest

import reelqa
from reelqa import ReelqaError
from reelqa.decode import sample_frames
from reelqa.experiments.zero_shot import AnswerOptions, zero_shot
from reelqa.extract import ExtractOptions, extract
from tests.features import tiny
from tests.inference.conftest import CHOICES, GOOD, create_choice_rows, write_table
from tests.inference.joint_store import embed_with_transformers, save_siglip


@pytest.fixture(scope="module")
def siglip(tmp_path_factory):
    return save_siglip(tmp_path_factory.mktemp("siglip"))


def compute_reference_probabilities(directory, samples, texts):
    frame_embeddings, text_embeddings, scale = embed_with_transformers(directory, samples, texts)
    mean = frame_embeddings.mean(0)
    return (scale * text_embeddings @ mean / mean.norm()).softmax(0)


def extract_store(directory, weights):
    options = ExtractOptions(features=("frames",), frames_weights=str(weights), fps=2, workers=0)
    extract([directory / "clips"], directory / "store", options)
    return directory / "store"


def test_choices_are_ranked_against_stored_rows_with_no_decoding(siglip, data, tmp_path):
    write_table(data.annotations / "val.csv", create_choice_rows(questions=["who opens"]))
    options = replace(data, clips=(), store=extract_store(tmp_path, siglip), frame_count=None)
    moved = shutil.move(tmp_path / "clips", tmp_path / "moved")
    columns = zero_shot(siglip, options, tmp_path / "run").columns
    texts = [f"who opens {choice}" for choice in CHOICES]
    for row, clip in enumerate(columns["clip"]):
        expected = compute_reference_probabilities(
            siglip, sample_frames(moved / f"{clip}.mp4", 2), texts
        )
        assert columns["prediction"][row] == expected.argmax()
        assert columns["confidence"][row] == pytest.approx(expected.max().item(), abs=5e-3)


def test_open_questions_rank_the_training_answers_only(siglip, data, tmp_path):
    training = [{"clip": "one", "question": "who", "answer": word} for word in ("cat", "dog")]
    write_table(data.annotations / "train.csv", training)
    write_table(data.annotations / "val.csv", [{"clip": "two", "question": "a", "answer": "man"}])
    result = zero_shot(siglip, data, tmp_path / "run")
    samples = sample_frames(tmp_path / "clips/two.mp4", count=2)
    expected = compute_reference_probabilities(
        siglip, samples, ["a photo of cat", "a photo of dog"]
    )
    assert result.columns["prediction"] == [("cat", "dog")[expected.argmax()]]
    assert result.columns["confidence"] == pytest.approx([expected.max().item()], abs=1e-4)


def test_ask_takes_captions_instead_of_choices(siglip):
    clip = GOOD / "whole_seconds.mp4"
    options = AnswerOptions(captions=("yes=a man talk", "no=the kitchen"))
    answer = reelqa.ask(siglip, clip, "who", ["yes", "no"], options=options)
    expected = compute_reference_probabilities(
        siglip, sample_frames(clip, count=8), ["a man talk", "the kitchen"]
    )
    assert answer.probabilities == pytest.approx(expected.tolist(), abs=1e-4)


def test_ask_needs_choices(siglip):
    with pytest.raises(ReelqaError, match="--choices"):
        reelqa.ask(siglip, GOOD / "whole_seconds.mp4", "who")


def test_another_models_rows_are_refused(siglip, data, tmp_path):
    tiny.save_joint_model(tmp_path / "clip")
    options = replace(data, clips=(), store=extract_store(tmp_path, tmp_path / "clip"))
    with pytest.raises(ReelqaError, match="store/frames"):
        zero_shot(siglip, options, tmp_path / "run")


def test_a_text_that_would_be_truncated_is_refused(siglip, data, tmp_path):
    write_table(data.annotations / "val.csv", create_choice_rows(questions=["who " * 12]))
    with pytest.raises(ReelqaError, match=r"who who.* 12"):
        zero_shot(siglip, data, tmp_path / "run")
