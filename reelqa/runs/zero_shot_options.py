"""How a pretrained model is asked, and what a zero-shot run reads."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from reelqa.datasets import DatasetOptions
from reelqa.runs.options import get_option_group
from reelqa.util.component_options import (
    format_pairs,
    get_keyword_defaults,
    option,
    parse_pairs,
    split_pair,
)
from reelqa.util.errors import ReelqaError, require_declared_types, require_positive
from reelqa.util.object_storage import Location, parse_location
from reelqa.util.registry import is_external, to_absolute_name

Scoring = Literal["letters", "reply"]
Precision = Literal["auto", "float32", "bfloat16", "float16"]

DEFAULT_FRAME_COUNT = 8
MAX_FRAME_COUNT = 1024
DEFAULT_FOLDER_FPS = 3
MAX_CONCURRENCY = 512


@dataclass(frozen=True, kw_only=True)
class ServerOptions:
    """Where a served model is. No run stores these options."""

    base_url: str | None = None
    """An OpenAI-compatible server that holds the model, such as http://localhost:8000/v1. Its
    key, if it needs one, is read from OPENAI_API_KEY."""
    concurrency: int = 8
    """The maximum number of requests in flight."""

    def __post_init__(self) -> None:
        require_declared_types(self)
        if not 1 <= self.concurrency <= MAX_CONCURRENCY:
            raise ReelqaError(
                f"--concurrency must be in 1..{MAX_CONCURRENCY}, got {self.concurrency}"
            )
        if self.base_url is not None:
            _require_server_url(self.base_url)
        elif self.concurrency != ServerOptions.concurrency:
            raise ReelqaError("--concurrency applies to a served model; give --base-url")


def _require_server_url(url: str) -> None:
    if "@" in url or "?" in url:  # the URL is not echoed, since it may hold a secret
        raise ReelqaError("the base URL takes no user or query; put a key in OPENAI_API_KEY")
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not (is_valid and url.isprintable()):
        raise ReelqaError(f"expected a base URL such as http://localhost:8000/v1, got {url!r}")


@dataclass(frozen=True, kw_only=True)
class AnswerOptions:
    """How a pretrained model is asked."""

    blind: bool = False
    """Show the model only the question and its choices."""
    precision: Precision = "auto"
    """Of a generative model's weights. auto is the checkpoint's own on a GPU, else float32."""
    frame_count: int | None = None
    """Frames to show. Default: 8, or all of a span's stored rows."""
    frame_selection: str = "uniform"
    """uniform: evenly spaced, or a table's frame_times. query: the frames whose image-text rows
    best match the question, from the whole clip. FILE.py:Class: a selector of your own."""
    frames_as: Literal["video", "images"] = "video"
    """How a generative model gets them. One that takes no video always gets images."""
    frame_size: int | None = None
    """First shrink each frame until its longer side has at most this many pixels."""
    folder_fps: float | None = None
    """The frame rate of a frame directory. Default: the rate that --store records, or 3."""
    processor_options: tuple[str, ...] = ()
    """For a generative model's processor, as NAME=VALUE, such as do_image_splitting=false."""
    prompt: str | None = None
    """A custom template, with {question} and {choices}; for a joint encoder, with {answer}."""
    scoring: Scoring | None = None
    """Pick a choice by the probability of its letter, or by reading the model's reply. Default:
    reply for a served model and under a benchmark's protocol, and otherwise letters."""
    rotate: bool = False
    """Ask once with each choice in each position, and average."""
    max_new_tokens: int | None = None
    """The longest reply. Default: 16 in a run, and 128 for ask."""
    captions: tuple[str, ...] = ()
    """For a joint encoder, what an answer looks like, such as 'yes=a fight' 'no=a game'."""

    def __post_init__(self) -> None:
        require_declared_types(self)
        require_positive(
            frame_count=self.frame_count,
            frame_size=self.frame_size,
            folder_fps=self.folder_fps,
            max_new_tokens=self.max_new_tokens,
        )
        if self.frame_count and self.frame_count > MAX_FRAME_COUNT:
            raise ReelqaError(
                f"--frame-count must be at most {MAX_FRAME_COUNT:,}, got {self.frame_count}"
            )
        selection = self.frame_selection
        if selection not in ("uniform", "query") and not is_external(selection):
            raise ReelqaError(
                f"--frame-selection must be uniform, query or FILE.py:Class, got {selection!r}"
            )
        if self.blind and selection != "uniform":
            raise ReelqaError(f"--blind shows no frames, so omit --frame-selection {selection}")
        for pair in self.captions:
            split_pair(pair, "--captions", "ANSWER=CAPTION")
        # One spelling for each value, so that equal options compare equal.
        processor_options = parse_pairs(self.processor_options, "--processor-options")
        object.__setattr__(self, "processor_options", format_pairs(processor_options))
        object.__setattr__(self, "frame_selection", to_absolute_name(selection))
        object.__setattr__(self, "captions", tuple(sorted(self.captions)))

    @property
    def effective_folder_fps(self) -> float:
        return self.folder_fps or DEFAULT_FOLDER_FPS

    @property
    def allows_reasoning(self) -> bool:
        """Reasoning needs a reply that is parsed, and more tokens than the default limit."""
        return self.scoring == "reply" and self.max_new_tokens is not None

    def get_overrides(self) -> dict[str, object]:
        """The options of this class that are not at their defaults."""
        defaults = get_keyword_defaults(AnswerOptions) | {"folder_fps": DEFAULT_FOLDER_FPS}
        values = {name: getattr(self, name) for name in defaults}
        values["folder_fps"] = self.effective_folder_fps
        if self.scoring == "letters":  # a run's identity names only the other scoring
            del values["scoring"]
        if self.precision == "float32":  # a run's identity names only the other precisions
            del values["precision"]
        return {name: value for name, value in values.items() if value != defaults[name]}


