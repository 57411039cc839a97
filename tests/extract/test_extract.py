import os
import subprocess

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional as transforms

from benchmarks import formula_weights
from reelqa import ReelqaError, open_store
from reelqa.cli import main
from reelqa.decode import Sampling
from reelqa.extract import ExtractOptions, estimate, extract
from reelqa.extract.extractor_spec import load_networks
from reelqa.store.describe import describe_store
from tests.extract.mark_reader import MarkReader, extract_marks, mark_stage
from tests.support import EXPECTED, INPUTS, read_store_contents, write_clip


@pytest.mark.parametrize("cores", ["1", "3"])
def test_only_damaged_clips_fail(cores, tmp_path, monkeypatch):
    monkeypatch.setenv("REELQA_THREADS", cores)
    inputs = [INPUTS / "good", INPUTS / "damaged"]
    summary = extract_marks(inputs, tmp_path, relative_names=True)
    assert summary.failed.keys() == {str(INPUTS / name) for name in EXPECTED["damaged"]}
    names = {
        name: name if (INPUTS / name).is_dir() else name.rsplit(".", 1)[0]
        for name in EXPECTED["good"]
    }
    assert read_store_contents(tmp_path) == {
        names[name].removeprefix("good/"): good["rows"] for name, good in EXPECTED["good"].items()
    }
    assert describe_store(open_store(tmp_path))["failed"] == summary.failed
    again = extract_marks(inputs, tmp_path, relative_names=True)
    assert (again.stored, again.unchanged, len(again.failed)) == (0, 46, 10)


def test_resume_follows_content(tmp_path, monkeypatch):
    clips, store = tmp_path / "clips", tmp_path / "store"
    write_clip(clips / "a", [1, 2])
    write_clip(clips / "b", [3])
    assert extract_marks(clips, store).stored == 2
    clips = clips.rename(tmp_path / "moved")
    assert extract_marks(clips, store).stored == 0
    with monkeypatch.context() as patch:
        patch.setattr("reelqa.extract.plan.add_content_hash", None)  # the move is remembered
        assert extract_marks(clips, store).unchanged == 2
    write_clip(clips / "a", [1, 5])
    os.utime(clips / "b/1.png", (1, 1))
    assert extract_marks(clips, store).stored == 1
    assert read_store_contents(store) == {"a": [1, 5], "b": [3]}


@pytest.fixture
def extracted(tmp_path):
    clips, store = tmp_path / "clips", tmp_path / "store"
    write_clip(clips / "a", [1, 5])
    write_clip(clips / "b", [3])
    extract_marks(clips, store)
    return clips, store


def test_other_file_of_a_stored_name_needs_overwrite(extracted, tmp_path):
    clips, store = extracted
    other = write_clip(tmp_path / "other/a", [9])
    with pytest.raises(ReelqaError, match=f"{clips / 'a'}.*{other}"):
        extract_marks(other, store)
    assert read_store_contents(store) == {"a": [1, 5], "b": [3]}
    extract_marks(other, store, overwrite=True)
    assert read_store_contents(store) == {"a": [9], "b": [3]}


def test_other_sampling_needs_replace_feature(extracted):
    clips, store = extracted
    with pytest.raises(ReelqaError, match=r"sampling\.fps .*3.*1"):
        extract_marks(clips, store, fps=1)
    assert read_store_contents(store) == {"a": [1, 5], "b": [3]}
    extract_marks(clips, store, fps=1, replace_feature=("frames",))
    assert read_store_contents(store) == {"a": [1], "b": [3]}


def test_clip_corrupted_after_extraction_is_reported_as_outdated(tmp_path):
    clip = write_clip(tmp_path / "a", [1, 2])
    extract_marks(clip, tmp_path / "store")
    (clip / "2.png").write_bytes(b"broken")
    summary = extract_marks(clip, tmp_path / "store")
    assert "earlier version" in summary.failed[str(clip)]
    assert describe_store(open_store(tmp_path / "store"))["failed"] == summary.failed
    extract_marks(write_clip(clip, [3, 4]), tmp_path / "store")
    assert not describe_store(open_store(tmp_path / "store"))["failed"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frames_weights": "resnet50"}, r"write \./resnet50"),
        ({"frames_model": "resnet18"}, "describes a checkpoint file"),
        ({"frames_weights": "own.pth", "frames_model": "vit_small_patch16_224"}, r"224\.dino"),
        ({"recipe": "light", "features": (), "motion_weights": "own.pth"}, "recipe lacks"),
    ],
)
def test_options_that_would_make_other_features_are_refused(
    options, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "resnet50").mkdir()
    (tmp_path / "own.pth").touch()
    with pytest.raises(ReelqaError, match=message):
        ExtractOptions(**{"features": ("frames",), **options}).resolve()


def test_a_recipe_is_unaltered_only_with_its_own_values():
    recipe_values = {"fps": 3, "detector": "frcnn", "frames_weights": "timm/resnet101.tv_in1k"}
    assert ExtractOptions(**recipe_values).unaltered_recipe() == "tvqa"
    for name, value in {"fps": 1, "regions_count": 2, "regions_weights": "my/own"}.items():
        assert ExtractOptions(**{name: value}).unaltered_recipe() is None


