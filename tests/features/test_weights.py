import functools
import http.server
import shutil
import threading
from pathlib import Path

import huggingface_hub
import pytest
from huggingface_hub.errors import EntryNotFoundError

from reelqa import ReelqaError
from reelqa.cli import main
from reelqa.extract import TextOptions
from reelqa.features import weights
from tests.features import tiny
from tests.support import INPUTS

OLD, NEW = "a" * 40, "b" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A cache with the weights of an old commit, and a hub whose main branch is newer."""
    served, cached = tmp_path / "served", tmp_path / "cache/models--lab--bert"
    for commit in (OLD, NEW):
        tiny.save_bert(served / commit)
    (cached / "snapshots" / OLD).mkdir(parents=True)
    for name in ("config.json", "model.safetensors"):
        shutil.copy(served / OLD / name, cached / "snapshots" / OLD)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(OLD)

    def download(_, file, revision=None):
        commit = revision or NEW
        if not (served / commit / file).exists():
            raise EntryNotFoundError(file)
        (cached / "snapshots" / commit).mkdir(exist_ok=True)
        return shutil.copy(served / commit / file, str(cached / "snapshots" / commit))

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return served


@pytest.mark.parametrize("commit", [OLD, NEW])
def test_a_models_files_come_from_one_revision(commit, hub):
    if commit == NEW:
        shutil.rmtree(hub / OLD)
    (spec,) = TextOptions(bert_weights="lab/bert").resolve()
    assert spec.weights.revision == Path(spec.weights.path).name == commit
    assert spec.build().tokenizer.tokenize("a cat") == ["a", "cat"]


def test_the_tokenizer_is_in_the_identity(tmp_path):
    tiny.save_bert(tmp_path)
    (before,) = TextOptions(bert_weights=str(tmp_path)).resolve()
    tiny.build_tokenizer(words="other words").save_pretrained(tmp_path)
    (after,) = TextOptions(bert_weights=str(tmp_path)).resolve()
    assert before.get_settings("bert") != after.get_settings("bert")


def test_sharded_weights_load(tmp_path):
    model = tiny.save_bert(tmp_path)
    (tmp_path / "model.safetensors").unlink()
    model.save_pretrained(tmp_path, max_shard_size="10KB")
    (spec,) = TextOptions(bert_weights=str(tmp_path)).resolve()
    assert spec.build().compute(["a cat"])["bert"][0].shape == (4, 16)


def test_every_unavailable_checkpoint_is_listed_with_its_flag(tmp_path, monkeypatch, capsys):
    def raise_network_error(*_, **__):
        raise OSError(101, "Network is unreachable")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", raise_network_error)
    monkeypatch.setattr("urllib.request.urlopen", raise_network_error)
    assert main(["extract", str(INPUTS / "good/av1.mp4"), "--store", str(tmp_path / "s")]) == 2
    *_, frames, motion, detector, labels, remedy = capsys.readouterr().err.splitlines()
    flags = [line.split()[-1] for line in (frames, motion, detector, labels)]
    assert flags == [
        "--frames-weights",
        "--motion-weights",
        "--regions-weights",
        "--regions-labels",
    ]
    assert "resnet101.tv_in1k (Network is unreachable)" in frames
    assert "--recipe modern" in remedy
    assert not (tmp_path / "s").exists()


def test_downloads_are_cached_and_checked(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (served := tmp_path / "served").mkdir()
    (served / "w.pth").write_bytes(b"abc")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/w.pth"
        fetched = weights.fetch_weights(weights.Checkpoint(url, sha256="ba7816bf"), "--flag")
        assert fetched.source == url
        shutil.rmtree(served)
        with pytest.raises(ReelqaError, match=r"w\.pth.*ba7816bf.*--flag"):
            weights.fetch_weights(weights.Checkpoint(url, sha256="0000"), "--flag")
        with pytest.raises(ReelqaError, match=r"w\.pthother.*--flag"):
            weights.fetch_weights(weights.Checkpoint(url + "other"), "--flag")
        server.shutdown()
