"""Clips in object storage give what the same files give on disk, and are fetched sparingly."""

import shutil
from urllib.parse import parse_qs

import av
import numpy as np
import pytest

from reelqa import ReelqaError, open_store
from reelqa.cli import main
from reelqa.decode import sample_frames
from reelqa.decode.clip_path import BLOCK_BYTES, to_clip_path
from reelqa.extract import ExtractOptions, extract
from reelqa.extract.clips import find_clips, identify_source
from reelqa.util.errors import ClipError
from reelqa.util.object_storage import StorageAccessError, StorageUnavailableError, close_clients
from tests.extract.mark_reader import extract_marks
from tests.object_storage import send_error, upload_directory
from tests.support import INPUTS, ROOT, read_store_contents, write_clip

COLOURS = f"{ROOT}/examples/colour_extractor.py:Colours"
VIDEO = INPUTS / "good/short_200ms.mp4"


def list_downloads(server):
    return [request for request in server.requests if request.method == "GET" and request.range]


def count_downloaded_bytes(server):
    ranges = [request.range.removeprefix("bytes=").split("-") for request in list_downloads(server)]
    return sum(int(last) + 1 - int(first) for first, last in ranges)


def extract_colours(clip, store, **options):
    return extract(clip, store, ExtractOptions(features=(COLOURS,), workers=0, **options))


def decode_or_describe_error(path, **sampling):
    try:
        return [(s.time_seconds, s.rgb.tobytes()) for s in sample_frames(path, **sampling)]
    except ClipError as error:
        return str(error).removeprefix(str(path))


@pytest.fixture
def clips(tmp_path):
    directory = tmp_path / "clips"
    write_clip(directory / "show/frames", [5, 6, 7])
    for name in ("plain.mp4", "show/watch?v=a #1 100%25 [é]+.mp4"):
        shutil.copy(VIDEO, directory / name)
    (directory / "notes.txt").write_text("not a clip")
    (directory / "._plain.mp4").write_text("metadata from macOS")
    return directory


@pytest.fixture
def prefix(clips, bucket):
    return upload_directory(clips, bucket / "clips")


@pytest.fixture(scope="module")
def long_video(tmp_path_factory):
    """Four minutes of noise in over 8 MB. Every frame is a key frame."""
    path = tmp_path_factory.mktemp("long") / "long.mp4"
    with av.open(path, "w") as container:
        settings = {"width": 96, "height": 96, "pix_fmt": "yuvj420p"}
        stream = container.add_stream("mjpeg", 10, {"qmin": "3", "qmax": "3"}, **settings)
        rng = np.random.default_rng(0)
        for _ in range(2400):
            rgb = rng.integers(256, size=(96, 96, 3), dtype=np.uint8)
            container.mux(stream.encode(av.VideoFrame.from_ndarray(rgb)))
        container.mux(stream.encode())
    return path


@pytest.fixture
def remote_long_video(long_video, bucket):
    (bucket / "long.mp4").upload_file(long_video)
    return bucket / "long.mp4"


def test_every_sample_input_decodes_or_fails_as_on_disk(bucket):
    paths = [*INPUTS.glob("good/*.*"), *INPUTS.glob("damaged/*.*")]
    names = [str(path.relative_to(INPUTS)) for path in paths if path.is_file()]
    assert len(names) > 20
    for name in names:
        (bucket / name).upload_file(INPUTS / name)
        expected = decode_or_describe_error(INPUTS / name, count=2)
        assert decode_or_describe_error(str(bucket / name), count=2) == expected, name


@pytest.mark.parametrize("relative_names", [False, True])
def test_a_prefix_has_the_clips_of_its_directory(clips, prefix, relative_names):
    local = find_clips([clips], relative_names)
    expected = {name: path.replace(str(clips), str(prefix)) for name, path in local.items()}
    assert len(expected) == 3
    assert find_clips([f"{prefix}/"], relative_names) == expected


def test_a_prefix_gives_the_rows_and_hashes_of_its_directory(clips, prefix, tmp_path):
    extract_marks(clips, tmp_path / "local")
    assert extract_marks(prefix, tmp_path / "remote").stored == 3
    assert read_store_contents(tmp_path / "remote") == read_store_contents(tmp_path / "local")
    assert extract_marks(clips, tmp_path / "remote").unchanged == 3


def test_a_short_video_is_downloaded_once(prefix, s3_server, tmp_path):
    extract_marks(prefix / "plain.mp4", tmp_path / "store", frame_count=2)
    assert count_downloaded_bytes(s3_server) == VIDEO.stat().st_size


def test_a_rerun_downloads_nothing(prefix, s3_server, tmp_path):
    extract_marks(prefix, tmp_path / "store")
    s3_server.requests.clear()
    assert extract_marks(prefix, tmp_path / "store").unchanged == 3
    assert all("list-type" in r.query for r in s3_server.requests if r.method != "HEAD")


