"""Load transformers models, tokenizers and processors strictly from a local directory."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers

from reelqa import accel
from reelqa.features.hub import get_checkpoint_name
from reelqa.util.errors import ReelqaError, format_truncated_list

_PROBE_TEXT = "a man and a woman talk in the kitchen"


@contextmanager
def suppress_transformers_logging() -> Iterator[None]:
    """Suppress transformers' log messages and progress bars within the block."""
    logging = transformers.utils.logging
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(_create_disabled_bar)
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(hook)


def _create_disabled_bar(factory: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return factory(*arguments, **{**keywords, "disable": True})


def load_pretrained(auto_class: Any, directory: Path, **options: Any) -> Any:
    """Load a config, tokenizer or processor without running code from the checkpoint."""
    try:
        with suppress_transformers_logging():
            return auto_class.from_pretrained(
                directory, local_files_only=True, trust_remote_code=False, **options
            )
    except Exception as error:  # the loaders' errors share no base class
        name = get_checkpoint_name(directory)
        raise ReelqaError(f"cannot load {name}: {get_first_line(error)}") from error


def load_model(auto_class: Any, directory: Path, dtype: Any = torch.float32, **options: Any) -> Any:
    """Load a model, rejecting missing weights, which transformers would initialise randomly.

    A missing pooler is removed instead, since classifiers are saved without one.
    """
    network, report = load_pretrained(
        auto_class, directory, dtype=dtype, weights_only=True, output_loading_info=True, **options
    )
    missing = sorted(report["missing_keys"])
    required = [key for key in missing if not key.startswith("pooler.")]
    if required:
        name = get_checkpoint_name(directory)
        raise ReelqaError(f"the checkpoint {name} lacks {format_truncated_list(required, 3)}")
    if missing:
        network.pooler = None
    accel.speed_up(network)
    return network.eval().requires_grad_(False)


def load_tokenizer(directory: Path) -> Any:
    """Load a tokenizer, rejecting one that has no vocabulary and maps every word to unknown."""
    tokenizer = load_pretrained(transformers.AutoTokenizer, directory)
    ids = tokenizer(_PROBE_TEXT, add_special_tokens=False)["input_ids"]
    if set(ids) <= set(tokenizer.all_special_ids):
        raise ReelqaError(
            f"the tokenizer of {get_checkpoint_name(directory)} gives only {tokenizer.unk_token} "
            f"for {_PROBE_TEXT!r}: its vocabulary is missing or empty"
        )
    return tokenizer


def get_max_token_count(tokenizer: Any, config: Any) -> int:
    """Return the maximum input length of a text encoder."""
    positions = getattr(config, "max_position_embeddings", None) or tokenizer.model_max_length
    return min(tokenizer.model_max_length, positions)


def accepts_argument(function: Any, argument: str) -> bool:
    return argument in inspect.signature(function).parameters


def describe_joint_space(network: Any, joint_space: str) -> dict[str, Any]:
    """Return an image-text feature's provenance. A logit is logit_scale * cosine + logit_bias."""
    scale = getattr(network, "logit_scale", None)
    bias = getattr(network, "logit_bias", None)
    return {
        "joint_space": joint_space,
        "logit_scale": 1.0 if scale is None else scale.exp().item(),
        "logit_bias": 0.0 if bias is None else bias.item(),
    }


def has_joint_space(network: Any) -> bool:
    return hasattr(network, "get_image_features") and hasattr(network, "get_text_features")


@contextmanager
def wrap_model_kind_errors(directory: Path, network: Any, kind: str) -> Iterator[None]:
    """Report a failure of a model's first forward pass as a model that is not `kind`."""
    try:
        yield
    except ReelqaError:
        raise
    except Exception as error:  # an unsuitable model can raise any exception
        description = f"{kind} ({get_first_line(error)})"
        raise create_model_kind_error(directory, network.config, description) from error


def create_model_kind_error(directory: Path, config: Any, kind: str) -> ReelqaError:
    return ReelqaError(
        f"{get_checkpoint_name(directory)} is a {config.model_type} model, not {kind}"
    )


def get_first_line(error: BaseException) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
