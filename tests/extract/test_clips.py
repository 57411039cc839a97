"""Finding clips: every path in an input directory is a clip or is reported."""

import os
import shutil
from pathlib import Path

import pytest

from reelqa import ReelqaError
from reelqa.extract.clips import (
    add_content_hash,
    find_clips,
    has_source_changed,
    identify_source,
    read_source_metadata,
)
from tests.decode.helpers import convert, read_indices, run_ffmpeg
from tests.support import INPUTS, write_clip


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def find_names(*inputs, **options):
    notes = []
    clips = find_clips(map(Path, inputs), report=notes.append, **options)
    return sorted(clips), "\n".join(notes)


def test_colliding_names_are_refused():
    with pytest.raises(ReelqaError, match=r"a/clip\.mp4 and .*b/clip\.mp4.*--relative-names"):
        find_names(INPUTS / "good/names")


def test_name_is_the_normalized_stem(tmp_path):
    write_clip(tmp_path / "show/s1.e2", [0])
    create_files(tmp_path, "cafe\N{COMBINING ACUTE ACCENT}.MP4", "._x.mp4")
    assert find_names(tmp_path, tmp_path / "show") == (["café", "s1.e2"], "")


def test_missing_input_is_refused(tmp_path):
    with pytest.raises(ReelqaError, match="typo"):
        find_names(tmp_path / "typo")


def test_rare_video_formats_are_found(ffmpeg, tmp_path):
    hevc = INPUTS / "good/hevc.mp4"
    convert(ffmpeg, tmp_path / "a.ivf", "-c copy", INPUTS / "good/vp9.webm")
    convert(ffmpeg, tmp_path / "b.hevc", "-c copy", hevc)
    convert(ffmpeg, tmp_path / "c.h265", "-c copy", hevc)
    convert(ffmpeg, tmp_path / "d.ogg", "-t 1 -q:v 8")
    run_ffmpeg(ffmpeg, "-f lavfi -i sine=d=1", tmp_path / "a.ogg")
    names, notes = find_names(tmp_path)
    assert names == ["a", "b", "c", "d"]
    assert notes.endswith(f"(1): {tmp_path}/a.ogg")
    assert all(read_indices(path)[0] == 0 for path in find_clips([tmp_path]).values())


def test_skipped_paths_are_reported(tmp_path):
    create_files(tmp_path, "a.mp4", "a.jpg", "odd.rmvb", ".hidden.mp4", "old.zarr/zarr.json")
    create_files(tmp_path, "__MACOSX/a.mp4", *(f"{number}.srt" for number in range(20)))
    create_files(write_clip(tmp_path / "frames", [0]), "poster.jpg", "Thumbs.db")
    (tmp_path / "empty").mkdir()
    (tmp_path / "frames/loop").symlink_to(tmp_path)
    names, notes = find_names(tmp_path)
    assert names == ["a", "frames"]
    assert set(notes.replace(f"{tmp_path}/", "").replace("skipped ", "").splitlines()) == {
        "hidden files and directories (1): .hidden.mp4",
        "files that are not videos or frames (21): 1 like odd.rmvb, 20 like 0.srt",
        "still images beside videos (1): a.jpg",
        "empty directories (1): empty",
        "images that are not numbered (1): frames/poster.jpg",
        "links to a parent directory (1): frames/loop",
        "feature stores (1): old.zarr",
    }


def test_empty_input_is_refused_only_without_other_clips(tmp_path):
    create_files(tmp_path, "a.mp4", "__MACOSX/a.mp4")
    (tmp_path / "empty").mkdir()
    assert find_names(tmp_path / "__MACOSX", tmp_path / "empty", tmp_path / "a.mp4")[0] == ["a"]
    with pytest.raises(ReelqaError, match="empty"):
        find_names(tmp_path / "empty")


@pytest.mark.parametrize("target", ["/no/such/disk", "day2"], ids=["missing", "itself"])
def test_broken_link_error_names_its_target(target, tmp_path):
    (tmp_path / "day2").symlink_to(target)
    with pytest.raises(ReelqaError, match=f"is a link to {target}"):
        read_source_metadata(find_clips([tmp_path])["day2"])
    with pytest.raises(ReelqaError, match=f"is a link to {target}"):
        find_names(tmp_path / "day2")


