"""Stores in a bucket behave as stores on disk do."""

import json
import multiprocessing
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr

from reelqa import ReelqaError, open_store
from reelqa.cli import main
from reelqa.inference.trained.loader import BatchLoader
from reelqa.store import Layout, PartWriter, block_cache, ragged_rows, swap_in, write_feature
from reelqa.store.layout import Column
from reelqa.store.verify import verify_store
from reelqa.store.zarr_format import CorruptStoreError
from reelqa.streams.read_ahead import ReadAheadSampler
from reelqa.train import train
from reelqa.util.object_storage import ForkedProcessError
from tests.object_storage import ACCESS_KEY, SECRET_KEY, download_directory, upload_directory
from tests.store.helpers import (
    DENSE,
    flip_bit,
    generate_rows,
    get_only_part,
    publish,
    read_seeds,
    write_seeds,
)
from tests.support import create_resolved_inputs


@pytest.fixture
def local(tmp_path):
    return write_seeds(tmp_path / "local", {"a": 0, "b": 1, "c": 2, "d": 3, "e": 4})


@pytest.fixture
def remote(local, bucket):
    return upload_directory(local, bucket / "store")


def test_downloaded_store_opens_in_zarr(bucket, tmp_path):
    store = write_seeds(bucket / "a b/store", {"a": 0}, {"b": 1})
    copy = download_directory(store, tmp_path / "copy")
    assert read_seeds(str(store)) == read_seeds(copy) == {"a": 0, "b": 1}
    assert [result.is_valid for result in verify_store(copy)] == [True]
    values = zarr.open_array(get_only_part(copy) / "values", mode="r")
    assert np.array_equal(values[70:], generate_rows(1))


def test_uploaded_store_grows(remote):
    write_seeds(remote, {"a": 5, "f": 0})
    assert read_seeds(remote) == {"a": 5, "b": 1, "c": 2, "d": 3, "e": 4, "f": 0}


def test_random_spans_equal_the_written_rows(remote, monkeypatch):
    monkeypatch.setattr(block_cache, "CACHE_BLOCK_BYTES", 100_001)
    rng = np.random.default_rng(0)
    draws = [(int(rng.integers(5)), *sorted(rng.integers(75, size=2))) for _ in range(200)]
    spans = [("abcde"[seed], start / 3, stop / 3) for seed, start, stop in draws]
    actual = open_store(remote).read_many("frames", spans)
    clips = [generate_rows(seed) for seed in range(5)]
    for rows, (seed, start, stop) in zip(actual, draws, strict=True):
        assert np.array_equal(rows, clips[seed][start:stop])


def test_ragged_rows_may_be_empty(bucket):
    layout = Layout("ragged", {"values": Column("float16", (2,))})
    rows = [np.ones((2, 2)), np.ones((0, 2)), np.full((1, 2), 3)]
    with (
        write_feature(bucket, "regions", {}) as writer,
        PartWriter(writer.destination(layout, {})) as part,
    ):
        part.commit("empty")
        part.append({"times": np.arange(3), **ragged_rows([{"values": row} for row in rows])})
        part.commit("full")
    empty, full = open_store(bucket).read_many("regions", [("empty", 0, 9), ("full", 1, 9)])
    assert (empty, [row.tolist() for row in full]) == ([], [[], [[3, 3]]])


def test_reader_follows_a_merge(remote):
    feature = open_store(remote)["frames"]
    feature.clips()
    write_seeds(remote, {"f": 0})
    assert np.array_equal(feature.values("e"), generate_rows(4))


def test_replacement_deletes_the_old_feature(remote):
    old_objects = set((remote / "frames").list_objects())
    with write_feature(remote, "frames", {"fps": 1}, replace=True) as writer:
        publish(writer.destination(DENSE, {}), {"a": generate_rows(5)})
        swap_in([writer], drop_missing=True)
    assert read_seeds(remote) == {"a": 5}
    remaining = set(remote.list_objects())
    assert not [path for path in remaining & old_objects if "part-" in path.key]
    assert not [path for path in remaining if "_replacements" in path.key]


def test_dry_run_writes_nothing(bucket, s3_server):
    with write_feature(bucket / "store", "frames", {}, dry_run=True):
        pass
    assert {request.method for request in s3_server.requests} <= {"GET", "HEAD"}


def test_prefix_with_other_objects_is_refused(bucket):
    (bucket / "clips/a.mp4").write_bytes(b"video")
    with pytest.raises(ReelqaError, match=str(bucket / "clips")):
        write_seeds(bucket / "clips", {"a": 0})
    assert len(bucket.list_objects()) == 1


def test_repair_finds_damage_that_the_cache_hides(local, remote):
    read_seeds(remote)
    shard = get_only_part(local) / "values/c.0.0"
    flip_bit(shard, 5)
    (remote / shard.relative_to(local)).upload_file(shard)
    (result,) = verify_store(remote, repair=True)
    assert list(result.corrupt_clips) == ["a"]
    assert read_seeds(remote) == {"b": 1, "c": 2, "d": 3, "e": 4}
    quarantined = result.quarantine_directory / shard.relative_to(local / "frames")
    assert quarantined.read_bytes() == shard.read_bytes()


