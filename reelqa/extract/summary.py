"""The result of each work item, and the summary of a whole extraction."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from reelqa.util.errors import ClipError, Failure, ReelqaError, format_truncated_list
from reelqa.util.progress import format_bytes, format_duration


@dataclass
class ItemResult:
    """Row count, timings and failure for one clip or text batch."""

    rows: int = 0
    failure: Failure | None = None
    unexpected: bool = False
    """Whether the failure may be the worker's fault and not the clip's."""
    damage: str = ""
    """Why a clip that was stored with --keep-damaged ends early."""
    seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))

    def record_failure(self, error: Exception) -> None:
        if self.failure is None:
            self.failure = Failure.from_exception(error)
            self.unexpected = not isinstance(error, ClipError)

    @contextmanager
    def measure_time(self, stage: str) -> Iterator[None]:
        start_time = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[stage] += time.perf_counter() - start_time


@dataclass(frozen=True)
class Estimate:
    count: int
    rows: int
    nbytes: int
    free_bytes: int | None
    """None for a store in a bucket."""
    unit: str = "clips"
    seconds: float | None = None

    def __str__(self) -> str:
        if not self.count:
            return "nothing"
        duration = "" if self.seconds is None else f", about {format_duration(self.seconds)}"
        disk = f"{format_bytes(self.nbytes)} of storage"
        if self.free_bytes is not None:
            disk = f"{format_bytes(self.nbytes)} of disk ({format_bytes(self.free_bytes)} free)"
        return f"{self.count:,} {self.unit}, about {self.rows:,} rows, {disk}{duration}"

    def require_disk_space(self) -> None:
        if self.free_bytes is not None and self.nbytes > self.free_bytes:
            raise ReelqaError(f"the run cannot fit: {self}; free some, or store fewer --features")


@dataclass
class Summary:
    """What an extraction stored, skipped and failed on."""

    unit: str = "clips"
    stored: int = 0
    unchanged: int = 0
    rows: int = 0
    failed: dict[str, str] = field(default_factory=dict)
    """The cause for each input that was not stored."""
    tracebacks: dict[str, str] = field(default_factory=dict)
    """For those that failed in an unexpected way."""
    outdated: dict[str, list[int]] = field(default_factory=dict)
    """For each failed input with an older stored version, that version's modification times."""
    damaged: dict[str, str] = field(default_factory=dict)
    """The cause for each input that is stored only up to its damage."""
    not_replaced: str = ""
    """Why the features that were to be replaced are still the old ones."""
    seconds: float = 0
    stage_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    """Summed over the workers."""
    estimate: Estimate | None = None
    """Set by a dry run."""
    notes: list[str] = field(default_factory=list)

    @property
    def is_complete(self) -> bool:
        return not (self.failed or self.not_replaced)

    def add_failure(self, name: str, failure: Failure) -> None:
        self.failed[name] = failure.cause
        if failure.traceback:
            self.tracebacks[name] = failure.traceback

    def __str__(self) -> str:
        if self.estimate:
            headline = f"To do: {self.estimate}"
        else:
            duration = format_duration(self.seconds)
            headline = f"Stored {self.stored:,} {self.unit} ({self.rows:,} rows) in {duration}"
        lines = [f"{headline}; {self.unchanged:,} already stored, {len(self.failed):,} failed"]
        total = sum(self.stage_seconds.values())
        for stage, seconds in sorted(self.stage_seconds.items(), key=lambda pair: -pair[1]):
            lines.append(f"  {stage:<22}{format_duration(seconds):>12}{seconds / total:>6.0%}")
        for name, cause in sorted(self.failed.items()):
            lines.append(f"Failed: {name}: {Failure(cause, self.tracebacks.get(name, ''))}")
        if self.damaged:
            lines.append(
                f"{len(self.damaged):,} {self.unit} are stored only up to their damage: "
                f"{format_truncated_list(self.damaged)}"
            )
        if self.not_replaced:
            lines.append(f"Not replaced: {self.not_replaced}")
        return "\n".join(lines + self.notes)
