"""A dataset of three real clips, for fine-tuning tiny models."""

import shutil

import torch
import transformers

from reelqa.datasets import Dataset, Question
from reelqa.train import TrainOptions
from tests.inference.conftest import CLIPS, GOOD, write_table
from tests.inference.tiny_chat import FAMILIES

WORDS = {"one": "x", "two": "y z", "three": "w"}
QUESTIONS = {
    "train": ("What is shown?", "Who left the room first?", "Name the thing."),
    "val": ("What is shown here?",),
    "test": ("Name this thing.", "Who left first?"),
}


class Counts(Dataset):
    fixed_task = "count"

    def own_splits(self):
        return ["train", "val"]

    def read(self, split):
        for count, clip in enumerate(CLIPS, 9):
            for text in QUESTIONS[split]:
                yield Question("", clip, text, answer=count)


def save_learnable_model(directory):
    """Its frozen head has large, distinct rows, so that an adapter can make any token likely."""
    config, processor = FAMILIES["qwen2_5"]()
    # Like real templates, it opens the assistant's turn only when asked to.
    processor.chat_template = processor.chat_template.replace(
        "{% endfor %}assistant\n",
        "{% endfor %}{% if add_generation_prompt %}assistant\n{% endif %}",
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.data.normal_(0, 0.5 if "lm_head" in name or "visual" in name else 0.1)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


def create_row(task, clip, question):
    row = {"clip": clip, "question": question, "answer": WORDS[clip]}
    if task == "choice":
        choices = [*WORDS.values()]
        if question.startswith("Who"):
            choices = ["nobody", WORDS[clip], "both A and B"]
        return row | {f"choice{number}": choice for number, choice in enumerate(choices, 1)}
    return row


def create_options(directory, model, task="word", **options):
    """Each clip has one answer, so a model must read the frames to learn it."""
    (directory / "clips").mkdir()
    (directory / "qa").mkdir()
    for name, file in CLIPS.items():
        shutil.copy(GOOD / file, directory / f"clips/{name}.mp4")
    for split, questions in QUESTIONS.items():
        rows = [create_row(task, clip, question) for clip in CLIPS for question in questions]
        write_table(directory / f"qa/{split}.csv", rows)
    return TrainOptions(
        dataset="custom",
        annotations=directory / "qa",
        clips=(directory / "clips",),
        store=directory / "store.zarr",
        model=str(model),
        **{"frame_count": 2, "trackers": (), **options},
    )