@pytest.mark.parametrize("size", [None, 1000], ids=["altered", "truncated"])
def test_damaged_object_is_refused(size, local, bucket):
    shard = get_only_part(local) / "values/c.0.0"
    flip_bit(shard, 5)
    shard.write_bytes(shard.read_bytes()[:size])
    with pytest.raises(CorruptStoreError, match=get_only_part(local).name):
        read_seeds(upload_directory(local, bucket))


@pytest.mark.parametrize("size", [None, 3], ids=["altered", "truncated"])
def test_damaged_cache_is_downloaded_again(size, remote):
    expected = read_seeds(remote)
    for path in Path(open_store(remote)["frames"].cache.directory).glob("*.block"):
        flip_bit(path, 5)
        path.write_bytes(path.read_bytes()[:size])
    assert read_seeds(remote) == expected


def test_cache_stays_within_its_limit(remote, monkeypatch):
    monkeypatch.setattr(block_cache, "CACHE_BLOCK_BYTES", 100_000)
    monkeypatch.setenv("REELQA_CACHE_GB", "0.0008")
    feature = open_store(remote)["frames"]
    for seed, clip in enumerate(feature.iterate_prefetched("abcde")):
        assert np.array_equal(feature.values(clip), generate_rows(seed))
    sizes = [path.stat().st_size for path in Path(feature.cache.directory).glob("*.block")]
    assert 0 < sum(sizes) <= 800_000


def test_unwritable_cache_does_not_stop_a_read(local, remote, monkeypatch):
    monkeypatch.setenv("REELQA_CACHE_DIR", str(local / "zarr.json"))
    assert read_seeds(remote) == read_seeds(local)


def test_forked_process_fails_instead_of_hanging(remote):
    feature = open_store(remote)["frames"]
    feature.clips()
    context = multiprocessing.get_context("fork")
    with context.Pool(1) as pool, pytest.raises(ForkedProcessError, match="spawn"):
        pool.apply_async(feature.values, ["a"]).get(timeout=30)


def test_commands_take_a_url(local, bucket, tmp_path, capsys):
    url = str(bucket / "imported")
    commands = [
        f"export {local} --layout npy --out {tmp_path}/first",
        f"import {tmp_path}/first --layout npy --store {url}",
        f"verify {url}",
        f"compare {local} {url}",
        f"export {url} --layout npy --out {tmp_path}/second",
    ]
    assert [main(command.split()) for command in commands] == [0] * len(commands)
    assert np.array_equal(np.load(tmp_path / "second/frames/e.npy"), generate_rows(4))
    capsys.readouterr()
    assert main(["info", url, "--json"]) == 0
    description = json.loads(capsys.readouterr().out)
    assert (description["path"], description["incomplete"]) == (url, {})
    assert description["features"]["frames"]["rows"] == 350


@pytest.mark.usefixtures("without_gpu")
def test_remote_training_equals_local_training(tiny, bucket, s3_server, tmp_path):
    options = replace(tiny, epochs=2, streams=("frames",))
    store = upload_directory(tiny.store, bucket / "store")
    train(options, tmp_path / "local-run")
    s3_server.requests.clear()
    train(replace(options, store=str(store)), tmp_path / "remote-run")
    local_record, remote_record = (
        json.loads((tmp_path / name / "run.json").read_text())
        for name in ("local-run", "remote-run")
    )
    assert remote_record["history"] == local_record["history"]
    assert remote_record["options"]["store"] == str(store)
    ranges = [request for request in s3_server.requests if request.range]
    assert len(set(ranges)) == len(ranges) > 0  # so the second epoch has downloaded nothing
    run_files = b"".join(
        p.read_bytes() for p in (tmp_path / "remote-run").rglob("*") if p.is_file()
    )
    for secret in (ACCESS_KEY, SECRET_KEY, s3_server.endpoint):
        assert secret.encode() not in run_files


def build_examples(options):
    inputs = create_resolved_inputs(options)
    loaded = inputs.load_split("train")
    return inputs.build_examples(loaded, inputs.build_lexicon(loaded.questions))


def test_sampler_downloads_all_that_a_batch_reads(tiny, bucket, s3_server, monkeypatch):
    monkeypatch.setattr(block_cache, "CACHE_BLOCK_BYTES", 2000)
    store = upload_directory(tiny.store, bucket)
    examples = build_examples(replace(tiny, store=store, streams=("frames", "regions", "concepts")))
    (key,) = ReadAheadSampler(examples, [([0, 7, 29], 0)])
    s3_server.requests.clear()
    examples[key]
    assert s3_server.requests == []


def test_parent_reads_what_a_forked_worker_lacks(tiny, bucket, monkeypatch):
    options = replace(tiny, streams=("frames",))
    monkeypatch.setenv("REELQA_CACHE_GB", "1e-9")
    keys = [([index], 0) for index in range(17)]
    device = torch.device("cpu")
    local_examples = build_examples(options)
    examples = build_examples(replace(options, store=upload_directory(tiny.store, bucket)))
    with closing(BatchLoader(examples, device, worker_count=1)) as loader:
        actual = [batch.contexts["frames"].rows for batch in loader.iter_batches(keys)]
    expected = [local_examples[key].to(device).contexts["frames"].rows for key in keys]
    torch.testing.assert_close(actual, expected)
