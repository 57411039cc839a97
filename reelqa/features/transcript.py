"""`transcript`: a clip's embedded subtitles if it has any, or else Whisper's transcription."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from reelqa.decode.captions import embedded_captions
from reelqa.decode.clip_path import ClipPath
from reelqa.decode.sound import Sound, list_audio_tracks, read_audio_track
from reelqa.features.deferred import whisper
from reelqa.features.extractor import Extractor, Resolved
from reelqa.features.voice_activity import split_at_pauses
from reelqa.features.weights import Checkpoint, fetch_weights
from reelqa.store import Layout, Rows, cue_rows
from reelqa.util.cue_text import Cue
from reelqa.util.errors import ClipError, ReelqaError

_FLAG = "--transcript-weights"


@dataclass
class _TrackSelection:
    """Shared by a clip's chunks, which are decoded ahead of their transcription."""

    track: int | None = None
    """The first audio track in which speech was recognised."""


@dataclass(frozen=True)
class _TrackChunk(Sound):
    track: int
    selection: _TrackSelection
    error: ClipError | None = None
    """Damage in a fallback track, which is raised only if that track is needed."""


class Transcript(Extractor):
    source = "sound"
    outputs = ("transcript",)
    checkpoint = Checkpoint(
        "openai/whisper-small",
        licence="Apache-2.0",
        parts=("sound", "tokenizer"),
        companions=("generation_config.json",),
    )

    @classmethod
    def resolve(
        cls,
        *,
        weights: str | None = None,
        language: str | None = None,
        use_track: bool = True,
        no_speech_threshold: float = 0.6,
        language_threshold: float = 0.6,
        confidence_threshold: float = -1.5,
    ) -> Resolved:
        """Without `use_track`, clips that have embedded subtitles are transcribed too.

        The thresholds reject hallucinated text; see `whisper.Thresholds`.
        """
        fetched = fetch_weights(cls.checkpoint_named(weights), _FLAG)
        model_type = fetched.read_config()["model_type"]
        if model_type != "whisper":
            raise ReelqaError(f"{fetched.source} is a {model_type} model, not Whisper; see {_FLAG}")
        settings = {
            "language": language,
            "use_track": use_track,
            "no_speech_threshold": no_speech_threshold,
            "language_threshold": language_threshold,
            "confidence_threshold": confidence_threshold,
        }
        return Resolved(fetched, settings)

    def __init__(
        self, weights: Path, *, language: str | None, use_track: bool, **thresholds: float
    ) -> None:
        self.use_track = use_track
        self.recogniser = whisper.Recogniser(weights, language, whisper.Thresholds(**thresholds))
        self.layouts = {"transcript": Layout.cues()}
        self.row_bytes = {"transcript": 64}

    def listen(self, clip: ClipPath) -> Iterator[tuple[float, Sound | list[Cue]]]:
        captions = embedded_captions(clip) if self.use_track else None
        if captions:
            yield 0, captions
            return
        for chunk in _read_all_tracks(clip):
            yield chunk.start_seconds, chunk

    def compute(self, batch: Sequence[Sound | list[Cue]]) -> dict[str, Rows]:
        (item,) = batch
        cues = self._transcribe(item) if isinstance(item, Sound) else item
        return {"transcript": cue_rows(cues)}

    def _transcribe(self, chunk: Sound) -> list[Cue]:
        """Transcribe `chunk`, unless an earlier audio track of its clip has speech."""
        if not isinstance(chunk, _TrackChunk):
            return self.recogniser.transcribe(chunk)
        if chunk.selection.track not in (None, chunk.track):
            return []
        if chunk.error:
            raise chunk.error
        cues = self.recogniser.transcribe(chunk)
        if cues:
            chunk.selection.track = chunk.track
        return cues


def _read_all_tracks(clip: ClipPath) -> Iterator[_TrackChunk]:
    """Yield the default audio track, and then the others until speech has been recognised."""
    selection = _TrackSelection()
    tracks = list_audio_tracks(clip)
    for track in tracks:
        try:
            for sound in split_at_pauses(read_audio_track(clip, track)):
                if selection.track not in (None, track):
                    return
                yield _TrackChunk(sound.start_seconds, sound.samples, track, selection)
        except ClipError as error:
            if track in (tracks[0], selection.track):
                raise
            yield _TrackChunk(0, np.zeros(0, np.float32), track, selection, error)
