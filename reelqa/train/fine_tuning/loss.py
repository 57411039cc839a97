"""The loss on the replies, from packed sequences or from one plain call for each question."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils import parameters_to_vector

from reelqa.features.chat_model import ChatModel
from reelqa.features.pretrained import accepts_argument
from reelqa.features.prompt_prefix import PromptPrefix, UnsupportedPrefixError
from reelqa.inference.packing import Pack, compute_logits
from reelqa.train.fine_tuning.examples import ChatExample

# In half precision, another order of summation alone moves a deep model's gradient by several %.
_RELATIVE_TOLERANCES = {torch.float32: 0.01, torch.float16: 0.1, torch.bfloat16: 0.25}


class ExampleGroup(NamedTuple):
    """Examples that share one prefix."""

    prefix: PromptPrefix
    examples: Sequence[ChatExample]


def _create_pack(model: ChatModel, group: ExampleGroup) -> Pack:
    prefix, examples = group
    sequences = [
        prefix.encode_prompt(model.format, example.prompt) + example.reply_ids[:-1]
        for example in examples
    ]
    return Pack(prefix, sequences, [len(example.reply_ids) for example in examples])


def compute_packed_loss(
    model: ChatModel, groups: Sequence[ExampleGroup], label_smoothing: float = 0.0
) -> Tensor:
    """The summed negative log-likelihood of every reply, from one pass with a row a group."""
    packs = [_create_pack(model, group) for group in groups]
    all_examples = [example for group in groups for example in group.examples]
    targets, weights = _create_targets(all_examples, model.device)
    return _sum_losses(compute_logits(model, packs), targets, weights, label_smoothing)


def create_prompt_inputs(
    model: ChatModel, prefix: PromptPrefix, example: ChatExample
) -> dict[str, Any]:
    return model.create_plain_inputs(prefix, prefix.encode_prompt(model.format, example.prompt))


def compute_plain_loss(
    model: ChatModel,
    prompt_inputs: Mapping[str, Any],
    example: ChatExample,
    label_smoothing: float = 0.0,
) -> Tensor:
    """The negative log-likelihood of one reply, from the network's own forward pass."""
    targets, weights = _create_targets([example], model.device)
    inputs = {name: model.to_device(value) for name, value in prompt_inputs.items()}
    for name, value in inputs.items():
        if name == "input_ids":
            inputs[name] = torch.cat([value, targets[None, :-1]], 1)
        elif name == "attention_mask" or "token_type" in name:
            inputs[name] = torch.cat([value, value[:, -1:].expand(1, len(targets) - 1)], 1)
    if accepts_argument(model.network.forward, "logits_to_keep"):
        inputs["logits_to_keep"] = len(targets)
    with model.attention_context():
        logits = model.network(**inputs, use_cache=False).logits[0, -len(targets) :]
    return _sum_losses(logits, targets, weights, label_smoothing)


def _create_targets(examples: Sequence[ChatExample], device: torch.device) -> tuple[Tensor, Tensor]:
    """The id and the weight of every reply token. Copying them after the pass would wait for it."""
    token_ids = [token_id for example in examples for token_id in example.reply_ids]
    weights = [example.weight for example in examples for _ in example.reply_ids]
    return torch.tensor(token_ids, device=device), torch.tensor(weights, device=device)


def _sum_losses(logits: Tensor, targets: Tensor, weights: Tensor, label_smoothing: float) -> Tensor:
    losses = functional.cross_entropy(
        logits.float(), targets, reduction="none", label_smoothing=label_smoothing
    )
    return (weights * losses).sum()


def require_isolation(model: ChatModel, group: ExampleGroup) -> None:
    """Raise UnsupportedPrefixError if the second of two examples depends on the first's tokens.

    Its gradient on them must be exactly 0, in any precision.
    """
    embeddings: list[Tensor] = []

    def capture_embeddings(decoder: object, arguments: object, keywords: Mapping[str, Any]) -> None:
        if torch.is_grad_enabled():
            embeddings.append(keywords["inputs_embeds"].requires_grad_())

    pack = _create_pack(model, group)
    decoder = model.network.get_decoder()
    with decoder.register_forward_pre_hook(capture_embeddings, with_kwargs=True):
        last_logits = compute_logits(model, [pack])[-1]
    (gradient,) = torch.autograd.grad(last_logits.max(), embeddings[-1])
    shared, first, _ = pack.split_spans()
    if gradient[0].narrow(0, len(shared.token_ids), len(first.token_ids)).any():
        raise UnsupportedPrefixError("a packed question depends on the one before it")


def require_same_step(model: ChatModel, groups: Sequence[ExampleGroup]) -> None:
    """Raise UnsupportedPrefixError unless packing gives the plain calls' loss and gradient."""
    plain_losses = (
        compute_plain_loss(model, create_prompt_inputs(model, prefix, example), example)
        for prefix, examples in groups
        for example in examples
    )
    actual = _backpropagate(model, [compute_packed_loss(model, groups)])
    expected = _backpropagate(model, plain_losses)
    for name, packed, plain in zip(("loss", "gradient"), actual, expected, strict=True):
        error = ((packed - plain).norm() / plain.norm()).item()
        if not error <= _RELATIVE_TOLERANCES[model.dtype]:
            raise UnsupportedPrefixError(
                f"its packed {name} differed from the plain one by {error:.1%}"
            )


def _backpropagate(model: ChatModel, losses: Iterable[Tensor]) -> tuple[Tensor, Tensor]:
    """Return the sum of `losses`, and its gradient as one vector."""
    weights = [weight for weight in model.network.parameters() if weight.requires_grad]
    total = torch.zeros((), device=model.device)
    gradient = torch.zeros_like(parameters_to_vector(weights))
    for loss in losses:
        gradient += parameters_to_vector(torch.autograd.grad(loss, weights, materialize_grads=True))
        total += loss.detach()
    return total, gradient
