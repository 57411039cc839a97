import csv
import shutil
from functools import cache

import pytest
import torch
import transformers

from reelqa.experiments.zero_shot import ZeroShotOptions
from reelqa.features.chat_model import ChatModel
from reelqa.inference.cache_strategy import DECOY_QUESTION
from tests.inference import tiny_chat
from tests.support import ROOT

GOOD = ROOT / "tests/inputs/good"
CLIPS = {"one": "whole_seconds.mp4", "two": "rotate_90.mp4", "three": "bt601.mp4"}
QUESTIONS = ("What is shown?", "Who left <image> first {choices}?")
CHOICES = ("a cat", "a dog", "the door")


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    """The directory of a family's tiny model."""
    return cache(lambda family: tiny_chat.save(family, tmp_path_factory.mktemp(family)))


@pytest.fixture
def model(chat_model):
    return chat_model("smolvlm")


@pytest.fixture
def script_replies(monkeypatch):
    """Make a model reply `get_reply(prompt)`. Return the list of prompts that it sees."""
    create_generation = ChatModel.create_generation

    def install(model_directory, get_reply):
        tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
        prompts = []

        def replace_reply(self, prompt_ids, reply_ids, first_logits, cache=None):
            prompt = tokenizer.decode(prompt_ids)
            # A prefill ends before the question, and the self-check adds a prompt of its own.
            if "assistant" in prompt and DECOY_QUESTION not in prompt:
                prompts.append(prompt)
                reply = get_reply(prompt) + tokenizer.eos_token
                # A random model's reply runs to the token limit.
                reply_ids = tokenizer(reply).input_ids[: len(reply_ids)]
                first_logits = 20.0 * torch.eye(len(tokenizer))[reply_ids[0]]
            return create_generation(self, prompt_ids, reply_ids, first_logits, cache)

        monkeypatch.setattr(ChatModel, "create_generation", replace_reply)
        return prompts

    return install


def write_subtitles(path, text):
    path.parent.mkdir(exist_ok=True)
    path.write_text(f"1\n00:00:00,100 --> 00:00:01,400\n{text}\n")
    return path


def write_table(path, rows):
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def create_choice_rows(clips=CLIPS, questions=QUESTIONS, **more):
    choices = {f"choice{n}": choice for n, choice in enumerate(CHOICES, 1)}
    return [
        {"clip": clip, "question": question, **choices, "answer": "a dog", **more}
        for clip in clips
        for question in questions
    ]


@pytest.fixture
def data(tmp_path):
    """Three clips with two questions each, as the val split."""
    (tmp_path / "clips").mkdir()
    (tmp_path / "qa").mkdir()
    for name, file in CLIPS.items():
        shutil.copy(GOOD / file, tmp_path / f"clips/{name}.mp4")
    write_table(tmp_path / "qa/val.csv", create_choice_rows())
    return ZeroShotOptions(
        dataset="custom", annotations=tmp_path / "qa", clips=(tmp_path / "clips",), frame_count=2
    )
