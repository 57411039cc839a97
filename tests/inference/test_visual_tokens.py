"""Extracting, storing and reusing visual tokens."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from reelqa.cluster import ClusterOptions
from reelqa.datasets import Question
from reelqa.experiments.zero_shot import zero_shot
from reelqa.extract.clips import identify_source
from reelqa.features.segments import VideoSegment
from reelqa.features.visual_tokens import VisualTokenExtractor
from reelqa.inference.cache_strategy import CacheStrategy
from reelqa.inference.generative import GenerativePredictor
from reelqa.inference.segment_sources import DatasetSource
from reelqa.inference.token_extraction import extract_visual_tokens
from reelqa.inference.zero_shot import find_predictor
from reelqa.runs.zero_shot_options import AnswerOptions
from reelqa.store import open_store
from reelqa.util.errors import ReelqaError
from tests.inference.conftest import CHOICES, CLIPS, GOOD, create_choice_rows, write_table
from tests.inference.tiny_chat import FAMILIES

IN_PROCESS = ClusterOptions(workers=0)


@pytest.fixture
def encoded_prefixes(monkeypatch):
    """One entry for each call of the vision encoder outside a plain call."""
    prefixes = []
    compute = VisualTokenExtractor.compute

    def record_prefixes(self, batch):
        prefixes.extend(batch)
        return compute(self, batch)

    monkeypatch.setattr(VisualTokenExtractor, "compute", record_prefixes)
    return prefixes


def list_segments(directory):
    paths = sorted(directory.iterdir())
    return [VideoSegment(path.stem, identify_source(str(path))) for path in paths]


def test_zero_shot_reads_extracted_tokens(model, data, encoded_prefixes, tmp_path):
    spec = find_predictor(str(model), data.answer_options)
    expected = zero_shot(model, data, tmp_path / "expected").columns
    encoded_prefixes.clear()
    for _ in range(2):
        extract_visual_tokens(spec, list_segments(data.clips[0]), tmp_path / "store", IN_PROCESS)
    shutil.rmtree(data.clips[0])
    options = replace(data, clips=(), store=tmp_path / "store")
    assert zero_shot(model, options, tmp_path / "actual").columns == expected
    assert len(encoded_prefixes) == 3


def test_extraction_reports_segments_that_it_cannot_store(model, data, tmp_path):
    (data.clips[0] / "damaged.mp4").write_text("not a video")
    damaged, first, second, _ = list_segments(data.clips[0])
    outside = replace(second, span=(900, 901))
    spec = find_predictor(str(model), data.answer_options)
    result = extract_visual_tokens(spec, [damaged, first, outside], tmp_path / "store", IN_PROCESS)
    assert result.failures.keys() == {damaged}
    assert result.whole_clips == {outside: second}
    assert second in spec.build().open_token_store(tmp_path / "store")


@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_half_precision_tokens_take_two_bytes_without_loss(precision, model, data, tmp_path):
    spec = find_predictor(str(model), replace(data.answer_options, precision=precision))
    segment, *_ = list_segments(data.clips[0])
    extract_visual_tokens(spec, [segment], tmp_path / "store", IN_PROCESS)
    store = open_store(tmp_path / "store")
    assert store[min(store.features())].values(segment.key).itemsize == 2
    predictor = spec.build()
    inputs = predictor.format.create_inputs(segment.read_frames(2, None, 3), "")
    pixels = predictor.model.to_device(inputs["pixel_values"])
    expected = predictor.model.network.get_image_features(pixels).pooler_output
    stored = predictor.open_token_store(tmp_path / "store").read(segment)
    assert torch.equal(stored.tower["image"]["pooler_output"][0], expected[0].cpu())


def test_tokens_that_exceed_the_free_disk_space_are_refused(model, data, tmp_path, monkeypatch):
    required_bytes = 3 * 2 * 4 * 32 * 4  # clips, frames, tokens, width, float32
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=required_bytes - 1))
    with pytest.raises(ReelqaError, match="3 segments"):
        zero_shot(model, replace(data, store=tmp_path / "store"), tmp_path / "run")
    assert not (tmp_path / "store").exists()


@pytest.mark.parametrize("family", FAMILIES)
def test_selected_frames_are_encoded_and_stored_once(
    family, chat_model, encoded_prefixes, tmp_path
):
    spec = find_predictor(str(chat_model(family)), AnswerOptions(frame_count=3))
    clip = VideoSegment("one", identify_source(str(GOOD / "whole_seconds.mp4")))
    selections = [(0.0, 0.2, 1.5), (0.2, 1.3, 1.5), (0.0, 1.3, 1.5)]
    questions = [Question(str(index), "one", "Who?", CHOICES) for index in range(3)]
    segments = {q.id: replace(clip, frame_times=selections[int(q.id)]) for q in questions}
    source = DatasetSource(spec.options, segments)
    for count in (2, 3):  # the second call finds its frames in the store
        extract_visual_tokens(spec, [*segments.values()][:count], tmp_path / "store", IN_PROCESS)
    predictor = spec.build()
    with predictor.use_strategy(None, tmp_path / "store"):
        actual = predictor.predict(questions, source)
    assert len(encoded_prefixes) == 4
    store = open_store(tmp_path / "store")
    tokens = store[min(store.features())]
    assert sum(len(tokens.values(key)) > 0 for key in tokens.catalog.entries) == 4
    with predictor.use_strategy(CacheStrategy("plain"), None):
        expected = predictor.predict(questions, source)
    for prediction, plain, times in zip(actual, expected, selections, strict=True):
        assert not prediction.fallback_reason
        assert prediction.frame_times == times
        assert prediction.probabilities == pytest.approx(plain.probabilities, abs=1e-5)


def test_a_corrupt_clip_fails_alone_in_a_batch_of_segments(model, data, tmp_path, monkeypatch):
    for name in "abcdefg":
        shutil.copy(GOOD / "rotate_180.mp4", data.clips[0] / f"{name}.mp4")
    (data.clips[0] / "b.mp4").write_text("not a video")
    rows = [
        row | {"question": row["clip"]} for row in create_choice_rows([*"abcdefg", *CLIPS], "?")
    ]
    write_table(data.annotations / "val.csv", rows)
    options = replace(data, skip_missing=True)
    expected = zero_shot(model, options, tmp_path / "expected").columns
    monkeypatch.setattr(GenerativePredictor, "get_max_segment_count", lambda _: 3)
    actual = zero_shot(model, options, tmp_path / "actual").columns
    assert actual["clip"] == [*"acdefg", *CLIPS]
    assert actual["confidence"] == pytest.approx(expected["confidence"], abs=1e-5)
