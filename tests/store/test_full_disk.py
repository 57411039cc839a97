"""Exports onto a disk that fills up, each in a child process, since HDF5 can crash one."""

import multiprocessing
import resource

import h5py
import numpy as np
import pytest

from reelqa import open_store
from reelqa.store import Column, Layout, ragged_rows
from reelqa.store.export import export_features
from reelqa.util.errors import AbortedError
from tests.support import store_rows

CLIP_COUNT = 60


@pytest.fixture(scope="module")
def stores(tmp_path_factory):
    """Small arrays, which HDF5 buffers and writes only when it closes a dataset."""
    root = tmp_path_factory.mktemp("stores")
    values = np.ones((4, 256), "f2")
    items = ragged_rows([{"values": values, "scores": np.ones(4), "classes": np.ones(4)}])
    columns = {"scores": Column("float32"), "classes": Column("int16")}
    regions = Layout("ragged", {"values": Column("float16", (256,)), **columns})
    for prefix in ("", "video"):
        clips = [f"{prefix}{index}" for index in range(CLIP_COUNT)]
        store = root / (prefix or "numbered")
        for name in ("frames", "motion"):
            store_rows(store, name, Layout.dense(256), {clip: {"values": values} for clip in clips})
        store_rows(store, "regions", regions, dict.fromkeys(clips, items))
    return root


def export_with_size_limits(store, layout, output, limits):
    for limit in limits:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))
        with pytest.raises(AbortedError, match=output.name):
            export_features(open_store(store), output, layout)
    assert not h5py.h5f.get_obj_ids(types=h5py.h5f.OBJ_FILE)


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    "layout", ["hdf5", "tvqa-frames", "tvqa-regions", "tgif-frames", "msrvtt", "nextqa"]
)
def test_full_disk_raises_an_error(layout, stores, tmp_path):
    store = stores / ("video" if layout == "msrvtt" else "numbered")
    output = tmp_path / "export.h5"
    export_features(open_store(store), output, layout)
    size = output.stat().st_size
    output.unlink()
    arguments = store, layout, output, [0, 3000, size // 3, size - 5000, size - 1]
    child = multiprocessing.get_context("fork").Process(
        target=export_with_size_limits, args=arguments
    )
    child.start()
    child.join()
    assert child.exitcode == 0
    assert not list(tmp_path.iterdir())
