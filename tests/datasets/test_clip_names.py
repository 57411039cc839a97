import pytest

from reelqa import ReelqaError
from tests.datasets.helpers import open_directory, write_questions


def resolve_names(directory, clips, stored_names):
    write_questions(directory / "test.csv", clips)
    return open_directory(directory).resolve_clips(stored_names, "the store")


@pytest.mark.parametrize(
    ("clip", "stored_name"),
    [
        ("clip", "clip.avi"),
        ("clip", "clip.MP4"),
        ("videos/clip", "clip.avi"),
        ("/data/upload/1/ec4f217b-clip.mp4", "clip"),
        ("85940927-clip.mp4", "clip.mp4"),
        ("ec4f217b-clip.mp4", "ec4f217b-clip"),
    ],
)
def test_question_finds_its_stored_clip(clip, stored_name, tmp_path):
    assert resolve_names(tmp_path, [clip], {stored_name, "other"}) == {clip: stored_name}


def test_date_is_not_an_upload_prefix(tmp_path):
    assert resolve_names(tmp_path, ["20240131-cam.mp4"], {"cam"}) == {}


def test_two_uploads_of_one_name_are_refused(tmp_path):
    with pytest.raises(ReelqaError, match=r"aef9c00b.*ec4f217b.*'clip'"):
        resolve_names(tmp_path, ["ec4f217b-clip.mp4", "aef9c00b-clip.mp4"], {"clip"})


def test_reported_upload_prefixes(shared):
    dataset = open_directory(
        shared / "inputs/reported/tables/upload_prefix", columns=["ignore=lead_time"]
    )
    stored_names = [f"clip{number}" for number in range(8)]
    assert list(dataset.resolve_clips(stored_names, "the store").values()) == stored_names


def test_msvd_finds_youtube_names_with_an_extension(shared):
    directory = shared / "data/msvd_qa"
    pairs = map(str.split, (directory / "youtube_mapping.txt").read_text().splitlines())
    expected = {clip: f"{youtube_name}.avi" for youtube_name, clip in pairs}
    dataset = open_directory(directory, "msvd-qa")
    names = dataset.resolve_clips(set(expected.values()), "the store")
    assert all(names.get(q.clip) == expected[q.clip] for q in dataset.load("test"))
