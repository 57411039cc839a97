"""A run's directory: its record, lexicon, weights and results. It can be moved or copied."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from reelqa.runs.identity import Difference, diff_identity
from reelqa.runs.migrations import migrate_record
from reelqa.runs.options import CODE_ROLES
from reelqa.runs.record import RUN_FORMAT, RunOptions, RunRecord
from reelqa.runs.train_options import TrainOptions
from reelqa.util.errors import ReelqaError
from reelqa.util.files import acquire_lock, check_output_directory, write_json
from reelqa.util.registry import is_external, require_trust, require_unchanged_code

RECORD = "run.json"
SWEEP = "sweep.json"


@dataclass
class Run:
    path: Path
    record: RunRecord

    @classmethod
    def open(cls, path: Path) -> "Run":
        """Read the record and migrate it in memory. Code that it names is never imported."""
        if not (path / RECORD).is_file():
            raise ReelqaError(f"{path} is not a run: it holds no {RECORD}")
        stored = migrate_record(read_record(path / RECORD))
        if stored.get("format") != RUN_FORMAT:
            raise ReelqaError(f"{path} has run format {stored.get('format')}; upgrade reelqa")
        try:
            return cls(path, RunRecord.model_validate(stored))
        except ValidationError as error:
            first = error.errors()[0]
            key = ".".join(map(str, first["loc"]))
            raise ReelqaError(f"cannot read {path / RECORD}: {key}: {first['msg']}") from error

    def update_record(self, **changes: object) -> None:
        """Change the record in memory. `save` writes it."""
        self.record = self.record.replace(**changes)

    def save(self) -> None:
        write_json(self.path / RECORD, self.record.to_json(), indent=1)

    @property
    def options(self) -> TrainOptions:
        """The resolved options of a trained run. `record.options` serves every kind."""
        options = self.record.options
        if not isinstance(options, TrainOptions):
            raise ReelqaError(f"{self.path} is a {self.record.kind} run, and has no trained model")
        return options

    @property
    def input_paths(self) -> list[Path]:
        return self.record.input_paths

    @property
    def best_weights(self) -> Path:
        return self.path / "best.safetensors"

    @property
    def checkpoint(self) -> Path:
        return self.path / "last.safetensors"

    def diff_identity(self, other: RunRecord) -> list[Difference]:
        return diff_identity(self.record, other)

    def require_resumable(self, requested: RunRecord) -> None:
        """Raise unless `requested` describes this run, or one that it can be continued into."""
        if requested.kind != self.record.kind:
            raise ReelqaError(f"{self.path} holds a {self.record.kind} run; choose a new --out")
        conflicts = [each for each in self.diff_identity(requested) if not each.is_resumable]
        if conflicts:
            details = "; ".join(map(str, conflicts))
            raise ReelqaError(
                f"{self.path} is another run: {details}. Use its settings, or choose a new --out"
            )

    def get_trusted_options(
        self, *, trust_code: bool, code: Mapping[str, str] | None = None
    ) -> RunOptions:
        """Return the options, once the code that they name is trusted and verified as unedited.

        `code` gives, by role, the new name of a component whose file has moved. It is trusted.
        """
        options = self.record.options
        moved: dict[str, Any] = dict(code or {})
        names = {role: getattr(options, role, "") for role in CODE_ROLES}
        require_trust([names[role] for role in names if role not in moved], self.path, trust_code)
        for role, name in moved.items():
            if not (is_external(names.get(role, "")) and is_external(name)):
                raise ReelqaError(
                    f"{self.path} has no {role} from outside reelqa to find at {name}"
                )
            if name.rpartition(":")[2] != names[role].rpartition(":")[2]:
                raise ReelqaError(f"{name} is not the class that {self.path} was created with")
        for role, name in (names | moved).items():
            try:
                recorded_hash = self.record.sources.get(role)
                require_unchanged_code(name, recorded_hash, since=f"{self.path} was created")
            except ReelqaError as error:
                raise ReelqaError(
                    f"{error}; restore it, or name a copy with --code {role}=FILE.py:Class"
                ) from error
        return replace(options, **moved)

    def has_json(self, name: str) -> bool:
        return (self.path / f"{name}.json").exists()

    def read_json(self, name: str) -> dict[str, Any]:
        return read_record(self.path / f"{name}.json")

    def write_json(self, name: str, content: Mapping[str, object]) -> None:
        write_json(self.path / f"{name}.json", content)


def load_run_if_exists(directory: Path) -> Run | None:
    """Return None for a new or empty `directory`, and raise for one with other files."""
    return Run.open(directory) if check_output_directory(directory, RECORD, "run") else None


@contextmanager
def lock_run_directory(directory: Path) -> Iterator[None]:
    """Hold the run's lock. A new `directory` to which nothing was written is removed."""
    is_new = not directory.exists()
    lock_file = directory / ".lock"
    with acquire_lock(lock_file, str(directory)):
        try:
            yield
        finally:
            if is_new and list(directory.iterdir()) == [lock_file]:
                shutil.rmtree(directory, ignore_errors=True)


def read_record(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise ReelqaError(f"cannot read {path}: {error}") from error
