"""A run's cached replies: one line for each prediction, keyed by a hash of all its inputs."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from reelqa.inference.base import Prediction
from reelqa.util.errors import add_path_to_os_error

REPLIES_FILE = "replies.jsonl"
_FIELDS_BY_STORED_KEY = {
    "text": "text",
    "confidence": "confidence",
    "plain_because": "fallback_reason",
    "span_outside": "is_span_outside",
    "is_tied": "is_tied",
    "is_truncated": "is_truncated",
    "is_speech_thinned": "is_speech_thinned",
    "token_usage": "token_usage",
    "letter_probability": "letter_probability",
    "is_only_reasoning": "is_only_reasoning",
    "frame_times": "frame_times",
}


def read_json_lines(path: Path) -> Iterator[dict[str, Any]]:
    """Skip any line that a kill truncated. A missing file is empty."""
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError, TypeError):
            yield dict(json.loads(line))


def append_json_lines(path: Path, records: Iterable[Mapping[str, object]]) -> None:
    with add_path_to_os_error(path), path.open("a") as file:
        # The line break comes first, so that a truncated line never absorbs the next one.
        file.write("".join(f"\n{json.dumps(record)}" for record in records))
        file.flush()
        os.fsync(file.fileno())


class PredictionCache:
    def __init__(self, run_directory: Path, task_name: str, file_name: str = REPLIES_FILE) -> None:
        self.path = run_directory / file_name
        self.predictions: dict[str, Prediction] = {}
        self._value_key = "choice" if task_name == "choice" else "value"
        for stored in read_json_lines(self.path):
            with suppress(TypeError, LookupError):
                self._load_prediction(stored)

    def _load_prediction(self, stored: Mapping[str, Any]) -> None:
        fields = {name: stored[key] for key, name in _FIELDS_BY_STORED_KEY.items() if key in stored}
        fields["frame_times"] = tuple(fields.get("frame_times", ()))
        value = stored.get(self._value_key)
        value = tuple(value) if isinstance(value, list) else value
        self.predictions[stored["key"]] = Prediction(value, **fields)

    def add(self, predictions: Mapping[str, Prediction]) -> None:
        lines = []
        for input_key, prediction in predictions.items():
            stored = {"key": input_key, "choice": None, self._value_key: prediction.value}
            for key, name in _FIELDS_BY_STORED_KEY.items():
                stored[key] = getattr(prediction, name)
            lines.append(stored)
        append_json_lines(self.path, lines)
        self.predictions |= predictions

    def clear(self) -> None:
        self.path.unlink(missing_ok=True)
        self.predictions = {}
