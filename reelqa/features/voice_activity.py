"""Detect possible speech in audio, and split audio at pauses."""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from reelqa.decode.sound import SAMPLE_RATE, SILENCE_AMPLITUDE, Sound

STEP_SECONDS = 0.02
_STEP_SAMPLES = round(STEP_SECONDS * SAMPLE_RATE)
_MAX_CHUNK_SAMPLES = 30 * SAMPLE_RATE  # Whisper's input length
_MIN_CHUNK_SAMPLES = 20 * SAMPLE_RATE
_PAUSE_STEPS = 25
_MIN_PEAK_RATIO = 10 ** (-40 / 20)
_BAND_EDGES_HZ = (100, 600, 1200, 2000, 3000, 4500)
_SYLLABLE_STEPS = 9
_BASELINE_STEPS = 50
_MIN_PROMINENCE_DB = 4.5  # 30 s of steady noise peaks at about 3 dB
_MODULATION_MARGIN_STEPS = 25


def _compute_amplitudes(samples: np.ndarray) -> np.ndarray:
    """Return the amplitude of each 20 ms step."""
    steps = len(samples) // _STEP_SAMPLES
    return samples[: steps * _STEP_SAMPLES].reshape(steps, _STEP_SAMPLES).std(axis=1)


def detect_audible_steps(samples: np.ndarray) -> np.ndarray:
    """For each step, whether it is above silence and within 40 dB of the loudest."""
    levels = _compute_amplitudes(samples)
    return levels > max(SILENCE_AMPLITUDE, _MIN_PEAK_RATIO * levels.max(initial=0))


def detect_modulation(samples: np.ndarray) -> np.ndarray:
    """For each step, whether some frequency band rises and falls nearby, as with a syllable.

    Steady noise has no such peak, even where it starts, stops or fades.
    """
    step_count = len(samples) // _STEP_SAMPLES
    if step_count < _SYLLABLE_STEPS:
        return np.zeros(step_count, bool)
    levels = _compute_band_levels(
        samples[: step_count * _STEP_SAMPLES].reshape(step_count, _STEP_SAMPLES)
    )
    windows = _get_centred_windows(levels, _BASELINE_STEPS)
    level_before = windows[..., :_BASELINE_STEPS].min(axis=-1)
    level_after = windows[..., -_BASELINE_STEPS:].min(axis=-1)
    prominence = levels - np.maximum(level_before, level_after)
    is_peak = (prominence > _MIN_PROMINENCE_DB).any(axis=0)
    return _get_centred_windows(is_peak, _MODULATION_MARGIN_STEPS).max(axis=-1)


def _compute_band_levels(steps: np.ndarray) -> np.ndarray:
    """From (steps, samples) to (bands, steps) in dB, averaged over the length of a syllable."""
    power = np.abs(np.fft.rfft(steps * np.hanning(_STEP_SAMPLES))) ** 2 + SILENCE_AMPLITUDE**2
    power /= power.mean(axis=0)  # so that no band is dominated by a few fluctuating bins
    edges = [round(hertz * STEP_SECONDS) for hertz in _BAND_EDGES_HZ]
    bands = np.stack([power[:, low:high].mean(axis=1) for low, high in pairwise(edges)])
    return 10 * np.log10(_get_centred_windows(bands, _SYLLABLE_STEPS // 2).mean(axis=-1))


def _get_centred_windows(values: np.ndarray, radius: int) -> np.ndarray:
    """Add an axis that holds each element of the last axis with `radius` neighbours a side."""
    padding = [(0, 0)] * (values.ndim - 1) + [(radius, radius)]
    return sliding_window_view(np.pad(values, padding, "reflect"), 2 * radius + 1, axis=-1)


def split_at_pauses(chunks: Iterable[Sound]) -> Iterator[Sound]:
    """Re-chunk audio to at most 30 s, splitting at the quietest 0.5 s of the last 10 s."""
    buffer = np.zeros(0, np.float32)
    offset = 0
    for chunk in chunks:
        buffer = np.concatenate([buffer, chunk.samples])
        while len(buffer) > _MAX_CHUNK_SAMPLES:
            levels = _compute_amplitudes(buffer[_MIN_CHUNK_SAMPLES:_MAX_CHUNK_SAMPLES])
            smoothed = np.convolve(levels, np.ones(_PAUSE_STEPS), "valid")
            pause_step = len(smoothed) - 1 - int(smoothed[::-1].argmin())
            split_index = _MIN_CHUNK_SAMPLES + (pause_step + _PAUSE_STEPS // 2) * _STEP_SAMPLES
            yield Sound(offset / SAMPLE_RATE, buffer[:split_index])
            buffer = buffer[split_index:]
            offset += split_index
    if len(buffer):
        yield Sound(offset / SAMPLE_RATE, buffer)
