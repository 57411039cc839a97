"""The effect of each flag that the tests of its own package do not set."""

import json
import shutil
import zipfile
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from reelqa import open_store
from reelqa.cli import main
from reelqa.store import Layout, ragged_rows
from tests.inference import tiny_chat
from tests.support import INPUTS, ROOT, build_arguments, store_rows

WHISPER = "openai/whisper-tiny"
SPEECH_CLIP = INPUTS / "reported/clips/out_of_phase.mp4"
FIXTURE = ROOT / "tests/format2"


def run_command(*arguments):
    assert main(list(map(str, arguments))) == 0


def read_record(run_directory):
    return json.loads((run_directory / "run.json").read_text())


def have_equal_weights(*run_directories):
    first, second = (load_file(path / "best.safetensors") for path in run_directories)
    return all(first[name].equal(second[name]) for name in first)


@pytest.fixture
def train_with(tiny, tmp_path, without_gpu):
    def run_training(name, *arguments, streams=("I",)):
        options = replace(tiny, streams=streams, batch_size=15)
        run_command(*build_arguments(options, tmp_path / name), "--trackers", "none", *arguments)
        return tmp_path / name

    return run_training


def test_validate_every_validates_within_an_epoch(train_with):
    history = read_record(train_with("run", "--validate-every", 15))["history"]
    assert [point["epoch"] for point in history] == [0.5, 1]  # of 30 training questions


def test_dcca_weight_scales_the_correlation_loss(train_with):
    runs = [
        train_with(f"weight{weight}", "--fusion", "dcca", "--dcca-weight", weight)
        for weight in (0, 5)
    ]
    assert not have_equal_weights(*runs)


def test_max_regions_hides_the_lower_scored_regions(train_with, tiny):
    layout = open_store(tiny.store)["regions"].layout
    clips = open_store(tiny.store).clips("regions")
    for name, value in (("first", 1), ("second", -1)):  # only the second region differs
        regions = {"values": np.stack([np.eye(7)[0], value * np.eye(7)[1]]), "scores": [0.9, 0.1]}
        store_rows(tiny.store, name, layout, dict.fromkeys(clips, ragged_rows([regions] * 45)))

    def train_on_both(count):
        arguments = ("--no-timestamps", "--max-regions", count, "--rename")
        return [
            train_with(f"{name}{count}", *arguments, f"regions={name}", streams=("R",))
            for name in ("first", "second")
        ]

    assert have_equal_weights(*train_on_both(1))
    assert not have_equal_weights(*train_on_both(90))


def test_submission_metadata_reaches_the_archive(tmp_path):
    run = shutil.copytree(FIXTURE / "finished/tvqa", tmp_path / "run")
    run_command(
        *("submit", run, "--out", tmp_path / "entry.zip", "--model-name", "m", "--author", "a"),
        *("--annotations", FIXTURE / "tvqa", "--store", FIXTURE / "tvqa/store"),
        *("--institution", "Lab", "--description", "A method.", "--show-on-leaderboard"),
        *("--paper-link", "paper.pdf", "--code-link", "code.zip"),
    )
    with zipfile.ZipFile(tmp_path / "entry.zip") as archive:
        metadata = json.loads(archive.read("meta.json"))
    expected = {
        "institution": "Lab",
        "description": "A method.",
        "paper_link": "paper.pdf",
        "code_link": "code.zip",
        "show_on_leaderboard": True,
    }
    assert expected.items() <= metadata.items()


def test_second_feature_selects_the_other_operand(tmp_path, capsys):
    store = tmp_path / "store"
    for name, row in (("frames", [1.0, 0.0]), ("rotated", [0.6, 0.8])):
        store_rows(store, name, Layout.dense(2), {"clip": {"values": np.array([row])}})
    run_command("compare", store, store, "--second-feature", "rotated", "--json")
    cosines = json.loads(capsys.readouterr().out)["cosines"]
    assert cosines == {"clip": pytest.approx(0.6, abs=1e-3)}


@pytest.fixture
def noise_image(tmp_path):
    pixels = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)
    Image.fromarray(pixels).save(tmp_path / "noise.png")
    return tmp_path / "noise.png"


@pytest.fixture
def extract_with(tmp_path):
    def run_extraction(clip, feature, *arguments):
        store = tmp_path / f"store{len(list(tmp_path.glob('store*')))}"
        options = ("--store", store, "--features", feature, "--workers", 0)
        run_command("extract", clip, *options, *arguments)
        return open_store(store)[feature].values(clip.stem)

    return run_extraction


