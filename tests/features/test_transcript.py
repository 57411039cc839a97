import shutil
import subprocess

import numpy as np
import pytest

from reelqa import ReelqaError, open_store
from reelqa.decode.sound import SAMPLE_RATE, Sound, sound_chunks
from reelqa.extract import ExtractOptions, compute_features, extract
from reelqa.extract.from_metadata import extract_clip_from_metadata
from reelqa.features.voice_activity import detect_modulation, split_at_pauses
from tests.conftest import require_resource
from tests.features import tiny
from tests.support import INPUTS

WHISPER = {"features": ("transcript",), "transcript_weights": "openai/whisper-tiny"}
REPORTED = INPUTS / "reported/clips"
SPOKEN = {
    3: ("Maria opened the window and looked outside.", "window"),
    14: ("We should have dinner together tonight.", "dinner"),
    29: ("Nobody knows where the money is now.", "money"),  # crosses the first 30 s boundary
}
MELODY = "aevalsrc=0.3*sin(2*PI*220*pow(2\\,mod(floor(3*t)*5\\,12)/12)*t):d=8"


def write_video(ffmpeg, path, seconds, *arguments):
    video_input = ["-f", "lavfi", "-i", f"color=s=32x32:r=1:d={seconds}"]
    subprocess.run([ffmpeg, "-v", "error", *video_input, *map(str, arguments), path], check=True)
    return path


@pytest.mark.downloads
def test_spoken_sentences_have_accurate_times(ffmpeg, tmp_path):
    require_resource(shutil.which("espeak-ng"), "the espeak-ng program", "REELQA_REQUIRE_ESPEAK")
    inputs, delays = [], ""
    for number, (start, (text, _)) in enumerate(SPOKEN.items(), 1):
        subprocess.run(
            ["espeak-ng", "-s", "140", "-w", tmp_path / f"{start}.wav", text], check=True
        )
        inputs += ["-i", tmp_path / f"{start}.wav"]
        delays += f"[{number}]adelay={1000 * start}[{number}s];"
    mix = f"{delays}[1s][2s][3s]amix=3:normalize=0"
    clip = write_video(ffmpeg, tmp_path / "talk.mkv", 34, *inputs, "-filter_complex", mix)
    transcript = compute_features(clip, **WHISPER)["transcript"]
    assert transcript.times == pytest.approx(list(SPOKEN), abs=0.5)
    lengths = [(tmp_path / f"{start}.wav").stat().st_size / 2 / 22_050 for start in SPOKEN]
    assert transcript.arrays["ends"] - transcript.times == pytest.approx(lengths, abs=1.2), (
        transcript.values
    )
    for text, (_, word) in zip(transcript.values, SPOKEN.values(), strict=True):
        assert word in text


@pytest.mark.downloads
def test_clips_without_speech_store_only_their_subtitle_track(ffmpeg, tmp_path):
    (clips := tmp_path / "clips").mkdir()
    audio_sources = {
        "silence": "anullsrc=d=8",
        "noise": "anoisesrc=d=8:c=pink:seed=1",
        "music": MELODY,
    }
    for name, source in audio_sources.items():
        write_video(ffmpeg, clips / f"{name}.mkv", 8, "-f", "lavfi", "-i", source)
    shutil.copy(INPUTS / "good/av1.mp4", clips / "mute.mp4")
    (cues := tmp_path / "cues.srt").write_text("1\n00:00:01,500 --> 00:00:03,000\nWho is it?\n")
    write_video(ffmpeg, clips / "subtitled.mkv", 8, "-i", cues)

    assert extract(clips, tmp_path / "store", ExtractOptions(workers=0, **WHISPER)).stored == 5
    transcript = open_store(tmp_path / "store")["transcript"]
    assert [transcript.values(name) for name in (*audio_sources, "mute")] == [[]] * 4
    assert list(map(tuple, transcript.cues("subtitled"))) == [(1.5, 3, "Who is it?")]
    other_fps_options = ExtractOptions(workers=0, fps=7, **WHISPER)
    assert extract(clips, tmp_path / "store", other_fps_options).unchanged == 5

    records = {"said": transcript.record}
    again = extract_clip_from_metadata(clips / "subtitled.mkv", records, span=(5, 6), moved={})
    assert again["said"].values("subtitled") == ["Who is it?"]


