import shutil

import numpy as np
import pytest

from reelqa import open_store
from reelqa.cli import main
from reelqa.decode import Sampling
from reelqa.extract.clips import add_content_hash, read_source_metadata
from reelqa.store import Layout, PartWriter, write_feature
from reelqa.workflows.show import load_thumbnails
from tests.decode.helpers import SOURCE, read_row_indices
from tests.inputs import marks
from tests.support import INPUTS, write_clip


def store_clip(store, path, sampling):
    causes = []
    times = [
        t for _, times in sampling.read_timed_frames(path, on_damage=causes.append) for t in times
    ]
    source = add_content_hash(
        read_source_metadata(str(path), sampling.folder_pattern), sampling.folder_pattern
    )
    writing = write_feature(store, "frames", {"sampling": sampling.get_settings()})
    with writing as writer, PartWriter(writer.destination(Layout.dense(1), {})) as part:
        part.append({"times": np.array(times), "values": np.zeros((len(times), 1))})
        part.commit(path.stem, source, note="".join(causes))
    return open_store(store)["frames"]


def read_thumbnail_indices(feature, path):
    rows = range(feature.get_row_count(path.stem))
    thumbnails = load_thumbnails(feature, path.stem, rows, path)
    return [marks.read_marks(np.asarray(thumbnail.image)).index for thumbnail in thumbnails]


@pytest.mark.parametrize(
    "sampling", [Sampling(), Sampling("inner", count=7)], ids=["rate", "count"]
)
@pytest.mark.parametrize(
    "name", ["good/h264_bpyramid_23976.mp4", "good/uneven_delays.gif", "damaged/corrupt_middle.mp4"]
)
def test_the_sheet_shows_the_frames_of_the_rows(name, sampling, tmp_path):
    feature = store_clip(tmp_path, INPUTS / name, sampling)
    expected = read_row_indices(INPUTS / name, sampling, on_damage=len)
    assert read_thumbnail_indices(feature, INPUTS / name) == expected


def test_the_sheet_finds_which_images_were_the_frames(tmp_path):
    directory = write_clip(tmp_path / "a", [4, 5])
    for number in (1, 2):
        (directory / f"{number}.png").rename(directory / f"img_{number}0.png")
    write_clip(directory, [8, 9])
    sampling = Sampling(folder_pattern="img*", folder_numbering="any")
    assert read_thumbnail_indices(
        store_clip(tmp_path / "store", directory, sampling), directory
    ) == [4, 5]


@pytest.mark.parametrize("suffix", ["png", "JPG", "pdf", "svg"])
def test_only_a_previous_sheet_is_overwritten(suffix, tmp_path):
    store_clip(tmp_path / "store", SOURCE, Sampling(fps=0.1))
    out = tmp_path / f"sheet.{suffix}"
    options = ["--count", "1", "--out", str(out)]
    for clip in (SOURCE.stem, SOURCE.name):
        assert main(["show", str(tmp_path / "store"), clip, *options]) == 0
    shutil.copy(INPUTS / "everyday/animated.png", out)
    assert main(["show", str(tmp_path / "store"), SOURCE.stem, *options]) == 2
    assert out.read_bytes() == (INPUTS / "everyday/animated.png").read_bytes()


@pytest.mark.parametrize("name", ["1.png", "3.png", "clip.mp4"])
def test_a_source_frame_is_never_replaced_or_added(name, tmp_path, capsys):
    directory = write_clip(tmp_path / "a", [4, 5])
    store_clip(tmp_path / "store", directory, Sampling())
    before = {path: path.read_bytes() for path in directory.iterdir()}
    assert main(["show", str(tmp_path / "store"), "a", "--out", str(directory / name)]) == 2
    assert "will not write" in capsys.readouterr().err
    assert {path: path.read_bytes() for path in directory.iterdir()} == before