def test_consecutive_errors_abort_the_run(tmp_path, monkeypatch):
    load_networks([mark_stage()])  # past the check of its contract
    monkeypatch.setattr(MarkReader, "compute", lambda *_: 1 / 0)
    assert len(extract_marks(INPUTS / "good/av1.mp4", tmp_path).failed) == 1
    with pytest.raises(ReelqaError, match=r"20 clips.*ZeroDivisionError"):
        extract_marks(INPUTS / "good", tmp_path, relative_names=True)


@pytest.mark.parametrize("total", [1, 5, 16, 40])
@pytest.mark.parametrize("inside", [False, True])
def test_motion_windows(total, inside, tmp_path):
    clip = write_clip(tmp_path / "a", range(total))
    stages = [mark_stage(), mark_stage("motion", window=[8, 8, inside])]
    extract_marks(clip, tmp_path / "store", stages, folder_fps=9)
    store, centres = open_store(tmp_path / "store"), np.arange(0, total, 3)
    firsts = (centres - 8).clip(0, max(0, total - 16)) if inside else centres - 8
    assert np.array_equal(
        store.read("motion", "a"), (firsts[:, None] + np.arange(16)).clip(0, total - 1)
    )
    assert np.array_equal(store["motion"].times("a"), store["frames"].times("a"))


def test_clip_is_decoded_once_for_its_missing_features(tmp_path, monkeypatch):
    clip, decodes, real = INPUTS / "good/whole_seconds.mp4", [], Sampling.read_timed_frames
    monkeypatch.setattr(
        Sampling, "read_timed_frames", lambda *a, **k: decodes.append(a) or real(*a, **k)
    )
    stages = [
        mark_stage(),
        mark_stage("motion", window=[8, 8, False]),
        mark_stage("third", seconds=0),
    ]
    extract_marks(clip, tmp_path, stages[:2])
    assert len(decodes) == 1
    assert open_store(tmp_path).read("motion", "whole_seconds")[1].tolist() == list(range(2, 18))
    assert extract_marks(clip, tmp_path, stages).stage_seconds.keys() == {
        "third",
        "reading",
        "writing",
    }


ESTIMATED_CLIPS = [INPUTS / "good/h264_long_gop.mp4", INPUTS / "good/frames_png"]
ROW_COUNT = sum(len(EXPECTED["good"][f"good/{clip.name}"]["rows"]) for clip in ESTIMATED_CLIPS)


def test_dry_run_estimates_without_writing(tmp_path):
    actual = extract_marks(ESTIMATED_CLIPS, tmp_path / "new/store", dry_run=True).estimate
    assert (actual.count, actual.rows, actual.nbytes) == (2, ROW_COUNT, ROW_COUNT * 10)
    assert actual.seconds > 0
    assert not list(tmp_path.iterdir())


def test_run_that_exceeds_the_disk_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(estimate, "get_free_bytes", lambda _: ROW_COUNT * 10 - 1)
    with pytest.raises(ReelqaError, match=f"{ROW_COUNT} rows"):
        extract_marks(ESTIMATED_CLIPS, tmp_path / "store")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.slow
def test_stored_rows_match_the_plain_network_on_ffmpegs_frames(
    device, ffmpeg, checkpoints, tmp_path, request, capsys
):
    if device == "cpu":
        request.getfixturevalue("without_gpu")
    clip, expected = INPUTS / "good/bt709.mp4", EXPECTED["good"]["good/bt709.mp4"]
    command = [
        "extract",
        clip,
        INPUTS / "damaged/text.mp4",
        "--features",
        "frames",
        "--store",
        tmp_path,
    ]
    # Only the GPU needs a worker here, to show that one gets the card.
    command += ["--frames-weights", checkpoints.resnet101, "--workers", int(device == "cuda")]
    assert main(list(map(str, command))) == 1
    assert "text.mp4: not a video" in capsys.readouterr().out

    raw = subprocess.check_output(
        [ffmpeg, "-v", "error", "-i", clip, "-pix_fmt", "rgb24", "-f", "rawvideo", "-"]
    )
    frames = np.frombuffer(raw, np.uint8).reshape(-1, expected["height"], expected["width"], 3)
    images = [
        Image.fromarray(frames[i]).resize((224, 224), Image.BILINEAR) for i in expected["rows"]
    ]
    x = transforms.normalize(
        torch.stack(list(map(transforms.to_tensor, images))),
        (0.485, 0.456, 0.406),
        (0.229, 0.224, 0.225),
    )
    plain = formula_weights.create_resnet("resnet101")
    plain.fc = torch.nn.Identity()
    with torch.no_grad():
        expected_rows, actual_rows = (
            plain(x),
            torch.tensor(open_store(tmp_path).read("frames", "bt709")).float(),
        )
    assert torch.cosine_similarity(actual_rows, expected_rows).min() >= (
        0.9999 if device == "cpu" else 0.999
    )
    assert torch.cdist(actual_rows, expected_rows).argmin(1).tolist() == list(
        range(len(actual_rows))
    )


def test_replacing_keeps_the_old_feature_until_the_new_network_loads(tmp_path):
    clip = write_clip(tmp_path / "a", [4])
    extract_marks(clip, tmp_path / "store")
    torch.save({"weight": torch.zeros(1)}, tmp_path / "wrong.pth")
    options = ExtractOptions(
        features=("frames",),
        frames_weights=str(tmp_path / "wrong.pth"),
        replace_feature=("frames",),
        workers=0,
    )
    with pytest.raises(ReelqaError, match="not a checkpoint of resnet101"):
        extract(clip, tmp_path / "store", options)
    assert read_store_contents(tmp_path / "store") == {"a": [4]}
