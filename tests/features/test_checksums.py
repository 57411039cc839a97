"""A checkpoint's checksum is cached, and never outlives the file's content."""

import hashlib
import os
import time

import pytest

from reelqa.features import checksums
from reelqa.features.checksums import hash_weight_files


@pytest.fixture
def weights(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(checksums, "_MIN_CACHED_BYTES", 0)
    monkeypatch.setattr(checksums, "_TIMESTAMP_RESOLUTION_SECONDS", 0.02)
    path = tmp_path / "model.safetensors"
    path.write_bytes(b"first")
    time.sleep(0.03)
    hash_weight_files([path])
    return path


def test_an_unchanged_file_is_not_read_again(weights, monkeypatch):
    monkeypatch.delattr(checksums, "hash_file")
    assert hash_weight_files([weights]) == {weights: hashlib.sha256(b"first").hexdigest()}


def test_a_rewrite_that_restores_the_size_and_date_is_detected(weights):
    stat = weights.stat()
    weights.write_bytes(b"other")
    os.utime(weights, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    time.sleep(0.03)
    assert hash_weight_files([weights]) == {weights: hashlib.sha256(b"other").hexdigest()}


def test_a_damaged_entry_is_ignored(weights, tmp_path):
    (entry,) = (tmp_path / "cache/reelqa/checksums").iterdir()
    entry.write_bytes(b"\xff")
    assert hash_weight_files([weights]) == {weights: hashlib.sha256(b"first").hexdigest()}