def test_motion_layer_fc7_is_one_layer_after_fc6(extract_with, checkpoints, without_gpu):
    clip = INPUTS / "good/whole_seconds.mp4"
    arguments = ("--motion-weights", checkpoints.c3d, "--frame-count", 1, "--motion-layer")
    fc6, fc7 = (extract_with(clip, "motion", *arguments, layer) for layer in ("fc6", "fc7"))
    weights = torch.load(checkpoints.c3d, mmap=True)
    expected = np.maximum(fc6 @ weights["fc7.weight"].numpy().T + weights["fc7.bias"].numpy(), 0)
    np.testing.assert_allclose(fc7, expected, atol=0.02 * expected.max())


def test_regions_selection_changes_the_boxes(extract_with, checkpoints, noise_image):
    arguments = (
        *("--stills", "--regions-weights", checkpoints.frcnn, "--regions-short-side", 64),
        *("--regions-labels", checkpoints.labels, "--feature-options", "proposals=8"),
    )
    ranked, caffe = (
        extract_with(noise_image, "regions", *arguments, "--regions-selection", selection)
        for selection in ("ranked", "caffe")
    )
    assert not np.array_equal(ranked, caffe)


@pytest.mark.downloads
def test_transcript_language_sets_the_decoded_language(extract_with):
    arguments = ("--transcript-weights", WHISPER, "--transcript-language", "ru")
    options = ("--feature-options", "confidence_threshold=-100")
    text = " ".join(extract_with(SPEECH_CLIP, "transcript", *arguments, *options))
    assert any(
        "\N{CYRILLIC SMALL LETTER A}" <= letter <= "\N{CYRILLIC SMALL LETTER YA}" for letter in text
    )


@pytest.fixture
def ask_with(tmp_path, capsys, without_gpu):
    model = tiny_chat.save("smolvlm", tmp_path / "model")

    def get_probabilities(clip, *arguments):
        capsys.readouterr()
        run_command("ask", model, clip, "Who?", "--choices", "a cat", "a dog", "--json", *arguments)
        return json.loads(capsys.readouterr().out)["probabilities"]

    return get_probabilities


def test_frame_size_downscales_each_frame(ask_with, tmp_path):
    checkerboard = 255 * (np.indices((16, 16)).sum(0) % 2).astype(np.uint8)
    Image.fromarray(checkerboard).save(tmp_path / "checkerboard.png")
    Image.new("L", (1, 1), 128).save(tmp_path / "mean.png")
    expected = pytest.approx(ask_with(tmp_path / "mean.png"), abs=1e-4)
    assert ask_with(tmp_path / "checkerboard.png", "--frame-size", 1) == expected
    assert ask_with(tmp_path / "checkerboard.png") != expected


@pytest.mark.downloads
def test_transcribe_shows_the_speech_as_subtitles_would(ask_with, extract_with, tmp_path):
    lines = extract_with(SPEECH_CLIP, "transcript", "--transcript-weights", WHISPER)
    subtitles = tmp_path / "speech.srt"
    cues = [f"{n}\n00:00:0{n},000 --> 00:00:0{n},500\n{line}\n" for n, line in enumerate(lines, 1)]
    subtitles.write_text("\n".join(cues))
    actual = ask_with(SPEECH_CLIP, "--transcribe", "--weights", f"transcript={WHISPER}")
    assert actual == ask_with(SPEECH_CLIP, "--subtitles", subtitles)
    assert actual != ask_with(SPEECH_CLIP)


def test_slurm_limits_reach_the_job_script(tiny, tmp_path, monkeypatch):
    """The mock sbatch saves the script and fails, which ends the command."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    for name, script in {"sbatch": "cat >job.sh; exit 1", "squeue": "", "scancel": ""}.items():
        (tmp_path / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
        (tmp_path / name).chmod(0o755)
    cluster = ["--workers", "1", "--slurm-partition", "any", "--slurm-interface", "lo"]
    limits = ["--slurm-minutes", "90", "--slurm-memory", "3GiB"]
    assert main([*build_arguments(tiny, tmp_path / "sweep", "sweep"), *cluster, *limits]) != 0
    directives = (tmp_path / "job.sh").read_text().splitlines()
    assert {"#SBATCH -t 90", "#SBATCH --mem=3G"} <= set(directives)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_joint_text_gives_the_model_the_answers_embeddings(is_enabled, tmp_path):
    run_command(
        *("train", "--dataset", "custom", "--annotations", FIXTURE / "table", "--streams", "I"),
        *("--store", FIXTURE / "store", "--width", 8, "--model-options", "pair_buckets=32"),
        *("--word-vectors", "none", "--epochs", 1, "--trackers", "none"),
        *("--joint-text", is_enabled, "--out", tmp_path / "run"),
    )
    record = read_record(tmp_path / "run")
    assert ("joint" in record["features"]) == is_enabled
    assert (record["model"]["joint_width"] > 0) == is_enabled
