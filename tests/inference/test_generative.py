"""The shared prefix and stored tokens, against transformers' own way of asking."""

import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

import reelqa
from reelqa.experiments.zero_shot import AnswerOptions, zero_shot
from reelqa.features import chat_model as chat_module
from reelqa.features.prompt_prefix import PromptPrefix
from reelqa.inference.prefix_cache import PrefixCache
from reelqa.runs.run import Run
from reelqa.workflows.ask import asking
from tests.inference import tiny_chat
from tests.inference.conftest import CHOICES, GOOD, create_choice_rows, write_table
from tests.inference.tiny_chat import FAMILIES, PlainModel

CLIP = GOOD / "whole_seconds.mp4"
FOUR = AnswerOptions(frame_count=4, max_new_tokens=4)


@pytest.fixture
def pixel_calls(monkeypatch):
    """One entry for each time that a model was given pixels."""
    calls = []
    generate = chat_module.ChatModel.generate

    def count_pixel_inputs(self, inputs, max_new_tokens):
        calls.extend(name for name in inputs if name.startswith("pixel_values"))
        return generate(self, inputs, max_new_tokens)

    monkeypatch.setattr(chat_module.ChatModel, "generate", count_pixel_inputs)
    return calls


@pytest.mark.parametrize("family", FAMILIES)
def test_a_session_gives_the_plain_answers_and_encodes_once(
    family, chat_model, pixel_calls, tmp_path
):
    plain = PlainModel(chat_model(family))
    (cues := tmp_path / "cues.srt").write_text("1\n00:00:00,600 --> 00:00:01,000\nI lost it\n")
    speech = "What is said in the video:\nI lost it\n\n"
    span = (0.5, 1.5)
    with asking(chat_model(family), CLIP, options=FOUR, subtitles=cues, span=span) as session:
        for question in ("What is it?", "Answer me, what's lost?", "¿Qué 犬?"):
            expected = plain.choose(CLIP, 4, question, CHOICES, speech, span)
            answer = session.ask(question, CHOICES)
            assert answer.probabilities == pytest.approx(expected, abs=1e-4)
            assert answer.answer == CHOICES[expected.argmax()]
            reply, _ = plain.generate(CLIP, 4, speech + question, 4, span)
            assert session.ask(question).answer == reply
    assert len(pixel_calls) == 1
    elsewhere = plain.choose(GOOD / "rotate_90.mp4", 4, question, CHOICES, speech)
    assert np.abs(elsewhere - expected).max() > 1e-3  # or the frames would not matter


@pytest.mark.parametrize("family", FAMILIES)
def test_stored_tokens_give_the_plain_answers_without_the_clips(
    family, chat_model, data, pixel_calls, tmp_path
):
    directory = chat_model(family)
    stored = replace(data, store=tmp_path / "store")
    zero_shot(directory, stored, tmp_path / "first")
    assert len(pixel_calls) == 3

    moved = shutil.move(tmp_path / "clips", tmp_path / "moved")
    write_table(tmp_path / "qa/val.csv", create_choice_rows(questions=["And then?", "Why?"]))
    columns = zero_shot(directory, replace(stored, clips=()), tmp_path / "second").columns
    assert len(pixel_calls) == 3
    plain = PlainModel(directory)
    for row, clip in enumerate(columns["clip"]):
        expected = plain.choose(moved / f"{clip}.mp4", 2, columns["question"][row], CHOICES)
        assert columns["prediction"][row] == expected.argmax()
        assert columns["confidence"][row] == pytest.approx(expected.max(), abs=1e-4)


def test_another_clip_of_the_same_name_does_not_read_the_stored_tokens(chat_model, data, tmp_path):
    directory = chat_model("smolvlm")
    stored = replace(data, store=tmp_path / "store")
    before = zero_shot(directory, stored, tmp_path / "first").columns["confidence"]
    shutil.copy(tmp_path / "clips/two.mp4", tmp_path / "clips/one.mp4")
    after = zero_shot(directory, stored, tmp_path / "second").columns["confidence"]
    assert after[:2] == pytest.approx(before[2:4], abs=1e-6)
    assert after[:2] != pytest.approx(before[:2], abs=1e-4)


def test_a_model_that_fails_the_check_runs_the_plain_way(chat_model, data, tmp_path, monkeypatch):
    directory = chat_model("qwen2_5")
    expected = zero_shot(directory, data, tmp_path / "reference").columns["confidence"]
    prefill = PrefixCache.prefill

    def corrupt_cache(self, token_ids):
        prefill(self, token_ids)
        self.cache.layers[0].values.neg_()

    monkeypatch.setattr(PrefixCache, "prefill", corrupt_cache)
    result = zero_shot(directory, replace(data, store=tmp_path / "store"), tmp_path / "run")
    assert result.columns["confidence"] == pytest.approx(expected, abs=1e-4)
    ((phrase, count),) = result.scores["adjustments"].items()
    assert "plain call" in phrase
    assert "differed" in phrase
    assert count == 6
    assert Run.open(tmp_path / "run").record.route["kind"] == "plain"
    assert not (tmp_path / "store").exists()


