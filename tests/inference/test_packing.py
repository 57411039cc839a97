"""Packed sequences against transformers' own forward pass and `generate`, one at a time."""

import random
from dataclasses import replace
from functools import cache

import pytest
import torch
import transformers

from reelqa.datasets import Question
from reelqa.features.segments import VideoSegment
from reelqa.inference import packed_decoding, packing
from reelqa.inference.packing import Pack, compute_logits
from reelqa.inference.segment_sources import DatasetSource, read_segment_frames
from reelqa.inference.zero_shot import find_predictor
from reelqa.runs.zero_shot_options import AnswerOptions
from reelqa.store import Source
from reelqa.util.cue_text import Cue
from tests.inference.conftest import CHOICES, GOOD
from tests.inference.tiny_chat import FAMILIES, PlainModel

OPTIONS = AnswerOptions(frame_count=2, max_new_tokens=5)
SEGMENTS = (
    VideoSegment("one", Source(path=str(GOOD / "whole_seconds.mp4")), speech="I lost it"),
    VideoSegment("two", Source(path=str(GOOD / "rotate_90.mp4"))),
)
WORDS = ("who", "is", "the", "video", "¿qué?", "A", "letter", "said", "7")


@pytest.fixture(scope="module")
def find_spec(chat_model):
    return cache(lambda family: find_predictor(str(chat_model(family)), OPTIONS))


def create_questions(count):
    """Random questions of uneven lengths, which alternate between the segments."""
    generator = random.Random(0)
    questions = []
    for index in range(count):
        text = " ".join(generator.choices(WORDS, k=generator.randint(1, 12)))
        questions.append(Question(str(index), "", text, CHOICES if index % 3 == 2 else ()))
    segments = {question.id: SEGMENTS[index % 2] for index, question in enumerate(questions)}
    return questions, DatasetSource(OPTIONS, segments, "free")


def assert_plain_answers(predictor, plain, question_count):
    questions, source = create_questions(question_count)
    replies = []
    for question, prediction in zip(questions, predictor.predict(questions, source), strict=True):
        segment = source.get_segment(question)
        clip, speech = segment.source.path, segment.speech_prefix
        if question.choices:
            expected = plain.choose(clip, 2, question.text, CHOICES, speech)
            assert prediction.probabilities == pytest.approx(expected, abs=1e-4)
        else:
            assert prediction.text == plain.generate(clip, 2, speech + question.text, 5)[0]
            replies.append(prediction)
    return replies


def select_strategy(predictor):
    questions, source = create_questions(1)
    return predictor.select_cache_strategy(questions[0], source)


@pytest.mark.parametrize("family", [*FAMILIES, "llava"])
def test_packed_replies_equal_plain_ones(family, find_spec, monkeypatch):
    """Several rows share a batch, and some replies stop early."""
    spec = find_spec(family)
    predictor = spec.build()
    plain = PlainModel(spec.weights.path)
    stop_token_id = predictor.format.encode_text("B")[0]
    for network in (plain.model, predictor.model.network):
        network.generation_config.update(repetition_penalty=1.05, eos_token_id=[2, stop_token_id])
    monkeypatch.setattr(packed_decoding, "MAX_PACK_TOKEN_COUNT", 150)
    strategy = select_strategy(predictor)
    assert (strategy.kind, strategy.is_packed) == ("tokens", True)
    for reply in assert_plain_answers(predictor, plain, 12):
        assert reply.is_truncated == (not reply.text.endswith("B"))


def test_prompts_that_are_padded_to_a_batch_get_plain_replies(find_spec, monkeypatch):
    monkeypatch.setitem(packed_decoding._BATCHES_PROMPTS, "cpu", True)
    spec = find_spec("qwen2_5")
    assert_plain_answers(spec.build(), PlainModel(spec.weights.path), 12)


def test_a_batch_is_split_at_the_cache_limit(find_spec, monkeypatch):
    monkeypatch.setattr(packed_decoding, "_MAX_CACHE_BYTES", 1)
    predictor = find_spec("smolvlm").build()
    row_counts = set()
    predictor.model.network.get_decoder().register_forward_hook(
        lambda _, __, output: row_counts.add(len(output[0]))
    )
    predictor.predict(*create_questions(12))
    assert row_counts == {1}


