"""A clip that is stored again while a replacement is unfinished."""

import pytest

from reelqa.cli import main
from reelqa.store import IncompleteError, PartWriter, Source, swap_in, write_feature
from tests.store.helpers import DENSE, generate_rows, read_seeds


def store_clips(store, clips, *, replace=False, finish=False, drop_missing=False):
    """Store each {clip: (seed, content)} whose content is new, as extraction does."""
    with write_feature(store, "frames", {"new": 1} if replace else {}, replace=replace) as writer:
        with PartWriter(writer.destination(DENSE, {})) as part:
            for clip, (seed, content) in clips.items():
                if clip not in writer.entries or writer.entries[clip].content != content:
                    part.append({"times": generate_rows(seed)[:, 0], "values": generate_rows(seed)})
                    part.commit(clip, Source(content, clip))
        if finish:
            swap_in([writer], drop_missing=drop_missing)


@pytest.fixture
def store(store):
    """The replacement holds `a`, whose file has since changed and been extracted again."""
    store_clips(store, {"a": (2, "first edit"), "b": (3, "c")}, replace=True)
    store_clips(store, {"a": (2, "second edit")}, replace=True)
    store_clips(store, {"a": (4, "third edit")})
    return store


def test_stale_clip_blocks_the_swap(store):
    with pytest.raises(IncompleteError, match=r"\(a\)"):
        store_clips(store, {}, replace=True, finish=True)
    assert read_seeds(store) == {"a": 4, "b": 1}


@pytest.mark.parametrize("content", ["third edit", "second edit", "fourth edit"])
def test_stale_clip_is_stored_again(content, store):
    store_clips(store, {"a": (5, content)}, replace=True, finish=True)
    assert read_seeds(store) == {"a": 5, "b": 3}


def test_drop_missing_drops_a_stale_clip(store):
    store_clips(store, {}, replace=True, finish=True, drop_missing=True)
    assert main(["verify", str(store)]) == 0
    (store / "frames/index/zarr.json").unlink()  # the parts must not bring the clip back
    assert read_seeds(store) == {"b": 3}


def test_clip_from_the_same_content_is_not_stale(store):
    store_clips(store, {"a": (0, "second edit")})
    store_clips(store, {}, replace=True, finish=True)
    assert read_seeds(store) == {"a": 2, "b": 3}