def test_a_model_without_separate_vision_outputs_still_shares_its_prefix(
    chat_model, data, tmp_path, monkeypatch, pixel_calls
):
    monkeypatch.setattr(chat_module, "VISION_OUTPUTS_ARGUMENT", "something_else")
    result = zero_shot(chat_model("gemma3"), data, tmp_path / "run")
    assert Run.open(tmp_path / "run").record.route["kind"] == "prefix"
    assert result.scores["adjustments"] == {}
    assert len(pixel_calls) == 3 + 3  # the self-check makes a plain call, and tries each kind


def test_asking_leaves_the_process_as_it_was(chat_model):
    def get_state():
        verbosity = transformers.logging.get_verbosity()
        return dict(os.environ), torch.get_num_threads(), torch.get_rng_state().tolist(), verbosity

    directory = chat_model("gemma3")
    before = get_state()
    reelqa.ask(directory, CLIP, "Who?", CHOICES, options=FOUR)
    assert get_state() == before


def test_rotating_averages_each_choice_over_every_position(chat_model):
    plain = PlainModel(chat_model("smolvlm"))
    cat, dog, door = CHOICES
    first = plain.choose(CLIP, 4, "Who?", [cat, dog, door])
    second = plain.choose(CLIP, 4, "Who?", [dog, door, cat])[[2, 0, 1]]
    third = plain.choose(CLIP, 4, "Who?", [door, cat, dog])[[1, 2, 0]]
    options = replace(FOUR, rotate=True)
    answer = reelqa.ask(chat_model("smolvlm"), CLIP, "Who?", CHOICES, options=options)
    assert answer.probabilities == pytest.approx((first + second + third) / 3, abs=1e-4)


def test_a_still_image_is_one_frame_and_a_blind_model_gets_none(chat_model):
    directory = chat_model("qwen2_5")
    plain = PlainModel(directory)
    image = GOOD / "frames_png/frame_0001.png"
    seeing = reelqa.ask(directory, image, "Who?", CHOICES)
    assert seeing.probabilities == pytest.approx(plain.choose(image, 1, "Who?", CHOICES), abs=1e-4)
    blind = reelqa.ask(directory, image, "Who?", CHOICES, options=AnswerOptions(blind=True))
    assert blind.probabilities == pytest.approx(plain.choose(None, 0, "Who?", CHOICES), abs=1e-4)


@pytest.mark.parametrize(("kv_head_count", "is_restricted"), [(1, True), (2, False)])
def test_one_key_value_head_disables_the_memory_efficient_kernel(
    kv_head_count, is_restricted, monkeypatch, tmp_path
):
    monkeypatch.setitem(tiny_chat.TEXT, "num_key_value_heads", kv_head_count)
    directory = tiny_chat.save("smolvlm", tmp_path)
    attend = torch.nn.functional.scaled_dot_product_attention
    kernel_states = set()

    def record_kernels(*arguments, **keywords):
        cuda = torch.backends.cuda
        kernel_states.add(cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled())
        return attend(*arguments, **keywords)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", record_kernels)
    reelqa.ask(directory, CLIP, "Who?", CHOICES, options=FOUR)
    assert kernel_states == {not is_restricted}
    assert torch.backends.cuda.mem_efficient_sdp_enabled()


@pytest.mark.parametrize("error_class", [TypeError, ValueError, AttributeError])
def test_a_bug_in_the_fast_path_is_raised(error_class, model, monkeypatch):
    def fail(*arguments):
        raise error_class("injected")

    monkeypatch.setattr(PromptPrefix, "from_stored", fail)
    with pytest.raises(error_class, match="injected"):
        reelqa.ask(model, CLIP, "Who?", CHOICES, options=FOUR)


def test_a_model_that_rejects_a_cache_answers_by_plain_calls(model, monkeypatch):
    expected = reelqa.ask(model, CLIP, "Who?", CHOICES, options=FOUR)
    generate = transformers.GenerationMixin.generate

    def reject_cache(self, **arguments):
        if "cache" in arguments:
            raise ValueError("unused model_kwargs: cache")
        return generate(self, **arguments)

    monkeypatch.setattr(transformers.GenerationMixin, "generate", reject_cache)
    prediction = reelqa.ask(model, CLIP, "Who?", CHOICES, options=FOUR)
    assert "unused model_kwargs" in prediction.fallback_reason
    assert prediction.probabilities == pytest.approx(expected.probabilities, abs=1e-4)
