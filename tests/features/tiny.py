"""Tiny random models, saved in the format of real checkpoints."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from safetensors.torch import save_file
from torch.testing import assert_close

WORDS = "a man and woman talk in the kitchen short text who opens door cat dog tape dispenser"
SMALL = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
}


def assert_within(actual, expected, tolerance):
    actual, expected = (torch.as_tensor(x).detach().cpu().double() for x in (actual, expected))
    assert_close(actual, expected, atol=tolerance, rtol=0)


def make_images(count=2, height=50, width=70):
    return np.random.default_rng(0).integers(256, size=(count, height, width, 3), dtype=np.uint8)


def build_tokenizer(words=WORDS, **options):
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words.split()]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    return transformers.BertTokenizer(vocab=vocabulary, **options)


def save_model(directory, model_class, config, *companions):
    """Return the model, after saving it with its tokenizer or processors."""
    torch.manual_seed(0)
    model = model_class(config).eval().requires_grad_(False)
    for part in (model, *companions):
        part.save_pretrained(directory)
    return model


def save_bert(directory, **options):
    config = transformers.BertConfig(vocab_size=32, **SMALL, **options)
    return save_model(directory, transformers.BertModel, config, build_tokenizer())


def save_joint_model(directory, family="CLIP"):
    """Save and return an image-text model. `family` is CLIP or Siglip."""
    text = {**SMALL, "vocab_size": 32, "max_position_embeddings": 12}
    text |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    vision = {**SMALL, "image_size": 32, "patch_size": 8}
    config = getattr(transformers, f"{family}Config")(text_config=text, vision_config=vision)
    config.projection_dim = 6
    square = {"height": 32, "width": 32}
    sizes = {"size": {"shortest_edge": 32}, "crop_size": square}
    inputs = ["input_ids", "attention_mask"]
    if family == "Siglip":
        sizes = {"size": square}
        inputs = ["input_ids"]
    processor = getattr(transformers, f"{family}ImageProcessor")(**sizes)
    model_class = getattr(transformers, f"{family}Model")
    return save_model(
        directory, model_class, config, processor, build_tokenizer(model_input_names=inputs)
    )


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_timm_model(directory, architecture="test_resnet"):
    torch.manual_seed(0)
    model = timm.create_model(architecture).eval().requires_grad_(False)
    save_file(model.state_dict(), directory / "weights.safetensors")
    return model, directory / "weights.safetensors"


def save_video_encoder(directory):
    config = transformers.VideoMAEConfig(**SMALL, image_size=32, num_frames=4)
    sizes = {"size": {"shortest_edge": 32}, "crop_size": {"height": 32, "width": 32}}
    processor = transformers.VideoMAEVideoProcessor(**sizes)
    return save_model(directory, transformers.VideoMAEModel, config, processor)


def build_extractor_options(name, directory, checkpoints):
    """Return options that select a small model for the built-in extractor `name`."""
    savers = {
        "image-encoder": save_joint_model,
        "joint": save_joint_model,
        "bert": save_bert,
        "video-encoder": save_video_encoder,
    }
    if name in savers:
        savers[name](directory)
        return {"weights": str(directory)}
    if name in ("timm", "proposals"):
        (directory / "boxes.jsonl").write_text('{"image": "a", "boxes": [[0, 0, 5, 5]]}')
        boxes = {"file": str(directory / "boxes.jsonl")} if name == "proposals" else {}
        return {"weights": str(save_timm_model(directory)[1]), "model": "test_resnet", **boxes}
    if name == "frcnn":
        files = {"weights": str(checkpoints.frcnn), "labels": str(checkpoints.labels)}
        return {**files, "short_side": 32, "proposals": 2}
    if name == "c3d":
        return {"weights": str(checkpoints.c3d)}
    if name == "glove":
        (directory / "glove.txt").write_text("cat 1 2\n")
        return {"weights": str(directory / "glove.txt")}
    if name == "detectron2":
        pytest.skip("test_detectron2.py covers it where detectron2 is installed")
    return {"whisper": {"weights": "openai/whisper-tiny"}, "detr": {"short_side": 64}}[name]
