"""`motion` from C3D (Tran et al., 2015), on the 16 source frames around each row."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import ClassVar, Literal, NamedTuple

import numpy as np

from reelqa import accel
from reelqa.features.deferred import runtime, torch
from reelqa.features.extractor import Resolved, TorchExtractor, Window
from reelqa.features.weights import Checkpoint, fetch_weights
from reelqa.store import Layout

_SIDE = 112
_SHORT_SIDE = 128
_WIDTH = 4096
_CONVOLUTIONS = {
    "1": 64,
    "2": 128,
    "3a": 256,
    "3b": 256,
    "4a": 512,
    "4b": 512,
    "5a": 512,
    "5b": 512,
}


class _Preprocessing(NamedTuple):
    channels: str
    mean: tuple[float, float, float]
    size: tuple[int, int] | None
    """The size before the centre crop. None keeps the aspect ratio, with a short side of 128."""


# Each published checkpoint needs the preprocessing of the code that it was published for.
_MMACTION2 = _Preprocessing("RGB", (104, 117, 128), None)
_CAFFE = _Preprocessing("BGR", (90.25, 97.66, 101.41), (128, 171))


class Motion(TorchExtractor):
    source = "windows"
    outputs = ("motion",)
    checkpoint = Checkpoint(
        "https://download.openmmlab.com/mmaction/recognition/c3d/"
        "c3d_sports1m_pretrain_20201016-dcc47ddc.pth",
        sha256="dcc47ddc",
    )
    published: ClassVar = {"c3d": checkpoint}
    implied: ClassVar = {"channels": None}

    @classmethod
    def resolve(
        cls,
        *,
        weights: str | None = None,
        layer: Literal["fc6", "fc7"] = "fc6",
        squashed: bool = False,
        channels: Literal["RGB", "BGR"] | None = None,
    ) -> Resolved:
        """`squashed` resizes to 112x112 and keeps windows inside the clip, as for MSVD-QA.

        `channels` overrides the channel order that the checkpoint's layout implies.
        """
        fetched = fetch_weights(cls.checkpoint_named(weights), "--motion-weights")
        return Resolved(fetched, {"layer": layer, "squashed": squashed, "channels": channels})

    def __init__(
        self, weights: Path, *, layer: str, squashed: bool, channels: str | None = None
    ) -> None:
        super().__init__()
        on_gpu = self.device.type == "cuda"
        self.squashed = squashed
        self.window = Window(8, 8, shift_inside=squashed)
        self.batch_rows = 32 if on_gpu else 4
        self.layouts = {"motion": Layout.dense(_WIDTH)}

        network, preprocessing = _load_network(weights)
        self.preprocessing = preprocessing._replace(channels=channels or preprocessing.channels)
        self.details = {"preprocessing": self.preprocessing._asdict(), "window": vars(self.window)}
        self.mean = torch.tensor(self.preprocessing.mean, dtype=torch.float32, device=self.device)

        # On a CPU, one window's early activations fill the cache; the large late layers need
        # batches.
        names = [name for name, _ in network.named_children()]
        middle = names.index("conv4a")
        first_dense = names.index("fc6")
        end = names.index(layer) + 2  # with its ReLU
        self.early_layers = accel.tune(network[:middle], self.device)
        self.late_layers = torch.nn.Sequential(
            accel.tune(network[middle:first_dense], self.device),
            network[first_dense:end].to(self.device),
        )
        self.early_batch_size = self.batch_rows if on_gpu else 1

    def prepare(self, rgb: np.ndarray) -> torch.Tensor:
        size: Sequence[int] | None = (_SIDE, _SIDE) if self.squashed else self.preprocessing.size
        if size is None:
            scale = _SHORT_SIDE / min(rgb.shape[:2])
            size = [int(side * scale + 0.5) for side in rgb.shape[:2]]
        cropped = runtime.resize_and_crop(rgb, size, _SIDE)
        return cropped.flip(-1) if self.preprocessing.channels == "BGR" else cropped

    def _forward(self, windows: Sequence[Sequence[torch.Tensor]]) -> dict[str, torch.Tensor]:
        videos = (runtime.stack_windows(self.device, windows) - self.mean).permute(0, 4, 1, 2, 3)
        maps = [self.early_layers(chunk) for chunk in videos.split(self.early_batch_size)]
        return {"motion": self.late_layers(torch.cat(maps))}


def build_layers() -> torch.nn.Sequential:
    """(n, 3, 16, 112, 112) -> fc7 after its ReLU, with the key names of DavideA/c3d-pytorch."""
    nn = torch.nn
    modules = OrderedDict[str, torch.nn.Module]()
    channels = 3
    for name, width in _CONVOLUTIONS.items():
        modules[f"conv{name}"] = nn.Conv3d(channels, width, 3, padding=1)
        modules[f"relu{name}"] = nn.ReLU()
        if not name.endswith("a"):
            kernel = (1, 2, 2) if name == "1" else (2, 2, 2)
            padding = (0, 1, 1) if name == "5b" else (0, 0, 0)
            modules[f"pool{name[0]}"] = nn.MaxPool3d(kernel, padding=padding)
        channels = width
    modules |= {"flatten": nn.Flatten(), "fc6": nn.Linear(8192, _WIDTH), "relu6": nn.ReLU()}
    modules |= {"fc7": nn.Linear(_WIDTH, _WIDTH), "relu7": nn.ReLU()}
    return nn.Sequential(modules)


def _load_network(weights: Path) -> tuple[torch.nn.Sequential, _Preprocessing]:
    with torch.device("meta"):
        network = build_layers()
    state = {
        key.removeprefix("backbone."): tensor
        for key, tensor in runtime.read_state_dict(weights).items()
        if not key.startswith(("fc8.", "backbone.fc8.", "cls_head."))
    }
    is_mmaction2 = any(".conv." in key for key in state)
    key_map = {}
    for key in network.state_dict():
        module, parameter = key.split(".")
        if is_mmaction2 and module.startswith("conv"):
            # MMAction2 calls conv1 conv1a.
            key_map[key] = f"{module.ljust(6, 'a')}.conv.{parameter}"
    runtime.load_strictly(network, state, weights, "C3D", key_map)
    accel.speed_up(network)
    return network, _MMACTION2 if is_mmaction2 else _CAFFE
