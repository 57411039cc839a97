"""Read a clip's audio as 16 kHz mono on the player clock."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import groupby

import av
import numpy as np
from av.container import InputContainer
from av.stream import Disposition

from reelqa.decode.clip_path import ClipLike, ClipPath, to_clip_path
from reelqa.decode.container import get_time_base
from reelqa.decode.frames import check_duration
from reelqa.decode.tracks import open_tracks
from reelqa.decode.video import read_origin_seconds
from reelqa.util.errors import ClipError, require_positive

SAMPLE_RATE = 16_000
_JITTER_SECONDS = 0.05  # smaller gaps and overlaps come from timestamp rounding
_MAX_INVALID_PACKETS = 8  # a cut leaves one or two invalid packets; 8 last about 0.2 s
SILENCE_AMPLITUDE = 10 ** (-65 / 20)
_COMMENTARY = Disposition.comment | Disposition.visual_impaired | Disposition.descriptions
_MAX_SIDE_TO_MID_RATIO = 2  # in amplitude; above it, the channels largely cancel each other


@dataclass(frozen=True)
class Sound:
    start_seconds: float
    """On the player clock."""
    samples: np.ndarray
    """(n,) float32 in [-1, 1], at `SAMPLE_RATE` Hz."""

    @property
    def nbytes(self) -> int:
        return self.samples.nbytes


def sound_chunks(path: ClipLike, seconds: float = 30) -> Generator[Sound, None, None]:
    """Yield a clip's audio in contiguous chunks of `seconds`. The last may be shorter.

    The track is the first of `list_audio_tracks` that is not silent. Chunks start at 0 s, and gaps
    become silence. A clip with no audio yields nothing.
    """
    require_positive(seconds=seconds)
    clip = to_clip_path(path)
    tracks = list_audio_tracks(clip)
    if len(tracks) > 1:
        audible_tracks = (track for track in tracks if _is_audible(clip, track))
        tracks = [next(audible_tracks, tracks[0])]
    for track in tracks:
        yield from read_audio_track(clip, track, seconds)


def list_audio_tracks(path: ClipPath) -> list[int]:
    """Return the default audio track's index, then the other decodable, non-commentary tracks."""
    with open_tracks(path, "audio track") as container:
        if container is None or not container.streams.audio:
            return []
        streams = container.streams.audio
        default = max(streams, key=lambda stream: Disposition.default in stream.disposition)
        if not default.codec_context:
            raise ClipError("the audio codec is not supported")
        tracks = [streams.index(default)]
        for track, stream in enumerate(streams):
            if track != tracks[0] and stream.codec_context and not stream.disposition & _COMMENTARY:
                tracks.append(track)
        return tracks


def read_audio_track(
    path: ClipPath, track: int, seconds: float = 30
) -> Generator[Sound, None, None]:
    """Like `sound_chunks`, for the audio track with the index `track`."""
    with open_tracks(path, "audio track") as container:
        assert container is not None
        stream = container.streams.audio[track]
        origin_seconds = float(read_origin_seconds(path))
        frames = _decode_audio(container, stream)
        stereo = _align_samples(frames, float(get_time_base(stream)), origin_seconds)
        mono = map(_mix_to_mono, _split_chunks(stereo, SAMPLE_RATE))
        length = max(1, round(seconds * SAMPLE_RATE))
        for index, samples in enumerate(_split_chunks(mono, length)):
            yield Sound(index * length / SAMPLE_RATE, samples)


def _is_audible(path: ClipPath, track: int) -> bool:
    with closing(read_audio_track(path, track, seconds=1)) as chunks:
        return any(chunk.samples.std() > SILENCE_AMPLITUDE for chunk in chunks)


def _mix_to_mono(stereo: np.ndarray) -> np.ndarray:
    """Average (n, 2) int16 samples to float32, negating the right channel if it is inverted."""
    left, right = stereo.T.astype(np.float32) / 2**15
    mid = (left + right) / 2
    side = (left - right) / 2
    return side if side.std() > _MAX_SIDE_TO_MID_RATIO * mid.std() else mid


def _decode_audio(container: InputContainer, stream: av.AudioStream) -> Iterator[av.AudioFrame]:
    invalid_packet_count = 0
    for packet in container.demux(stream):
        try:
            yield from stream.codec_context.decode(packet)
        except av.FFmpegError:
            invalid_packet_count += 1
            if invalid_packet_count > _MAX_INVALID_PACKETS:
                raise


def _align_samples(
    frames: Iterable[av.AudioFrame], time_base: float, origin_seconds: float
) -> Iterator[np.ndarray]:
    """Yield contiguous (n, 2) int16 blocks from `origin_seconds`, filling gaps with silence."""
    expected_seconds = origin_seconds  # the expected timestamp of the next sample
    tolerance = 0.0
    excess_count = 0  # samples before the origin or overlapping earlier output
    for frame, resampled_frames in _resample(frames):
        if frame is not None:
            drift = 0.0 if frame.pts is None else frame.pts * time_base - expected_seconds
            if abs(drift) > tolerance:
                expected_seconds += drift
                check_duration(expected_seconds - origin_seconds)
                excess_count -= round(drift * SAMPLE_RATE)
            expected_seconds += frame.samples / frame.sample_rate
            tolerance = _JITTER_SECONDS
        if excess_count < 0:
            yield np.broadcast_to(np.int16(0), (-excess_count, 2))
            excess_count = 0
        for resampled in resampled_frames:
            samples = np.broadcast_to(resampled.to_ndarray().T, (resampled.samples, 2))
            yield samples[excess_count:]
            excess_count = max(0, excess_count - len(samples))


def _resample(
    frames: Iterable[av.AudioFrame],
) -> Iterator[tuple[av.AudioFrame | None, list[av.AudioFrame]]]:
    """Pair each frame with its resampled frames. The format may change midstream."""
    for (channel_count, *_), group in groupby(frames, _get_audio_format):
        layout = "mono" if channel_count == 1 else "stereo"
        # FFmpeg normalises a downmix against clipping only for integer sample formats.
        resampler = av.AudioResampler("s16p", layout, SAMPLE_RATE)
        for frame in group:
            yield frame, resampler.resample(frame)
        yield None, resampler.resample(None)


def _get_audio_format(frame: av.AudioFrame) -> tuple[int, str, str, int]:
    return frame.layout.nb_channels, frame.layout.name, frame.format.name, frame.sample_rate


def _split_chunks(blocks: Iterable[np.ndarray], length: int) -> Iterator[np.ndarray]:
    buffer: list[np.ndarray] = []
    free_count = length
    for block in blocks:
        while len(block) >= free_count:
            yield np.concatenate([*buffer, block[:free_count]])
            block = block[free_count:]
            buffer = []
            free_count = length
        buffer.append(block)
        free_count -= len(block)
    if free_count < length:
        yield np.concatenate(buffer)