def test_search_exceeds_the_recursion_limit(tmp_path):
    directories = [f"{tmp_path}{'/d' * depth}" for depth in range(1, 1020)]
    for directory in directories:
        Path(directory).mkdir()
    create_files(Path(directories[-1]), "a.mp4")
    try:
        assert find_names(tmp_path)[0] == ["a"]
    finally:  # pytest's own cleaning recurses
        Path(directories[-1], "a.mp4").unlink()
        os.removedirs(directories[-1])


def test_each_animation_is_a_clip(tmp_path):
    for name in ("1.png", "2.webp"):
        shutil.copy(INPUTS / f"everyday/animated{name[1:]}", tmp_path / name)
    assert find_names(tmp_path) == (["1", "2"], "")
    create_files(tmp_path, "2.mp4")
    assert find_clips([tmp_path]) == {"1": f"{tmp_path}/1.png", "2": f"{tmp_path}/2.mp4"}


def test_directory_hash_covers_only_the_pattern(tmp_path):
    plain = write_clip(tmp_path / "plain", [1, 2])
    mixed = write_clip(tmp_path / "mixed", [1, 2])
    shutil.copy(mixed / "1.png", mixed / "flow_1.png")
    selected = add_content_hash(read_source_metadata(str(mixed), "[0-9]*"), "[0-9]*")
    whole = add_content_hash(read_source_metadata(str(plain)))
    assert (selected.content, selected.size) == (whole.content, whole.size)
    assert add_content_hash(read_source_metadata(str(mixed))).content != whole.content


@pytest.fixture
def source(tmp_path):
    (tmp_path / "a.mp4").write_bytes(b"first")
    os.utime(tmp_path / "a.mp4", (1, 1))
    return identify_source(str(tmp_path / "a.mp4"))


@pytest.mark.parametrize(
    ("content", "max_hashed_bytes", "expected"),
    [(b"first", None, False), (b"other", None, True), (b"other", 4, False), (b"longer", 4, True)],
)
def test_rewritten_source_is_compared_by_content(content, max_hashed_bytes, expected, source):
    Path(source.path).write_bytes(content)
    assert has_source_changed(source, max_hashed_bytes=max_hashed_bytes) == expected


def test_known_hash_is_reused_only_for_an_untouched_file(source):
    known = source._replace(content="recorded")
    assert identify_source(source.path, known_sources=[known]).content == "recorded"
    Path(source.path).touch()
    assert identify_source(source.path, known_sources=[known]).content == source.content


def test_list_file_names_its_clips(tmp_path, monkeypatch):
    create_files(tmp_path, "day1/cam.mp4", "day2/cam.mp4", "#1 é.mp4", "more/x.mp4")
    lines = ["# chosen", "day1/cam.mp4", "", f"{tmp_path}/day2/cam.mp4 ", "#1 é.mp4", "./more/"]
    (tmp_path / "list.txt").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    expected = ["#1 é", "day1/cam", "day2/cam", "more/x"]
    assert find_names(f"@{tmp_path}/list.txt", relative_names=True)[0] == expected
    create_files(tmp_path, "lists/a.txt")
    (tmp_path / "lists/a.txt").write_text("#1 é.mp4", "latin-1")
    monkeypatch.chdir(tmp_path)
    assert find_names("@lists/a.txt", encoding="latin-1")[0] == ["#1 é"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"a.mp4\nb.mp4\n\nc.mp4", r"b\.mp4 \(line 2\), c\.mp4 \(line 4\)"),
        (b"\n", "lists no clips"),
        (b"caf\xe9.mp4", "--encoding"),
        ("a.mp4".encode("utf-16-le"), "--encoding"),
        (None, "cannot read the list"),
    ],
)
def test_invalid_list_file_is_refused(content, message, tmp_path):
    create_files(tmp_path, "a.mp4")
    if content:
        (tmp_path / "list.txt").write_bytes(content)
    with pytest.raises(ReelqaError, match=message):
        find_names(f"@{tmp_path}/list.txt")
