import random
import threading
from contextlib import closing

import numpy as np
import pytest

from reelqa import open_store
from reelqa.extract import batching
from reelqa.extract.extractor_spec import load_networks
from reelqa.extract.prefetch import ClipPrefetcher
from tests.extract.mark_reader import MarkReader, WindowReader, extract_marks, mark_stage
from tests.support import read_store_contents, write_clip

RAISES, OVERFLOWS = 900, 901


def test_stills_arrive_in_full_batches(tmp_path, monkeypatch):
    sizes, original_compute = [], MarkReader.compute
    load_networks([mark_stage()])
    monkeypatch.setattr(
        MarkReader, "compute", lambda s, b: sizes.append(len(b)) or original_compute(s, b)
    )
    extract_marks(write_clip(tmp_path / "images", range(100)), tmp_path / "store", stills=True)
    assert read_store_contents(tmp_path / "store") == {str(n + 1): [n] for n in range(100)}
    assert sizes.count(MarkReader.batch_rows) >= 15  # all but the last batch of each task


@pytest.mark.parametrize("seed", range(4))
def test_failure_in_a_shared_batch_affects_one_clip(seed, tmp_path, monkeypatch):
    rng, original_compute = random.Random(seed), MarkReader.compute

    def compute_with_faults(self, batch):
        if RAISES in batch:
            raise RuntimeError("this frame")
        rows = original_compute(self, batch)["marks"]
        return {"marks": np.where(rows == OVERFLOWS, np.inf, rows)}

    stages = [mark_stage(), mark_stage("motion", window=[1, 1])]
    load_networks(stages)
    monkeypatch.setenv("REELQA_THREADS", str(1 + seed % 2))
    monkeypatch.setattr(batching, "_MAX_BUFFERED_ROWS", rng.choice([3, 500]))
    monkeypatch.setattr(MarkReader, "compute", compute_with_faults)
    monkeypatch.setattr(WindowReader, "compute", original_compute)
    monkeypatch.setattr(WindowReader, "batch_rows", rng.randint(1, 20))
    clips = {f"c{n}": rng.sample(range(800), rng.randint(1, 7)) for n in range(30)}
    raising, overflowing, unreadable = rng.sample(sorted(clips), 3)
    clips[raising][-1], clips[overflowing][-1] = RAISES, OVERFLOWS
    for name, indices in clips.items():
        write_clip(tmp_path / "clips" / name, indices)
    (tmp_path / "clips" / unreadable / f"{len(clips[unreadable])}.png").write_bytes(b"broken")

    summary = extract_marks(tmp_path / "clips", tmp_path / "store", stages)
    for name in (raising, overflowing, unreadable):
        assert str(tmp_path / "clips" / name) in summary.failed
        del clips[name]
    assert read_store_contents(tmp_path / "store") == clips
    assert summary.rows == sum(map(len, clips.values()))
    motion = open_store(tmp_path / "store")["motion"]
    assert {name: motion.values(name)[:, 1].tolist() for name in motion.clips()} == clips


def test_prefetching_respects_the_memory_budget():
    produced, barrier = [], threading.Barrier(2, timeout=30)

    def read(heartbeat):
        barrier.wait()
        for number in range(50):
            produced.append(number)
            yield np.full(100, number, np.uint8)

    with closing(ClipPrefetcher(threads=2, max_bytes=1000)) as prefetcher:
        consumed = []
        for task in [prefetcher.submit_read(read), prefetcher.submit_read(read)]:
            for item in prefetcher.iterate_items(task, lambda: None):
                consumed.append(item[0])
                # The budget, one awaited item, and one blocked item in each thread.
                assert len(produced) - len(consumed) <= 10 + 3
    assert consumed == [*range(50)] * 2