@dataclass(frozen=True, kw_only=True)
class ZeroShotOptions(DatasetOptions, AnswerOptions):
    """What a zero-shot run reads."""

    clips: tuple[Location, ...] = option((), affects_identity=False, is_input_path=True)
    """Videos, images, frame directories, trees of those, or @LIST_FILE; paths or URLs.
    Default: the store's."""
    relative_names: bool = option(False, affects_identity=False)
    """Name the clips by their paths below each input, as extract's flag does."""
    store: Location | None = option(None, affects_identity=False, is_input_path=True)
    """A joint encoder reads its rows here, and a generative model keeps its visual tokens here."""
    feature: str = option("frames", affects_identity=False)
    """Which of the store's features holds the joint encoder's rows."""
    speech: Literal["subtitles", "transcript", "none"] | None = None
    """What a generative model reads of the speech. Default: what the benchmark's protocol shows,
    or else the subtitles, if there are any."""
    protocol: Literal["published", "none"] | None = None
    """published: a generative model gets the prompt, frames, speech and scoring of the
    benchmark's published scores. Default: published, if the dataset declares a protocol."""
    no_timestamps: bool = False
    """Show whole clips, even where a question has a span."""
    sample: int | None = option(None, affects_identity=False)
    """Answer only this many questions, those of clips drawn at random in a fixed order."""
    skip_missing: bool = option(False, affects_identity=False)
    """Leave out questions whose clip is missing or damaged, and say how many."""

    def __post_init__(self) -> None:
        DatasetOptions.__post_init__(self)
        AnswerOptions.__post_init__(self)
        require_positive(sample=self.sample)
        if not (self.blind or self.clips or self.store):
            raise ReelqaError("give the clips with --clips or --store, or use --blind")
        object.__setattr__(self, "clips", tuple(map(to_absolute_input, self.clips)))
        object.__setattr__(self, "store", self.store and parse_location(self.store).absolute())

    @property
    def answer_options(self) -> AnswerOptions:
        return get_option_group(self, AnswerOptions)


def to_absolute_input(path: Location) -> Location:
    text = str(path)
    if text.startswith("@") and not Path(text).exists():
        return Path(f"@{parse_location(text[1:]).absolute()}")
    return parse_location(path).absolute()