def test_choices_take_one_pass_after_the_prefix(find_spec):
    predictor = find_spec("smolvlm").build()
    questions = [Question(str(index), "", word, CHOICES) for index, word in enumerate(WORDS)]
    source = DatasetSource(OPTIONS, {question.id: SEGMENTS[0] for question in questions})
    calls = []
    with predictor.use_strategy(select_strategy(predictor), None):
        predictor.model.network.get_decoder().register_forward_hook(lambda *_: calls.append(1))
        predictor.predict(questions, source)
    assert len(calls) == 2


def test_the_self_check_detects_attention_between_questions(find_spec, monkeypatch):
    create_masks = packing.PackedTokens.create_masks

    def unmask_keys(self, keys, model):
        zeros = torch.zeros_like(keys.branches)
        visible_keys = replace(keys, branches=zeros + packing.PREFIX_BRANCH, offsets=zeros)
        return create_masks(self, visible_keys, model)

    monkeypatch.setattr(packing.PackedTokens, "create_masks", unmask_keys)
    strategy = select_strategy(find_spec("smolvlm").build())
    assert (strategy.kind, strategy.is_packed) == ("tokens", False)


def test_a_recurrent_model_shares_its_prefix_without_packing(find_spec):
    spec = find_spec("qwen3_5")
    predictor = spec.build()
    strategy = select_strategy(predictor)
    assert (strategy.kind, strategy.is_packed) == ("tokens", False)
    assert_plain_answers(predictor, PlainModel(spec.weights.path), 3)


def test_speech_that_does_not_fit_is_thinned_to_the_cues_near_the_frames(find_spec):
    spec = find_spec("gemma3")
    near, far = Cue(0, 2, "I lost it"), Cue(50, 52, "z" * 600)
    segment = replace(SEGMENTS[0], speech=f"{near.text}\n{far.text}", cues=(near, far))
    question = Question("0", "", "Who?", CHOICES)
    (prediction,) = spec.build().predict([question], DatasetSource(OPTIONS, {"0": segment}))
    plain = PlainModel(spec.weights.path)
    expected = plain.choose(segment.source.path, 2, "Who?", CHOICES, SEGMENTS[0].speech_prefix)
    assert prediction.is_speech_thinned
    assert prediction.probabilities == pytest.approx(expected, abs=1e-4)


def test_a_generation_setting_that_packing_lacks_is_honoured(find_spec):
    spec = find_spec("smolvlm")
    predictor = spec.build()
    plain = PlainModel(spec.weights.path)
    for network in (plain.model, predictor.model.network):
        network.generation_config.no_repeat_ngram_size = 1
    assert "no_repeat_ngram_size" in select_strategy(predictor).reason
    assert_plain_answers(predictor, plain, 3)


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_gradients_equal_plain_ones(family, find_spec):
    predictor = find_spec(family).build()
    model = predictor.model
    weights = list(model.network.get_decoder().layers.requires_grad_().parameters())
    packs = []
    expected = []
    for segment, texts in zip(
        SEGMENTS, (["Who is it?", "Who is there", "Why"], ["How"]), strict=True
    ):
        batch = read_segment_frames(segment, OPTIONS)
        prefix = predictor.prefix_loader.load_tokens(segment, lambda batch=batch: batch)
        sequences = [prefix.encode_prompt(model.format, text) for text in texts]
        packs.append(Pack(prefix, sequences, range(1, len(texts) + 1)))
        for count, text in enumerate(texts, 1):
            inputs = transformers.BatchFeature(model.format.create_inputs(batch, text))
            expected.append(model.network(**inputs.to(model.device)).logits[0, -count:])
    results = []
    for logits in (compute_logits(model, packs), torch.cat(expected)):
        loss = logits.log_softmax(1)[:, 5].mean()
        results.append((logits, torch.autograd.grad(loss, weights)))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-3)
