"""Heavy modules that are imported on first attribute access.

The main process reads each extractor's declarations, and only workers build its network. Importing
torch from here lets one module serve both without seconds of import time in the main process.
"""

import importlib
from typing import TYPE_CHECKING, Any


class _LazyModule:
    def __init__(self, module_name: str) -> None:
        self._module_name = module_name

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._module_name), name)


if TYPE_CHECKING:
    import timm as timm
    import torch as torch
    import torchvision as torchvision
    import transformers as transformers

    from reelqa.features import frcnn_network as frcnn_network
    from reelqa.features import pretrained as pretrained
    from reelqa.features import runtime as runtime
    from reelqa.features import timm_layers as timm_layers
    from reelqa.features import whisper as whisper
else:
    timm = _LazyModule("timm")
    torch = _LazyModule("torch")
    torchvision = _LazyModule("torchvision")
    transformers = _LazyModule("transformers")
    frcnn_network = _LazyModule("reelqa.features.frcnn_network")
    pretrained = _LazyModule("reelqa.features.pretrained")
    runtime = _LazyModule("reelqa.features.runtime")
    timm_layers = _LazyModule("reelqa.features.timm_layers")
    whisper = _LazyModule("reelqa.features.whisper")
