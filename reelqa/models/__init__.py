"""The models, and what a model of your own needs: `Model`, `Batch` and `Result`."""

from pathlib import Path
from typing import TYPE_CHECKING

from reelqa.util.lazy_imports import create_lazy_getattr
from reelqa.util.registry import Registry, is_external

if TYPE_CHECKING:
    from reelqa.models.base import Model, Result
    from reelqa.models.config import DataSummary, ModelConfig
    from reelqa.models.conformance import check_model
    from reelqa.models.factory import build
    from reelqa.streams.batch import Batch


def is_pretrained_name(name: str) -> bool:
    """Whether `name` is a Hugging Face name or a directory, whose model is fine-tuned."""
    if not name or name in MODELS or is_external(name) or name.endswith(".py"):
        return False
    return "/" in name or Path(name, "config.json").is_file()


class _ModelRegistry(Registry["type[Model]"]):
    """All pretrained models share one class, which declares their options."""

    def __getitem__(self, name: str) -> "type[Model]":
        if not is_pretrained_name(name):
            return super().__getitem__(name)
        from reelqa.models.pretrained import PretrainedModel

        return PretrainedModel

    def require_known(self, name: str) -> None:
        if not is_pretrained_name(name):
            super().require_known(name)


MODELS = _ModelRegistry(
    "model",
    {
        "transformer": "reelqa.models.transformer.model:Transformer",
        "linear": "reelqa.models.linear.model:LinearProbe",
        "tvqa": "reelqa.models.tvqa:TVQA",
        "dual-stream": "reelqa.models.dual_stream:DualStream",
        "hme": "reelqa.models.hme:HME",
        "image-qa": "reelqa.models.image_qa:ImageQA",
        "grounding": "reelqa.models.grounding:Grounding",
    },
    base="reelqa.models:Model",
)

__all__ = [
    "MODELS",
    "Batch",
    "DataSummary",
    "Model",
    "ModelConfig",
    "Result",
    "build",
    "check_model",
]

# Imported lazily, so that options and --help can name a model without importing torch.
_LAZY_MODULES = {
    "Batch": "reelqa.streams.batch",
    "DataSummary": "reelqa.models.config",
    "Model": "reelqa.models.base",
    "ModelConfig": "reelqa.models.config",
    "Result": "reelqa.models.base",
    "build": "reelqa.models.factory",
    "check_model": "reelqa.models.conformance",
}
__getattr__ = create_lazy_getattr(__name__, _LAZY_MODULES)
