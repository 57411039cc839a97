"""Tiny random image-text-to-text models with real processors, and the plain way to ask one."""

import numpy as np
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.video_utils import VideoMetadata

from reelqa.decode import sample_frames

_CONSTANT_ACTIVATION = 5
_LETTER_WEIGHT = 2
TEXT = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 512,
}
VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}


def create_template(image, video=""):
    return (
        "<s>{% for m in messages %}{{ m.role }}\n{% for c in m.content %}"
        f"{{% if c.type == 'image' %}}{image}{{% elif c.type == 'video' %}}{video}"
        "{% else %}{{ c.text }}{% endif %}{% endfor %}</s>\n{% endfor %}assistant\n"
    )


def create_tokenizer(others=(), **named):
    """Byte pairs, so that adjacent parts of a prompt merge as they do in real models."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=["<pad>", "<s>", "</s>", *others, *named.values()],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    text = "What is said in the video:\n\n\nAnswer with the letter of the correct option only. A B"
    core.train_from_iterator([text], trainer)
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        extra_special_tokens=named,
    )


def create_text_config(tokenizer, **more):
    ids = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return {**TEXT, "vocab_size": len(tokenizer), **ids, **more}


def create_smolvlm():
    tokenizer = create_tokenizer(
        ["<end_of_utterance>"],
        image_token="<image>",
        video_token="<video>",
        fake_image_token="<fake_token_around_image>",
        global_image_token="<global-img>",
    )
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 32}}
    processor = hf.SmolVLMProcessor(
        hf.SmolVLMImageProcessor(do_image_splitting=False, **sizes),
        tokenizer,
        hf.SmolVLMVideoProcessor(**sizes),
        image_seq_len=4,
        chat_template=create_template("<image>"),
    )
    config = hf.SmolVLMConfig(
        text_config=create_text_config(tokenizer, model_type="llama"),
        vision_config=VISION,
        image_token_id=tokenizer.image_token_id,
        pad_token_id=0,
    )
    return config, processor


def _create_qwen(config_class, processor_class, video_class, patch_size, vision, rope):
    tokenizer = create_tokenizer(
        image_token="<|image_pad|>",
        video_token="<|video_pad|>",
        vision_start_token="<|vision_start|>",
        vision_end_token="<|vision_end|>",
    )
    sizes = {"size": {"shortest_edge": 32**2, "longest_edge": 96**2}, "patch_size": patch_size}
    chat = create_template(
        *(f"<|vision_start|><|{kind}_pad|><|vision_end|>" for kind in ("image", "video"))
    )
    processor = processor_class(
        hf.Qwen2VLImageProcessor(**sizes), tokenizer, video_class(**sizes), chat_template=chat
    )
    encoder = {"depth": 2, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3], **rope}
    ids = ("image_token_id", "video_token_id", "vision_start_token_id", "vision_end_token_id")
    config = config_class(
        text_config=create_text_config(tokenizer, rope_parameters=rope, head_dim=16),
        vision_config={**encoder, "out_hidden_size": 32, "patch_size": patch_size, **vision},
        **{name: getattr(tokenizer, name) for name in ids},
    )
    return config, processor


def create_qwen2_5():
    classes = hf.Qwen2_5_VLConfig, hf.Qwen2_5_VLProcessor, hf.Qwen2VLVideoProcessor
    return _create_qwen(*classes, 14, {"fullatt_block_indexes": [1]}, {})


def create_qwen3():
    """Its vision encoder also feeds the language model's first layers."""
    classes = hf.Qwen3VLConfig, hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor
    vision = {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
    return _create_qwen(*classes, 8, vision, {"mrope_interleaved": True})


def create_qwen3_5():
    """Its first layer is recurrent."""
    classes = hf.Qwen3_5Config, hf.Qwen3VLProcessor, hf.Qwen3VLVideoProcessor
    rope = {"mrope_interleaved": True, "partial_rotary_factor": 1.0}
    config, processor = _create_qwen(*classes, 8, {"num_position_embeddings": 16}, rope)
    config.text_config.layer_types = ["linear_attention", "full_attention"]
    config.text_config.update({"linear_num_key_heads": 2, "linear_num_value_heads": 2})
    config.text_config.update({"linear_key_head_dim": 8, "linear_value_head_dim": 8})
    return config, processor


def create_llava():
    tokenizer = create_tokenizer(image_token="<image>")
    processor = hf.LlavaProcessor(
        hf.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size=32),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=create_template("<image>"),
    )
    config = hf.LlavaConfig(
        text_config=create_text_config(tokenizer, model_type="llama"),
        vision_config=VISION | {"model_type": "clip_vision_model"},
        image_token_index=tokenizer.image_token_id,
    )
    return config, processor


