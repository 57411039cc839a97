import gc
import os
import shutil
from pathlib import Path

import pytest
import torch

from benchmarks import formula_weights
from reelqa.train import TrainOptions
from tests.accel.switch import either_path
from tests.object_storage import bucket, s3_server, unreachable_endpoint
from tests.support import write_tiny_dataset

__all__ = ["bucket", "either_path", "s3_server", "unreachable_endpoint"]

SHARED = Path(__file__).parents[2] / "shared"


def require_resource(is_available, description, variable):
    """Skip where the resource is missing, unless the environment says that it must be there."""
    if not is_available:
        (pytest.fail if os.environ.get(variable) else pytest.skip)(f"needs {description}")


def pytest_runtest_setup(item):
    # reelqa collects garbage when it releases a network. Traversing every object that torch and
    # transformers import would then take longer than most tests.
    gc.collect()
    gc.freeze()
    if item.get_closest_marker("gpu"):
        require_resource(torch.cuda.is_available(), "a CUDA device", "REELQA_REQUIRE_GPU")


@pytest.fixture
def without_gpu(monkeypatch):
    """Run on the CPU, subprocesses too, for a test that compares at float32's precision."""
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


@pytest.fixture(scope="session")
def shared():
    """Real data that may not be redistributed, in a directory beside the checkout."""
    require_resource(SHARED.is_dir(), "the directory ../shared", "REELQA_REQUIRE_SHARED")
    return SHARED


@pytest.fixture(scope="session")
def ffmpeg():
    require_resource(shutil.which("ffmpeg"), "the ffmpeg program", "REELQA_REQUIRE_FFMPEG")
    return "ffmpeg"


class Checkpoints:
    """Formula weights in the published layouts, written on first use."""

    def __init__(self, directory):
        self.directory = directory

    def _save_once(self, name, make):
        if not (path := self.directory / name).exists():
            torch.save(make(), path)
        return path

    @property
    def frcnn(self):
        return self._save_once("pytorch_model.bin", formula_weights.create_frcnn_state)

    @property
    def c3d(self):
        return self._save_once("c3d.pickle", formula_weights.create_c3d_state)

    @property
    def resnet101(self):
        return self._save_once(
            "resnet101.pth", lambda: formula_weights.create_resnet("resnet101").state_dict()
        )

    @property
    def labels(self):
        return formula_weights.write_labels(self.directory / "labels")


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    return Checkpoints(tmp_path_factory.mktemp("checkpoints"))


@pytest.fixture
def tiny(tmp_path):
    (directory := tmp_path / "data").mkdir()
    sizes = {"width": 8, "epochs": 1, "batch_size": 8}
    return TrainOptions(
        dataset="tvqa", annotations=directory, store=write_tiny_dataset(directory), **sizes
    )
