"""A worker gets the client's weights and code without a path in common."""

import shutil
from functools import partial
from pathlib import Path

import pytest

from reelqa import ReelqaError
from reelqa.cluster import open_pool
from reelqa.extract.worker_files import localize_weights
from reelqa.features.weights import Checkpoint, fetch_weights
from reelqa.util.registry import Registry

pytestmark = pytest.mark.slow

REVISION = "a" * 40
MODEL_FILES = {
    "config.json": '{"model_type": "bert"}',
    "model.safetensors.index.json": '{"weight_map": {"a": "1.safetensors"}}',
    "1.safetensors": "shard",
    "vocab.txt": "word",
}


def write_files(directory, files):
    for name, text in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_text(text)


def localize_on_worker(weights, cluster):
    with open_pool(cluster, 1) as pool:
        (localized,) = pool.run_on_all_workers(partial(localize_weights, weights))
    return Path(localized.path)


@pytest.fixture
def client_directory(tmp_path, monkeypatch):
    """A path that leads to `tmp_path` in this process alone."""
    monkeypatch.chdir(tmp_path)
    return Path("/proc/self/cwd")


@pytest.fixture
def hub_weights(client_directory, monkeypatch):
    """Return a function that fetches a model from the client's own Hugging Face cache."""

    def fetch(name):
        cache = client_directory / f"hub/models--lab--{name}"
        write_files(cache, {"refs/main": REVISION, f"snapshots/{REVISION}/model.safetensors": name})
        return fetch_weights(Checkpoint(f"lab/{name}"), "--weights")

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(client_directory / "hub"))
    return fetch


def test_a_worker_gets_hub_weights_by_name_and_revision(hub_weights, joined, worker_home):
    snapshots = worker_home / "hub/models--lab--net/snapshots"
    write_files(snapshots, {f"{REVISION}/model.safetensors": "net", "../refs/main": "b" * 40})
    write_files(snapshots, {f"{'b' * 40}/model.safetensors": "a newer revision"})
    path = localize_on_worker(hub_weights("net"), joined)
    assert path == snapshots / REVISION / "model.safetensors"


def test_a_worker_does_not_load_its_corrupt_copy(hub_weights, joined, worker_home):
    cache = worker_home / "hub/models--lab--other"
    write_files(cache, {f"snapshots/{REVISION}/model.safetensors": "corrupt"})
    assert localize_on_worker(hub_weights("other"), joined).read_text() == "other"


def test_a_local_model_directory_is_copied_whole(client_directory, joined, monkeypatch):
    monkeypatch.setattr("reelqa.cluster.client_files._CHUNK_BYTES", 16)
    write_files(client_directory / "model", MODEL_FILES)
    checkpoint = Checkpoint(str(client_directory / "model"), parts=("tokenizer",))
    copy = localize_on_worker(fetch_weights(checkpoint, "--weights"), joined)
    assert copy.parent.name == "client-files"
    assert {file.name: file.read_text() for file in copy.iterdir()} == MODEL_FILES


def test_weights_that_changed_after_the_run_began_are_refused(tmp_path, joined):
    write_files(tmp_path, {"net.pth": "original"})
    weights = fetch_weights(Checkpoint(str(tmp_path / "net.pth")), "--weights")
    write_files(tmp_path, {"net.pth": "retrained"})
    with pytest.raises(ReelqaError, match=r"net\.pth was changed"):
        localize_on_worker(weights, joined)


@pytest.mark.parametrize("location", ["{directory}/sent_part.py", "sent_package.part"])
def test_a_worker_gets_a_components_source_from_the_client(location, joined, tmp_path, monkeypatch):
    source = "from sent_sizes import SIZE\nclass Part: size = SIZE"
    files = {"sent_part.py": source, "sent_package/part.py": source, "sent_sizes.py": "SIZE = 7"}
    write_files(tmp_path / "code", {**files, "sent_package/__init__.py": ""})
    monkeypatch.chdir(tmp_path / "code")
    name = f"{location.format(directory=tmp_path / 'code')}:Part"

    def get_size():
        return Registry("part", {})[name].size

    get_size()
    with open_pool(joined, 1) as pool:
        monkeypatch.chdir(tmp_path)
        shutil.rmtree(tmp_path / "code")
        assert pool.run_on_all_workers(get_size) == [7]
