"""One step of fine-tuning, against plain transformers and peft."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from reelqa.cluster import ClusterOptions
from reelqa.inference import packing
from reelqa.inference.trained.distributed import DistributedContext
from reelqa.train.fine_tuning import loss, memory
from reelqa.train.fine_tuning.examples import MAX_GROUP_SIZE, create_grouped_batches
from reelqa.train.fine_tuning.module import FineTuningModule
from reelqa.util.errors import ReelqaError
from tests.inference.tiny_chat import FAMILIES
from tests.train import plain_lora
from tests.train.fine_tuning_data import create_options

TOLERANCE = 1e-4  # float32 sums in another order


def create_module(options, tmp_path):
    module = FineTuningModule(
        options, tmp_path / "run", None, DistributedContext(), ClusterOptions()
    )
    return module, module.create_model()


def require_plain_step(module, adapter, options):
    questions = module._data.training.questions[:5]
    actual_loss, weights, actual = plain_lora.compute_module_gradients(module, adapter, [*range(5)])
    exchanges = [
        (
            options.clips[0] / f"{question.clip}.mp4",
            f"{question.text}\nAnswer with a single word or phrase.",
            question.answer,
        )
        for question in questions
    ]
    config = module.predictor.peft_model.active_peft_config
    expected_loss, expected = plain_lora.compute_gradients(
        options.model, config, weights, exchanges, options.frame_count
    )
    assert actual_loss == pytest.approx(expected_loss, rel=TOLERANCE)
    assert plain_lora.compute_relative_error(actual, expected) < TOLERANCE


@pytest.mark.parametrize("family", FAMILIES)
def test_packed_step_equals_plain_peft(family, chat_model, tmp_path):
    # For a video, SmolVLM's processor replaces the tiny model's template and its closing token.
    frame_count = 1 if family == "smolvlm" else 2
    options = create_options(tmp_path, chat_model(family), frame_count=frame_count)
    module, adapter = create_module(options, tmp_path)
    assert not module._fallback_reason
    module._memory = replace(module._memory, max_pass_tokens=10_000)  # rows are padded, as on a GPU
    require_plain_step(module, adapter, options)


def test_checkpointing_starts_when_memory_needs_it(chat_model, tmp_path, monkeypatch):
    options = create_options(tmp_path, chat_model("gemma3"))
    plan = memory.MemoryPlan(max_pass_tokens=0, uses_checkpointing=True)
    monkeypatch.setattr(FineTuningModule, "_plan_memory", lambda self: plan)
    module, adapter = create_module(options, tmp_path)
    assert module.predictor.base.model.network.is_activation_checkpointing
    require_plain_step(module, adapter, options)


def test_less_memory_selects_checkpointing_before_a_refusal(chat_model, tmp_path, monkeypatch):
    module, _ = create_module(create_options(tmp_path, chat_model("smolvlm")), tmp_path)
    config = memory.load_text_config(module.predictor.base.spec)
    config.num_hidden_layers = 30
    monkeypatch.setattr(memory, "load_text_config", lambda spec: config)
    outcomes = []
    for free_bytes in (2**30, 2**24, 2**20):
        monkeypatch.setattr(memory, "get_free_bytes", lambda device, n=free_bytes: n)
        try:
            outcomes.append(module._plan_memory().uses_checkpointing)
        except ReelqaError as error:
            outcomes.append("--precision bf16" in str(error) and "refused")
    assert outcomes == [False, True, "refused"]


def test_a_leaking_mask_falls_back_to_the_plain_step(chat_model, tmp_path, monkeypatch):
    def compute_leaking_logits(model, packs):
        def create_causal_masks(self, keys, model):
            length = self.token_ids.shape[1]
            return {"full_attention": torch.full((1, 1, length, length), -torch.inf).triu(1)}

        with monkeypatch.context() as patch:
            patch.setattr(packing.PackedTokens, "create_masks", create_causal_masks)
            return packing.compute_logits(model, packs)

    monkeypatch.setattr(loss, "compute_logits", compute_leaking_logits)
    options = create_options(tmp_path, chat_model("smolvlm"), frame_count=1)
    module, adapter = create_module(options, tmp_path)
    assert "depends" in module._fallback_reason
    require_plain_step(module, adapter, options)


def test_wrong_positions_fail_the_comparison_with_the_plain_step(chat_model, tmp_path, monkeypatch):
    module, _ = create_module(create_options(tmp_path, chat_model("qwen2_5")), tmp_path)
    monkeypatch.setattr(packing, "get_position_delta", lambda arguments: torch.full((4, 1, 1), 50))
    assert "differed" in module._check_packing()


def test_a_step_without_stored_tokens_equals_plain_peft(chat_model, tmp_path):
    options = create_options(tmp_path, chat_model("qwen2_5"))
    module, adapter = create_module(options, tmp_path)
    module._input_kind = "prefix"
    require_plain_step(module, adapter, options)
    module._input_kind, module._fallback_reason = "plain", "it is a test"
    require_plain_step(module, adapter, options)


@pytest.mark.parametrize("family", ["smolvlm", "gemma3"])
def test_a_loss_has_no_gradient_on_another_questions_tokens(family, chat_model, tmp_path):
    module, _ = create_module(create_options(tmp_path, chat_model(family)), tmp_path)
    model = module.predictor.base.model
    prefix = module._load_prefix(0)
    examples = [module._create_example(index, seed=0) for index in range(3)]
    examples = [
        example._replace(weight=float(index == 1)) for index, example in enumerate(examples)
    ]
    embeddings = []

    def watch_embeddings(decoder, arguments, keywords):
        if torch.is_grad_enabled():
            embeddings.append(keywords["inputs_embeds"].requires_grad_())

    with model.network.get_decoder().register_forward_pre_hook(watch_embeddings, with_kwargs=True):
        total = loss.compute_packed_loss(model, [loss.ExampleGroup(prefix, examples)])
    is_read = torch.autograd.grad(total, embeddings[-1])[0][0].any(1).tolist()
    sequences = [prefix.encode_prompt(model.format, e.prompt) + e.reply_ids[:-1] for e in examples]
    shared_count = packing.count_common_tokens(sequences)
    expected = [True] * shared_count
    for index, sequence in enumerate(sequences):
        expected += [index == 1] * (len(sequence) - shared_count)
    assert is_read == expected


def test_shuffled_choices_keep_their_answer(chat_model, tmp_path):
    options = create_options(tmp_path, chat_model("smolvlm"), task="choice")
    module, _ = create_module(options, tmp_path)
    decode = module.predictor.base.format.tokenizer.decode
    letters = {0: set(), 1: set()}  # the second question has the choice "both A and B"
    for index, seed in np.ndindex(2, 20):
        question = module._data.training.questions[index]
        example = module._create_example(index, seed)
        letter = decode(example.reply_ids[0])
        assert f"{letter}. {question.choices[question.answer]}\n" in example.prompt
        letters[index].add(letter)
    assert letters == {0: set("ABC"), 1: {"B"}}


@pytest.mark.parametrize("seed", range(30))
def test_batches_partition_the_questions_into_mixed_groups(seed):
    rng = np.random.default_rng(seed)
    segment_of = np.sort(rng.integers(rng.integers(1, 20), size=rng.integers(1, 400)))
    indices_by_segment = [np.flatnonzero(segment_of == s).tolist() for s in set(segment_of)]
    batch_size = int(rng.choice([1, 2, 3, 8, 32, 64]))
    batches = create_grouped_batches(indices_by_segment, batch_size, [seed])
    assert sorted(index for batch in batches for index in batch) == [*range(len(segment_of))]
    assert len(batches) == math.ceil(len(segment_of) / batch_size)
    assert all(0 < len(batch) <= batch_size + MAX_GROUP_SIZE for batch in batches)


def test_a_default_batch_holds_several_clips():
    indices_by_segment = np.arange(700 * 24).reshape(700, 24).tolist()
    batches = create_grouped_batches(indices_by_segment, 64, [0])
    assert min(len({index // 24 for index in batch}) for batch in batches) >= 4
