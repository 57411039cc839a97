"""What a generative model is shown, and the precision and devices that it is loaded in."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers

from reelqa import accel
from reelqa.experiments.zero_shot import zero_shot
from reelqa.features import model_memory
from reelqa.features.chat_format import ChatFormat, list_input_conventions
from reelqa.features.segments import FrameBatch
from reelqa.inference import generative
from reelqa.inference.zero_shot import find_predictor
from reelqa.runs.run import Run
from reelqa.runs.zero_shot_options import AnswerOptions
from reelqa.util.errors import ReelqaError
from tests.features.tiny import update_json
from tests.inference.tiny_chat import FAMILIES

FRAMES = [np.full((32, 32, 3), 99, np.uint8)] * 3


def render_prompt(directory, batch):
    chat_format = ChatFormat(directory)
    return chat_format.tokenizer.decode(chat_format.create_inputs(batch, "Who?")["input_ids"][0])


@pytest.mark.parametrize("family", FAMILIES)
def test_uneven_times_are_in_the_prompt(family, chat_model):
    batch = FrameBatch(FRAMES, 60, (5, 7.5, 125), is_uniform=False, duration_seconds=600)
    prompt = render_prompt(chat_model(family), batch)
    smolvlm_labels = ("0:10:00", "00:05", "00:07", "02:05")
    for label in smolvlm_labels if family == "smolvlm" else ("5.0 s", "7.5 s", "125.0 s"):
        assert label in prompt


def test_evenly_spaced_selected_times_stay_a_video(chat_model):
    batch = FrameBatch(FRAMES, 10, (0, 10.04, 20), is_uniform=False)
    inputs = ChatFormat(chat_model("qwen2_5")).create_inputs(batch, "")
    assert inputs["second_per_grid_ts"].tolist() == [20]


def test_interleaved_speech_stands_between_the_frames_as_text(chat_model):
    batch = FrameBatch(FRAMES, 1, (0, 1, 2), False, texts=("one", "", "<soft>", "four"))
    image = "\n\n<start_of_image>" + "<soft>" * 4 + "<end_of_image>\n\n"
    assert f"one{image}{image}< soft>{image}fourWho?" in render_prompt(chat_model("gemma3"), batch)


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3"])
def test_qwen_frames_take_at_most_768_tokens(family, chat_model, tmp_path):
    directory = shutil.copytree(chat_model(family), tmp_path / "model")
    processor = transformers.AutoProcessor.from_pretrained(directory)
    processor.video_processor.size = {"shortest_edge": 3136, "longest_edge": 12845056}
    processor.save_pretrained(directory)
    conventions = list_input_conventions(directory, allows_reasoning=False)
    batch = FrameBatch([np.zeros((720, 1280, 3), np.uint8)] * 2, 1)
    token_counts = []
    for options in ((), ("cap_pixels_per_frame=false",)):
        inputs = ChatFormat(directory, "video", options, conventions).create_inputs(batch, "")
        token_counts.append(inputs["video_grid_thw"].prod() // 4)
    assert 700 < token_counts[0] <= 768 < token_counts[1]


def test_a_run_that_began_without_the_pixel_cap_keeps_its_inputs(
    chat_model, data, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(generative, "list_input_conventions", lambda *_, **__: ())
        zero_shot(chat_model("qwen2_5"), replace(data, sample=2), tmp_path / "run")
    zero_shot(chat_model("qwen2_5"), data, tmp_path / "run")
    assert not Run.open(tmp_path / "run").record.input_conventions


@pytest.fixture
def half_model(model, tmp_path):
    directory = shutil.copytree(model, tmp_path / "model")
    update_json(directory / "config.json", dtype="bfloat16")
    return directory


@pytest.mark.parametrize(("has_gpu", "expected"), [(True, "bfloat16"), (False, "float32")])
def test_only_a_gpu_defaults_to_the_checkpoints_precision(
    has_gpu, expected, half_model, without_gpu
):
    spec = find_predictor(str(half_model), AnswerOptions(), has_remote_gpu=has_gpu)
    assert spec.options.precision == expected


def test_a_run_keeps_its_precision_on_another_device(half_model, data, tmp_path, without_gpu):
    zero_shot(half_model, replace(data, precision="bfloat16", sample=2), tmp_path / "run")
    assert zero_shot(half_model, data, tmp_path / "run").scores["questions"] == 6
    assert Run.open(tmp_path / "run").record.identity["precision"] == "bfloat16"


def write_7b_config(directory, **fields):
    """The shapes of Qwen2.5-VL-7B, whose 8.29 billion weights take 16.6 GB in bfloat16."""
    text = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
    text |= {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064}
    vision = {"hidden_size": 1280, "intermediate_size": 3420, "out_hidden_size": 3584}
    config = {"model_type": "qwen2_5_vl", "text_config": text, "vision_config": vision}
    (directory / "config.json").write_text(json.dumps(config | fields))
    return directory


@pytest.mark.parametrize(
    ("quantization", "weight_gigabytes"),
    [
        (None, 16.6),
        ({"quant_method": "awq", "bits": 4}, 7.0),
        ({"quant_method": "bitsandbytes", "load_in_8bit": True}, 10.2),
    ],
)
def test_the_memory_estimate_counts_quantised_weights(quantization, weight_gigabytes, tmp_path):
    directory = write_7b_config(tmp_path, quantization_config=quantization)
    required_bytes = model_memory.estimate_memory_bytes(directory, "bfloat16")
    assert required_bytes == pytest.approx(1.2e9 * weight_gigabytes, rel=0.02)


def test_a_model_is_spread_over_gpus_only_if_one_is_too_small(tmp_path, monkeypatch):
    directory = write_7b_config(tmp_path)
    monkeypatch.setattr(accel, "default_device", lambda: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)

    def select_options(free_bytes):
        monkeypatch.setattr(model_memory, "get_free_bytes", lambda _: free_bytes)
        return model_memory.select_device_options(directory, "bfloat16")

    assert select_options(24e9) == {"device_map": {"": 0}}
    assert select_options(12e9)["max_memory"] == {0: 10e9, 1: 10e9}
    assert model_memory.needs_several_gpus(directory, "bfloat16")
    with pytest.raises(ReelqaError, match=r"16\.0 GB"):
        select_options(8e9)


@pytest.mark.downloads
def test_one_frame_of_a_video_takes_as_many_visual_tokens_as_each_of_two():
    spec = find_predictor(
        "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", AnswerOptions(frame_count=1)
    )
    chat_format = spec.build().format
    frame = np.zeros((240, 320, 3), np.uint8)

    def count_visual_tokens(batch):
        token_ids = chat_format.create_inputs(batch, "")["input_ids"]
        return int((token_ids == chat_format.processor.image_token_id).sum())

    one_frame_count = count_visual_tokens(FrameBatch([frame], 2, (1,)))
    assert 2 * one_frame_count == count_visual_tokens(FrameBatch([frame, frame], 1, (0.5, 1.5)))