def test_a_frame_replaced_within_the_same_second_is_extracted_again(clips, prefix, tmp_path):
    extract_marks(prefix, tmp_path / "store")
    write_clip(clips / "show/frames", [5, 9, 7])
    (prefix / "show/frames/2.png").upload_file(clips / "show/frames/2.png")
    assert extract_marks(prefix, tmp_path / "store").stored == 1
    assert read_store_contents(tmp_path / "store")["frames"] == [5, 9, 7]


def test_a_list_in_a_bucket_names_relative_keys_and_urls(prefix, tmp_path):
    (prefix / "show/list.txt").write_bytes(f"./frames\r\n{prefix}/plain.mp4\r\n".encode())
    flags = ["--features", COLOURS, "--relative-names", "--workers", "0"]
    assert main(["extract", f"@{prefix}/show/list.txt", "--store", f"{tmp_path}/s", *flags]) == 0
    assert sorted(open_store(tmp_path / "s").clips("colours")) == ["clips/plain", "frames"]


def test_a_listed_url_that_does_not_exist_is_named(prefix, tmp_path):
    (tmp_path / "list.txt").write_text(f"{prefix}/plain.mp4\n{prefix}/plain.mp\n")
    with pytest.raises(ReelqaError, match=r"plain\.mp \(line 2\)"):
        find_clips([f"@{tmp_path}/list.txt"])


def test_a_partial_name_is_no_prefix(prefix):
    with pytest.raises(ReelqaError, match=f"{prefix}/sho does not exist"):
        find_clips([prefix / "sho"])


def test_a_missing_bucket_is_named_before_a_store_is_made(bucket, tmp_path):
    with pytest.raises(StorageAccessError, match="s3://mistyped"):
        extract_marks("s3://mistyped/clips", tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_no_clip_of_5000_is_lost_to_paging(bucket, s3_server):
    from moto.s3.models import s3_backends

    backend = s3_backends["123456789012"]["aws"]
    names = {f"video{number}" for number in range(5000)}
    for name in names:
        backend.put_object(bucket.bucket, f"clips/{name}.mp4", b"0")
    assert find_clips([bucket / "clips"]).keys() == names
    assert sum("continuation-token" in parse_qs(r.query) for r in s3_server.requests) >= 4


def test_a_few_frames_of_a_long_video_fetch_only_their_ranges(
    long_video, remote_long_video, s3_server
):
    actual = decode_or_describe_error(remote_long_video, count=3)
    assert actual == decode_or_describe_error(long_video, count=3)
    assert count_downloaded_bytes(s3_server) < long_video.stat().st_size / 3


def test_extraction_does_not_download_a_long_video_to_hash_it(
    long_video, remote_long_video, s3_server, tmp_path
):
    assert extract_colours(remote_long_video, tmp_path / "store", frame_count=2).stored == 1
    assert count_downloaded_bytes(s3_server) < long_video.stat().st_size / 3


def test_a_long_video_is_recognised_after_a_move_in_either_direction(long_video, remote_long_video):
    local = identify_source(str(long_video))
    remote = identify_source(str(remote_long_video))
    assert identify_source(remote.path, known_sources=[local]).content == local.content
    assert identify_source(local.path, known_sources=[remote]).content == remote.content


def test_a_long_video_that_is_edited_between_its_ends_has_another_hash(
    long_video, remote_long_video
):
    original = identify_source(str(remote_long_video))
    content = bytearray(long_video.read_bytes())
    content[len(content) // 2] ^= 1
    remote_long_video.write_bytes(bytes(content))
    assert identify_source(original.path, known_sources=[original]).content != original.content


def test_random_reads_equal_those_of_the_file(bucket):
    rng = np.random.default_rng(0)
    content = rng.bytes(5 * BLOCK_BYTES + 17)
    (bucket / "data").write_bytes(content)
    with to_clip_path(bucket / "data").open("rb") as file:
        for offset, size in rng.integers(len(content) + 100, size=(50, 2)).tolist():
            file.seek(offset)
            assert file.read(size) == content[offset : offset + size]


def test_an_object_that_is_replaced_during_decoding_fails(long_video, remote_long_video):
    samples = sample_frames(remote_long_video, fps=10)
    next(samples)
    remote_long_video.write_bytes(long_video.read_bytes() + b"\0")
    with pytest.raises(ClipError, match="changed during the run"):
        list(samples)


def test_an_outage_during_decoding_stops_the_run_and_stores_no_truncated_clip(
    remote_long_video, s3_server, tmp_path, monkeypatch
):
    def fail_after_eight_downloads(environ, start_response, application):
        if len(list_downloads(s3_server)) > 8:
            return send_error(start_response, 503, "SlowDown")
        return application(environ, start_response)

    monkeypatch.setenv("REELQA_RETRY_SECONDS", "0.2")
    close_clients()
    s3_server.intercept = fail_after_eight_downloads
    with pytest.raises(StorageUnavailableError, match=r"long\.mp4"):
        extract_colours(remote_long_video, tmp_path / "store", fps=1, keep_damaged=True)
    assert not open_store(tmp_path / "store").clips("colours")
