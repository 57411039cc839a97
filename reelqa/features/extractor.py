"""The base class of extractors: its declarations, and the methods that workers call."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Literal

from reelqa import accel
from reelqa.decode.clip_path import ClipPath
from reelqa.decode.sound import sound_chunks
from reelqa.features.deferred import runtime, torch
from reelqa.features.weights import UNKNOWN_LICENCE, Checkpoint, Weights, fetch_weights
from reelqa.store import Layout
from reelqa.util.component_options import get_keyword_defaults, validate_options
from reelqa.util.errors import ReelqaError

SOURCES = ("frames", "windows", "sound", "text")


@dataclass(frozen=True)
class Window:
    """The source frames around a row's frame, at offsets from `-before` up to `after`."""

    before: int
    after: int
    shift_inside: bool = False
    """At a clip's ends, shift the window inwards instead of repeating the edge frame."""
    stride: int = 1
    """Use every `stride`th frame of the window, starting with the first."""


@dataclass(frozen=True)
class Resolved:
    """The weights and constructor arguments from which a worker builds an extractor."""

    weights: Weights | None
    settings: Mapping[str, Any]
    """The constructor's keyword arguments. They are part of the feature's identity."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Additional constructor arguments that are paths, and so not part of the identity."""
    legacy_settings: Mapping[str, Any] | None = None
    """The settings that these options gave in reelqa 0.1, used to resume its features."""


class Extractor:
    """A network that turns frames, windows, audio or text into rows of one or more features.

    A subclass declares `outputs`, sets `layouts` in its constructor and implements `compute`. Its
    options are the constructor's keyword-only arguments, unless it overrides `resolve`.
    """

    source: ClassVar[Literal["frames", "windows", "sound", "text"]] = "frames"
    outputs: ClassVar[tuple[str, ...]] = ()
    """The features that it provides. The first is the prefix of flags such as --frames-size."""
    version: ClassVar[int] = 1
    """Increment this when the same settings start to produce different values."""
    checkpoint: ClassVar[Checkpoint | None] = None
    """The default weights, which the option `weights` overrides."""
    published: ClassVar[Mapping[str, Checkpoint]] = {}
    """Checkpoints that users can select by a short name."""
    implied: ClassVar[Mapping[str, Any]] = {}
    """The value of each setting that a stored feature omits, so that new settings keep it valid.

    These values never change, even if the option's default does.
    """
    only_for: ClassVar[Mapping[str, str]] = {}
    """Maps each setting that affects only one output to that output."""
    reads: ClassVar[Literal["passages", "phrases", "words"]] = "passages"
    """For the source `text`: all texts, only questions and answers, or each distinct word."""

    layouts: Mapping[str, Layout]
    """The shape of each output's rows."""
    row_bytes: Mapping[str, int] = {}
    """The maximum size of a row, for outputs that are not dense."""
    details: Mapping[str, Any] = {}
    """Recorded in each feature's provenance, and never compared."""
    batch_rows: int = 16
    window: Window | None = None
    """For the source `windows`."""
    requested_outputs: Collection[str] = ()
    """The outputs that this run stores. `compute` may omit the others."""

    def __init__(self, weights: Path | None) -> None:
        """Load the network. `weights` is the checkpoint's local file or directory."""

    def prepare(self, item: Any, /) -> Any:
        """Convert one frame or `Sound` to the network's input, concurrently with decoding.

        A frame is a (height, width, 3) uint8 RGB array that is shared with other extractors. This
        method must be thread-safe.
        """
        return item

    def compute(self, batch: Sequence[Any], /) -> Mapping[str, Any]:
        """Compute one row of each output for each prepared input.

        A dense output is an array, strings are a list, and any layout can be returned as `Rows`. A
        batch may mix frames of several clips, so rows must be independent. Audio may produce any
        number of rows if they have `times`. Each text produces a (rows, width) array.
        """
        raise NotImplementedError

    def tune(self) -> None:
        """Optimise `compute` for the device. Runs with few rows skip this."""

    def for_clip(self, name: str) -> "Extractor":
        """Return the extractor whose `prepare` receives the frames of the clip `name`."""
        return self

    def listen(self, clip: ClipPath) -> Iterator[tuple[float, Any]]:
        """For the source `sound`, yield each prepared input with its start time."""
        for sound in sound_chunks(clip):
            yield sound.start_seconds, self.prepare(sound)

    @classmethod
    def resolve(cls, *_: Any, **options: Any) -> Resolved:
        """Fetch the weights and compute the settings, once, before any worker starts.

        An override declares the extractor's options as its keyword-only arguments.
        """
        settings = {**cls.default_options(), **options}
        if cls.checkpoint is None:
            return Resolved(None, settings)
        checkpoint = cls.checkpoint_named(settings.pop("weights"))
        return Resolved(fetch_weights(checkpoint, "--feature-options weights=PATH"), settings)

    @classmethod
    def default_options(cls) -> dict[str, Any]:
        """Return every option with its default."""
        if cls._overrides_resolve():
            return get_keyword_defaults(cls.resolve)
        weights = {"weights": None} if cls.checkpoint else {}
        return weights | get_keyword_defaults(cls)

    @classmethod
    def checked(cls, options: Mapping[str, Any], owner: str) -> dict[str, Any]:
        """Return the validated options. Raise for an unknown name or a wrong type."""
        if cls._overrides_resolve():
            return validate_options(cls.resolve, options, owner)
        constructor_options = dict(options)
        weights = (
            {"weights": constructor_options.pop("weights")}
            if cls.checkpoint and "weights" in constructor_options
            else {}
        )
        return weights | validate_options(cls, constructor_options, owner)

    @classmethod
    def _overrides_resolve(cls) -> bool:
        return next(base for base in cls.__mro__ if "resolve" in vars(base)) is not Extractor

    @classmethod
    def recognises(cls, config: Mapping[str, Any]) -> bool:
        """Return whether a checkpoint's config.json selects this extractor over the recipe's."""
        return False

    @classmethod
    def checkpoint_named(cls, name: str | None) -> Checkpoint:
        """Return the checkpoint for a short name, hub name, URL or path. Raise if ambiguous."""
        assert cls.checkpoint
        if not name:
            return cls.checkpoint
        name = str(name)
        if name in cls.published and Path(name).exists():
            raise ReelqaError(
                f"{name} is both a path and a published checkpoint; write ./{name} for the path"
            )
        if name in cls.published:
            return cls.published[name]
        for checkpoint in (cls.checkpoint, *cls.published.values()):
            if checkpoint.source == name:
                return checkpoint
        return replace(cls.checkpoint, source=name, licence=UNKNOWN_LICENCE, sha256="")

    @classmethod
    def identity(cls, output: str, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Return the settings that determine `output`, apart from the weights and the sampling."""
        explicit_settings = {}
        for name, value in settings.items():
            is_implied = name in cls.implied and cls.implied[name] == value
            if cls.only_for.get(name, output) == output and not is_implied:
                explicit_settings[name] = value
        version = {} if cls.version == 1 else {"version": cls.version}
        return {"output": output, "options": explicit_settings, **version}


class TorchExtractor(Extractor):
    """A built-in extractor whose `_forward` runs in a `BatchRunner` on the worker's device."""

    def __init__(self) -> None:
        self.device = accel.default_device()
        self.run = runtime.BatchRunner(self.device)

    def compute(self, batch: Sequence[Any], /) -> Mapping[str, Any]:
        return self.run(self._forward, batch)

    def _forward(self, batch: Any, /) -> Mapping[str, "torch.Tensor"]:
        raise NotImplementedError
