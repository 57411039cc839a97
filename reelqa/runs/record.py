"""The typed content of run.json, for runs of every kind. Field names are the stored keys."""

from collections.abc import Mapping
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from reelqa.runs.imported_options import ImportedOptions
from reelqa.runs.options import CODE_ROLES, parse_component
from reelqa.runs.train_options import ShorthandOptions, TrainOptions
from reelqa.runs.zero_shot_options import ZeroShotOptions
from reelqa.util.component_options import OptionTraits, get_option_traits
from reelqa.util.errors import ReelqaError
from reelqa.util.files import normalize_json
from reelqa.util.registry import hash_source_code, is_external, to_short_name

RUN_FORMAT = 3

RunOptions = TrainOptions | ZeroShotOptions | ImportedOptions
Fingerprint = dict[str, str | int]
"""A split's `count` and `skipped`, a hash of its `questions`, and hashes of the inputs shown."""
ValidationPoint = dict[str, int | float]
"""The `step`, `epoch` and training `loss` of one validation, and its `accuracy` or `mse`."""

_OPTIONS_CLASSES: dict[str, type[RunOptions]] = {
    "trained": TrainOptions,
    "zero-shot": ZeroShotOptions,
    "imported": ImportedOptions,
}


class RunRecord(BaseModel):
    """A field that does not apply to a run's kind is empty. Unknown keys are preserved."""

    model_config = ConfigDict(frozen=True, extra="allow")

    format: int
    kind: str = "trained"
    status: Literal["planned", "training", "answering", "diverged", "finished"] = "planned"
    migrated: bool = False
    """Whether the run began in format 1 or 2."""
    option_values: dict[str, Any] = Field(alias="options")
    """As stored, so that a report can read a run whose components this process lacks."""
    identity_overrides: dict[str, bool] = {}
    """Replaces the declared `affects_identity` of options for which it depends on the model."""
    departures: list[str] = []
    """The names in `settings` whose values are not the defaults."""
    sources: dict[str, str] = {}
    """The source hash of each component from outside the package, by role."""
    features: dict[str, dict[str, Any]] = {}
    """The store's record of each feature that the run reads."""
    data: dict[str, Fingerprint] = {}
    """By split."""
    best: ValidationPoint | None = None
    """The validation of the kept weights. A zero-shot run has step 0."""
    label: str | None = None
    versions: dict[str, str] = {}

    # Trained runs
    model: dict[str, Any] = {}
    """The fields of `ModelConfig`; or a fine-tuned model's task, dtype and frame rate."""
    history: list[ValidationPoint] = []
    val: dict[str, Any] = {}
    """The validation scores of the kept weights, once the run has finished."""
    guesses: dict[str, float] = {}
    """The validation metric of each trivial baseline."""
    adjustments: dict[str, int] = {}
    test_data: Fingerprint | None = None
    parameters: int | None = None
    hardware: dict[str, Any] = {}
    questions_per_second: float | None = None
    peak_bytes: int | None = None

    # Zero-shot and fine-tuned runs
    weights: dict[str, str] = {}
    identity: dict[str, Any] = {}
    """What the predictor resolved: its weights' hash, the task, the prompt and so on."""
    route: dict[str, Any] = {}
    samples: dict[str, int | None] = {}
    """The sample size of each split's result, or None for the whole split."""
    input_conventions: list[str] = []
    is_folder_fps_inferred: bool = False
    refuses_unusable_replies: bool = False

    @classmethod
    def create(cls, options: RunOptions, **stored: object) -> "RunRecord":
        """Build a record in the current format. `stored` holds any further fields."""
        kind = next(name for name, base in _OPTIONS_CLASSES.items() if isinstance(options, base))
        names = {role: getattr(options, role, "") for role in CODE_ROLES}
        sources = {role: hash_source_code(n) for role, n in names.items() if is_external(n)}
        common = {"format": RUN_FORMAT, "kind": kind, "options": asdict(options)}
        return cls.from_json({**common, "sources": sources, **stored})

    @classmethod
    def from_json(cls, stored: Mapping[str, object]) -> "RunRecord":
        return cls.model_validate(normalize_json(stored))

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(by_alias=True, exclude_unset=True)

    def replace(self, **changes: object) -> "RunRecord":
        """Return a validated copy with `changes`, which are named as in run.json."""
        return self.from_json(self.to_json() | changes)

    @property
    def is_fine_tuned(self) -> bool:
        return self.kind == "trained" and bool(self.weights)

    @property
    def task(self) -> str:
        return (self.model or self.identity)["task"]

    @property
    def option_traits(self) -> dict[str, OptionTraits]:
        options_class = _OPTIONS_CLASSES.get(self.kind)
        return get_option_traits(options_class) if options_class else {}

    @property
    def input_paths(self) -> list[Path]:
        paths: list[Path] = []
        for name, traits in self.option_traits.items():
            value = self.option_values.get(name)
            if traits.is_input_path and value:
                paths += map(Path, value if isinstance(value, list) else [value])
        return paths

    @cached_property
    def options(self) -> RunOptions:
        """The options that repeat the run. Shorthands such as `width` are in `model_options`."""
        if self.kind not in _OPTIONS_CLASSES:
            raise ReelqaError(f"unknown kind of run {self.kind!r}; upgrade reelqa")
        values = dict(self.option_values)
        values.pop("weights", None)  # a positional argument of zero-shot
        if unknown := values.keys() - self.option_traits.keys():
            raise ReelqaError(f"the run has unknown options {sorted(unknown)}; upgrade reelqa")
        if self.is_folder_fps_inferred:
            values["folder_fps"] = None
        return _OPTIONS_CLASSES[self.kind](**values)

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The flattened options, and each source hash as "ROLE.source"."""
        hashes = {f"{role}.source": digest for role, digest in self.sources.items()}
        return flatten_options(self.option_values) | hashes


def flatten_options(options: RunOptions | Mapping[str, Any]) -> dict[str, Any]:
    """Return the options by name, with a component's own as "model.width" or "fusion.rank"."""
    values = options if isinstance(options, Mapping) else normalize_json(vars(options))
    shorthands = get_option_traits(ShorthandOptions)
    settings = {name: value for name, value in values.items() if name not in shorthands}
    for role in CODE_ROLES:
        if role in values:
            pairs = tuple(settings.pop(f"{role}_options", ()))
            component = parse_component(role, values[role], pairs)
            settings[role] = to_short_name(component.name)
            settings |= {f"{role}.{name}": value for name, value in component.options.items()}
    return settings