def create_gemma3():
    """It takes no video, attends both ways within an image, and has a sliding window."""
    tokenizer = create_tokenizer(
        image_token="<soft>", boi_token="<start_of_image>", eoi_token="<end_of_image>"
    )
    processor = hf.Gemma3Processor(
        hf.Gemma3ImageProcessor(size={"height": 32, "width": 32}),
        tokenizer,
        chat_template=create_template("<start_of_image>"),
        image_seq_length=4,
    )
    layers = ["sliding_attention", "full_attention"]
    config = hf.Gemma3Config(
        text_config=create_text_config(
            tokenizer, head_dim=16, sliding_window=16, layer_types=layers
        ),
        vision_config=VISION,
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
    )
    return config, processor


FAMILIES = {
    "smolvlm": create_smolvlm,
    "qwen2_5": create_qwen2_5,
    "qwen3": create_qwen3,
    "gemma3": create_gemma3,
}
OTHER_FAMILIES = {"qwen3_5": create_qwen3_5, "llava": create_llava}


def save(family, directory):
    """The weights are large enough that every frame and position moves the probabilities."""
    config, processor = (FAMILIES | OTHER_FAMILIES)[family]()
    torch.manual_seed(0)
    model = hf.AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        if weight.ndim > 1:
            weight.data.normal_(0, 0.2)
    _scale_letter_logits(model, processor.tokenizer)
    model.save_pretrained(directory)
    processor.save_pretrained(directory)
    return directory


def _scale_letter_logits(model, tokenizer):
    """Letter scoring refuses a model that gives the letters little probability.

    The output layer has no bias, so one dimension of the residual stream serves as a constant.
    """
    model.get_input_embeddings().weight.data[:, 0] = _CONSTANT_ACTIVATION
    for name, weight in model.get_decoder().named_parameters():
        if name.endswith(("o_proj.weight", "down_proj.weight")):
            weight.data[0] = 0
    output_weight = model.get_output_embeddings().weight.data
    output_weight[:, 0] = _CONSTANT_ACTIVATION
    output_weight[tokenizer.convert_tokens_to_ids(list("ABCDE")), 0] += _LETTER_WEIGHT


def create_clip_content(processor, clip, count, span=None):
    """Return a message's entries for `count` frames of `clip`, and the processor's settings."""
    samples = list(sample_frames(clip, count=count, between=span)) if clip else []
    content = [{"type": "image", "image": sample.rgb} for sample in samples]
    settings = {}
    if count > 1 and hasattr(processor, "video_processor"):
        content = [{"type": "video", "video": np.stack([sample.rgb for sample in samples])}]
        times = [sample.time_seconds - (span[0] if span else 0) for sample in samples]
        seconds = round(times[0] + times[-1], 3)
        metadata = VideoMetadata(
            total_num_frames=round(1000 * seconds),
            fps=1000,
            duration=seconds,
            frames_indices=[round(1000 * time) for time in times],
        )
        settings = {"video_metadata": [metadata], "do_sample_frames": False}
    return content, settings


class PlainModel:
    """transformers as its manual uses it: one `apply_chat_template` and `generate` a question."""

    def __init__(self, directory):
        self.processor = hf.AutoProcessor.from_pretrained(directory)
        self.model = hf.AutoModelForImageTextToText.from_pretrained(directory)

    def generate(self, clip, count, text, max_new_tokens, span=None):
        content, settings = create_clip_content(self.processor, clip, count, span)
        inputs = self.processor.apply_chat_template(
            [{"role": "user", "content": [*content, {"type": "text", "text": text}]}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            processor_kwargs=settings,
        )
        output = self.model.generate(
            **inputs,
            max_new_tokens=max_new_tokens,
            output_logits=True,
            return_dict_in_generate=True,
        )
        reply = output.sequences[0, inputs["input_ids"].shape[1] :]
        return self.processor.decode(reply, skip_special_tokens=True).strip(), output.logits[0][0]

    def choose(self, clip, count, question, choices, before="", span=None):
        letters = "ABCDE"[: len(choices)]
        lines = [f"{letter}. {choice}" for letter, choice in zip(letters, choices, strict=True)]
        instruction = "Answer with the letter of the correct option only."
        text = before + "\n".join([question, *lines, instruction])
        odds = self.generate(clip, count, text, 1, span)[1].double().softmax(0)
        vocabulary = self.processor.tokenizer.get_vocab()
        probabilities = np.array(
            [sum(odds[vocabulary[t]] for t in (x, f"Ġ{x}") if t in vocabulary) for x in letters]
        )
        return probabilities / probabilities.sum()
