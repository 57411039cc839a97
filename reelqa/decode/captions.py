"""Read a video's embedded subtitles as plain text on the player clock."""

import codecs
from collections.abc import Iterator
from itertools import zip_longest

import av
from av.container import InputContainer
from av.stream import Disposition, Stream
from av.subtitles.stream import SubtitleStream
from av.subtitles.subtitle import AssSubtitle
from pysubs2 import SSAEvent

from reelqa.decode.clip_path import ClipLike, to_clip_path
from reelqa.decode.container import get_time_base
from reelqa.decode.tracks import open_tracks
from reelqa.decode.video import read_origin_seconds
from reelqa.util.cue_text import (
    Cue,
    contains_word_times,
    merge_rolling_cues,
    normalize_unicode,
    normalize_whitespace,
    to_plain_texts,
)
from reelqa.util.errors import ClipError

_TEXT_CODECS = ("subrip", "webvtt", "mov_text", "text")
_FIELDS_BEFORE_TEXT = 8  # FFmpeg decodes every text format to an ASS dialogue line
_FINAL_CUE_SECONDS = 5.0  # default duration of a final cue that has none


def embedded_captions(path: ClipLike, language: str | None = None) -> list[Cue] | None:
    """Return the cues of one text track in order, or None if the clip has none.

    The track tagged with `language`, such as "eng", is preferred, and then the default track.
    Bitmap tracks are ignored, as are forced tracks, which hold only foreign-language lines.
    """
    clip = to_clip_path(path)
    with open_tracks(clip, "subtitle track") as container:
        if container is None:
            return None
        streams = [stream for stream in container.streams.subtitles if _is_full_text_track(stream)]
        streams.sort(key=lambda stream: _rank_stream(stream, language))
        indices = [stream.index for stream in streams]
    for index in indices:
        with open_tracks(clip, "subtitle track") as container:
            assert container is not None
            origin_seconds = float(read_origin_seconds(clip))
            cues = _read_track(container, index, origin_seconds)
        if cues:
            return cues
    return None


def _is_full_text_track(stream: SubtitleStream) -> bool:
    if not stream.codec_context or Disposition.forced in stream.disposition:
        return False
    return stream.codec_context.codec.text_sub


def _rank_stream(stream: SubtitleStream, language: str | None) -> tuple[bool, bool]:
    is_other_language = language is not None and stream.language != language
    return is_other_language, Disposition.default not in stream.disposition


def _get_codec_name(stream: Stream | None) -> str:
    assert stream is not None
    assert stream.codec_context is not None
    return stream.codec_context.codec.canonical_name


def _read_track(container: InputContainer, index: int, origin_seconds: float) -> list[Cue]:
    codec_name = _get_codec_name(container.streams[index])
    is_vtt = codec_name == "webvtt"
    cues = list(_read_cues(container, index, origin_seconds, codec_name))
    texts = [normalize_unicode(cue.text) for cue in cues]
    has_word_times = is_vtt and any(map(contains_word_times, texts))
    if codec_name in _TEXT_CODECS:
        texts = to_plain_texts(texts, is_vtt=is_vtt)
    cues = [cue._replace(text=text) for cue, text in zip(cues, texts, strict=True)]
    return merge_rolling_cues(_resolve_cue_times(cues), has_word_times=has_word_times)


def _read_cues(
    container: InputContainer, index: int, origin_seconds: float, codec_name: str
) -> Iterator[Cue]:
    stream = container.streams[index]
    read_text = _read_payload if codec_name in _TEXT_CODECS else _decode_text
    time_base = float(get_time_base(stream))
    for packet in container.demux(stream):
        if not packet.size or packet.pts is None:
            continue
        start = packet.pts * time_base - origin_seconds
        end = start + (packet.duration or 0) * time_base
        yield Cue(start, end, read_text(packet))


def _read_payload(packet: av.Packet) -> str:
    """Return the raw text. FFmpeg's decoders drop anything tag-like, as in "a < b >"."""
    payload = bytes(packet)
    if _get_codec_name(packet.stream) == "mov_text":  # a 16-bit length, the text, then styles
        payload = payload[2 : 2 + int.from_bytes(payload[:2], "big")]
    encoding = "utf-16" if payload.startswith(codecs.BOM_UTF16_BE) else "utf-8-sig"
    try:
        return payload.decode(encoding).rstrip("\0")
    except UnicodeDecodeError as error:
        raise ClipError(f"the subtitle track is not valid Unicode: {payload[:40]!r}") from error


def _decode_text(packet: av.Packet) -> str:
    lines = []
    for subtitle in packet.decode():
        if isinstance(subtitle, AssSubtitle):
            markup = subtitle.ass.decode().split(",", _FIELDS_BEFORE_TEXT)[-1]
            event = SSAEvent(text=markup)
            if not event.is_drawing:
                lines.append(event.plaintext.strip())
    return normalize_whitespace("\n".join(lines))


def _resolve_cue_times(cues: list[Cue]) -> list[Cue]:
    """Extend cues with no duration to the next cue. Drop empty ones and those ending by 0 s."""
    cues.sort(key=lambda cue: cue.start_seconds)
    resolved = []
    for (start, end, text), next_cue in zip_longest(cues, cues[1:]):
        if end <= start:
            end = next_cue.start_seconds if next_cue else end + _FINAL_CUE_SECONDS
        if text and end > 0:
            resolved.append(Cue(max(0.0, start), end, text))
    return resolved