@pytest.mark.downloads
@pytest.mark.parametrize("name", ["out_of_phase", "speech_on_second_track"])
def test_speech_outside_the_default_mix_is_transcribed(name):
    transcript = compute_features(REPORTED / f"{name}.mp4", **WHISPER)["transcript"]
    # the tiny model makes errors on this voice
    assert len(" ".join(transcript.values).split()) >= 6


@pytest.mark.downloads
def test_the_first_track_with_speech_is_transcribed_once(ffmpeg, tmp_path):
    inputs = ("-f", "lavfi", "-i", MELODY, "-i", REPORTED / "speech_on_second_track.mp4")
    tracks = ("-map", "0", "-map", "1", "-map", "2:a:1", "-map", "2:a:1")
    clip = write_video(ffmpeg, tmp_path / "tracks.mkv", 8, *inputs, *tracks)
    transcript = compute_features(clip, **WHISPER)["transcript"]
    assert len(transcript.values) == 1


@pytest.mark.downloads
@pytest.mark.parametrize("index", range(3))
def test_steady_noise_has_no_transcript(index):
    transcript = compute_features(REPORTED / f"pink_noise_{index}.mp4", **WHISPER)["transcript"]
    assert transcript.values == []


def make_noise(exponent, seconds=30):
    """Gaussian noise of standard deviation 0.1 whose power falls as frequency ** -exponent."""
    spectrum = np.fft.rfft(np.random.default_rng(exponent).normal(size=seconds * SAMPLE_RATE))
    samples = np.fft.irfft(spectrum / np.arange(1, len(spectrum) + 1) ** (exponent / 2))
    return 0.1 * samples / samples.std()


@pytest.mark.parametrize("envelope", [(1, 1), (0, 1, 1, 0), (0, 0, *[1] * 300)])
@pytest.mark.parametrize("exponent", range(3))
def test_steady_noise_is_not_modulated(exponent, envelope):
    noise = make_noise(exponent)
    gain = np.interp(np.linspace(1, len(envelope), len(noise)) - 1, range(len(envelope)), envelope)
    assert not detect_modulation(noise * gain).any()


@pytest.mark.parametrize("exponent", range(2))
def test_speech_at_the_level_of_the_noise_is_modulated(exponent):
    (speech,) = sound_chunks(REPORTED / "out_of_phase.mp4")
    mixed = make_noise(exponent, seconds=10)
    mixed[: len(speech.samples)] += 0.1 * speech.samples / speech.samples.std()
    is_modulated = detect_modulation(mixed)
    assert is_modulated[:130].all()
    assert not is_modulated[200:].any()


@pytest.mark.parametrize("seed", range(3))
def test_audio_is_split_losslessly_at_pauses(seed):
    rng = np.random.default_rng(seed)
    is_loud = np.arange(100) % 7 != rng.integers(7)
    samples = (rng.normal(size=(100, SAMPLE_RATE)) * is_loud[:, None]).astype(np.float32).ravel()
    chunks = [Sound(0, part) for part in np.array_split(samples, 4)]
    segments = list(split_at_pauses(chunks))
    assert np.array_equal(np.concatenate([segment.samples for segment in segments]), samples)
    assert all(len(segment.samples) <= 30 * SAMPLE_RATE for segment in segments)
    assert not any(is_loud[int(segment.start_seconds)] for segment in segments[1:])


def test_a_model_that_is_not_whisper_is_rejected(tmp_path):
    tiny.save_joint_model(tmp_path)
    with pytest.raises(ReelqaError, match=r"clip .*Whisper"):
        ExtractOptions(features=("transcript",), transcript_weights=str(tmp_path)).resolve()
