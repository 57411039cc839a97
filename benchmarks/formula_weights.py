"""Checkpoints in the published layouts, filled by a formula, for networks too large to ship."""

import json
import re
import zlib
from pathlib import Path

import numpy as np
import torch

LAYOUTS = Path(__file__).parent / "checkpoint_layouts"

_GAINS = {
    "stem.conv1.weight": 0.02,
    "conv3.norm.weight": 0.3,
    "anchor_deltas.weight": 0.2,
    "cls_score.weight": 10,
    "cls_embedding.weight": 50,
    "attr_score.weight": 2,
}
_LAST_BIASES = {"cls_score.bias": 13, "attr_score.bias": 8}


def create_noise(key, shape):
    return np.random.RandomState(zlib.crc32(key.encode())).uniform(-1, 1, shape)


def create_weight(key, shape):
    if key.endswith("num_batches_tracked"):
        return torch.zeros(shape, dtype=torch.int64)
    u = create_noise(key, shape)
    if "cell_anchors" in key:
        boxes = [(r, s / 2 / r**0.5) for r in (0.5, 1, 2) for s in (64, 128, 256, 512)]
        values = 4 * u + [np.array([-1, -r, 1, r]) * half for r, half in boxes]
    elif key.endswith("running_var"):
        values = 0.01 + 0.005 * u
    elif key.endswith("norm.weight"):
        values = 0.1 + 0.02 * u
    elif u.ndim == 1:
        values = 0.1 * u
    else:
        values = (u - u.mean(tuple(range(1, u.ndim)), keepdims=True)) * (6 / u[0].size) ** 0.5
    values *= next((gain for end, gain in _GAINS.items() if key.endswith(end)), 1)
    values[-1] += next((bias for end, bias in _LAST_BIASES.items() if key.endswith(end)), 0)
    return torch.from_numpy(values.astype(np.float32))


def create_resnet(architecture):
    """A torchvision ResNet with formula weights."""
    import torchvision

    network = torchvision.models.get_model(architecture).eval()
    state = {}
    for key, tensor in network.state_dict().items():
        detector_key = re.sub(r"bn(\d)", r"conv\1.norm", key).replace("downsample.1", "norm")
        state[key] = create_weight(detector_key, tuple(tensor.shape))
    network.load_state_dict(state)
    return network


def create_frcnn_state():
    shapes = json.loads((LAYOUTS / "frcnn_keys.json").read_text())
    return {key: create_weight(key, tuple(shape)) for key, shape in shapes.items()}


def create_c3d_state(layout="c3d_pytorch"):
    keys = json.loads((LAYOUTS / "c3d_keys.json").read_text())
    names = keys["mmaction2_to_c3d_pytorch"] if layout == "mmaction2" else {}
    return {
        key: create_weight(names.get(key, key), tuple(shape)) for key, shape in keys[layout].items()
    }


def write_labels(directory):
    directory.mkdir(exist_ok=True)
    for kind, count in (("objects", 1600), ("attributes", 400)):
        lines = [f"{kind[:3].title()}{index},synonym" for index in range(count)]
        (directory / f"{kind}_vocab.txt").write_text("\n".join(lines) + "\n")
    return directory
