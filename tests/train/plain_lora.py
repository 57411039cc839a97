"""Fine-tuning as the manuals of transformers and peft describe it: one question a sequence."""

import peft
import torch
import transformers

from tests.inference.tiny_chat import create_clip_content


def encode_conversation(processor, clip, frame_count, prompt, answer):
    """The processor's inputs for one exchange, with labels on the assistant's turn alone."""
    content, settings = create_clip_content(processor, clip, frame_count)
    question = {"role": "user", "content": [*content, {"type": "text", "text": prompt}]}
    reply = {"role": "assistant", "content": [{"type": "text", "text": answer}]}
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    options["processor_kwargs"] = settings
    prompt_inputs = processor.apply_chat_template([question], add_generation_prompt=True, **options)
    inputs = processor.apply_chat_template([question, reply], **options)
    labels = inputs["input_ids"].clone()
    start = prompt_inputs["input_ids"].shape[1]
    stop = labels[0].tolist().index(processor.tokenizer.eos_token_id, start) + 1
    labels[:, :start] = labels[:, stop:] = -100
    return {**inputs, "labels": labels}


def compute_gradients(directory, lora_config, weights, exchanges, frame_count):
    """Return the summed loss and the gradients by name. An exchange is (clip, prompt, answer)."""
    processor = transformers.AutoProcessor.from_pretrained(directory)
    network = transformers.AutoModelForImageTextToText.from_pretrained(directory)
    model = peft.get_peft_model(network, lora_config)
    trainable = {
        name: weight for name, weight in network.named_parameters() if weight.requires_grad
    }
    with torch.no_grad():
        for name, weight in trainable.items():
            weight.copy_(weights[name])
    total = 0.0
    for clip, prompt, answer in exchanges:
        inputs = encode_conversation(processor, clip, frame_count, prompt, answer)
        loss = model(**inputs).loss * (inputs["labels"] != -100).sum()
        loss.backward()
        total += loss.item()
    return total, {name: weight.grad for name, weight in trainable.items()}


def compute_module_gradients(module, adapter, indices):
    """The same from a reelqa training module, whose LoRA weights are first made nonzero."""
    generator = torch.Generator().manual_seed(0)
    weights = {name.replace("/", "."): weight for name, weight in adapter.weights.items()}
    for weight in weights.values():
        weight.grad = None
        weight.data.copy_(0.02 * torch.randn(weight.shape, generator=generator))
    total = 0.0
    for forward_passes in module.iter_forward_passes(adapter, [(indices, 0)]):
        for forward in forward_passes:
            loss = forward()
            loss.backward()
            total += loss.item()
    return total, weights, {name: weight.grad for name, weight in weights.items()}


def compute_relative_error(actual, expected):
    assert actual.keys() == expected.keys()
    difference = torch.cat([(actual[name] - expected[name]).flatten() for name in expected])
    return (difference.norm() / torch.cat([x.flatten() for x in expected.values()]).norm()).item()
