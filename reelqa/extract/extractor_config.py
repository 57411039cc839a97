"""Choose the extractor for each requested feature, and assign it its options."""

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from reelqa.extract.extractor_spec import ExtractorSpec, load_extractor_class
from reelqa.features import EXTRACTORS, Extractor
from reelqa.features.hub import Repository, read_config
from reelqa.util.component_options import parse_pairs
from reelqa.util.errors import ReelqaError
from reelqa.util.registry import is_external, to_absolute_name, to_short_name


@dataclass(frozen=True)
class ExtractorConfig:
    """An extractor, the outputs to store, and its options."""

    extractor: str
    outputs: tuple[str, ...]
    options: Mapping[str, Any] = field(default_factory=dict)

    @property
    def extractor_class(self) -> type[Extractor]:
        return load_extractor_class(self.extractor)

    @property
    def option_prefix(self) -> str:
        """The name by which flags and options address this extractor, as in --frames-size."""
        return self.extractor_class.outputs[0]

    @property
    def title(self) -> str:
        return f"the {to_short_name(self.extractor)} extractor"

    def with_options(self, options: Mapping[str, Any]) -> "ExtractorConfig":
        checked = self.extractor_class.checked(options, self.title)
        return replace(self, options={**self.options, **checked})

    def adapt_to_checkpoint(self, weights: str | None) -> "ExtractorConfig":
        """This config, or that of another built-in extractor that recognises the checkpoint."""
        if not weights or is_external(self.extractor):
            return self
        try:
            file = Repository(str(weights), "").find_file("config.json")
        except ReelqaError:
            return self  # fetching the weights reports the cause
        checkpoint_config = read_config(file) if file else {}
        for name in (self.extractor, *find_extractors(self.option_prefix)):
            if EXTRACTORS[name].recognises(checkpoint_config):
                return self if name == self.extractor else ExtractorConfig(name, self.outputs)
        return self

    def matches_recipe(self, original: "ExtractorConfig") -> bool:
        """Whether it computes what the recipe's config does. A local file counts as a copy."""
        if self.extractor != original.extractor:
            return False
        extractor_class = self.extractor_class
        defaults = {**extractor_class.default_options(), **original.options}
        recipe_values = {value for value in original.options.values() if isinstance(value, str)}
        for name, checkpoint in extractor_class.published.items():
            is_default = not recipe_values and checkpoint == extractor_class.checkpoint
            if name in recipe_values or is_default:
                recipe_values |= {name, checkpoint.source}
        for option, value in self.options.items():
            path = Path(str(value))
            is_copy = path.is_file() if option == "weights" else path.is_dir()
            if value != defaults[option] and str(value) not in recipe_values and not is_copy:
                return False
        return True


def list_outputs(configs: Iterable[ExtractorConfig]) -> list[str]:
    return [output for config in configs for output in config.outputs]


def find_extractors(output: str) -> list[str]:
    """The built-in extractors that give a feature. The first is its default."""
    return [name for name in EXTRACTORS if output in EXTRACTORS[name].outputs]


def select_extractor_configs(
    features: Iterable[str], recipe_configs: Sequence[ExtractorConfig], *, text: bool
) -> list[ExtractorConfig]:
    """The configs that produce `features`, taken from `recipe_configs` where possible."""
    configs: dict[str, ExtractorConfig] = {}
    for feature in dict.fromkeys(features):
        config = _find_config(feature, recipe_configs, text)
        if (config.extractor_class.source == "text") != text:
            command = "extract --features" if text else "embed --text"
            raise ReelqaError(f"{feature} is made by `reelqa {command} {feature}`")
        if repeated := set(list_outputs(configs.values())) & set(config.outputs):
            raise ReelqaError(
                f"two extractors would give {min(repeated)}; run them one at a time, with --rename"
            )
        if config.extractor in configs:
            config = replace(config, outputs=configs[config.extractor].outputs + config.outputs)
        configs[config.extractor] = config
    return list(configs.values())


def _find_config(
    feature: str, recipe_configs: Sequence[ExtractorConfig], text: bool
) -> ExtractorConfig:
    if is_external(feature):
        name = to_absolute_name(feature)
        return ExtractorConfig(name, load_extractor_class(name).outputs)
    for config in recipe_configs:
        if feature in config.extractor_class.outputs:
            return replace(config, outputs=(feature,))
    if names := find_extractors(feature):
        return ExtractorConfig(names[0], (feature,))
    classes = [cls for cls in EXTRACTORS.values() if (cls.source == "text") == text]
    known = dict.fromkeys(output for cls in classes for output in cls.outputs)
    raise ReelqaError(
        f"unknown feature {feature!r}; choose from {', '.join(known)}, "
        "or name your own extractor as FILE.py:Class"
    )


def apply_options(
    configs: Sequence[ExtractorConfig],
    flags: Mapping[str, Mapping[str, Any]],
    pairs: Sequence[str],
    pairs_flag: str,
) -> list[ExtractorConfig]:
    """Give each config its `flags` and NAME=VALUE `pairs`. Weights may switch the extractor."""
    configs = [
        config.adapt_to_checkpoint(flags.get(config.option_prefix, {}).get("weights"))
        for config in configs
    ]
    pair_options = _group_options_by_prefix(configs, pairs, pairs_flag)
    updated = []
    for config in configs:
        options = {**flags.get(config.option_prefix, {}), **pair_options[config.option_prefix]}
        updated.append(config.adapt_to_checkpoint(options.get("weights")).with_options(options))
    return updated


def _group_options_by_prefix(
    configs: Sequence[ExtractorConfig], pairs: Iterable[str], flag: str
) -> dict[str, dict[str, Any]]:
    """Distribute FEATURE.NAME=VALUE pairs. A bare NAME goes to the one extractor that has it."""
    grouped: dict[str, dict[str, Any]] = {config.option_prefix: {} for config in configs}
    for key, value in parse_pairs(pairs, flag).items():
        feature, _, option = key.rpartition(".")
        matches = _find_option_owners(configs, feature, option)
        if len(matches) > 1:
            alternatives = " or ".join(f"{config.option_prefix}.{option}" for config in matches)
            raise ReelqaError(f"{flag} {option} could mean several features; write {alternatives}")
        if not matches:
            valid = "; ".join(
                f"{config.option_prefix} has "
                f"{', '.join(config.extractor_class.default_options()) or 'none'}"
                for config in configs
            )
            if option == "weights":
                valid += ". An extractor takes weights once it declares a checkpoint"
            raise ReelqaError(f"{flag} names an unknown option, {key}: {valid}")
        grouped[matches[0].option_prefix][option] = value
    return grouped


def _find_option_owners(
    configs: Sequence[ExtractorConfig], feature: str, option: str
) -> list[ExtractorConfig]:
    if feature:
        return [
            config
            for config in configs
            # `parse_pairs` turns hyphens into underscores.
            if any(feature == name.replace("-", "_") for name in config.extractor_class.outputs)
        ]
    owners = [config for config in configs if option in config.extractor_class.default_options()]
    return [config for config in owners if is_external(config.extractor)] or owners


def resolve_extractor_configs(
    configs: Sequence[ExtractorConfig], names: Mapping[str, str], remedy: str
) -> list[ExtractorSpec]:
    """Find all weights, or list all that is missing. `names` maps outputs to feature names."""
    specs = []
    errors = []
    for config in configs:
        outputs = {output: names[output] for output in config.outputs}
        try:
            specs.append(ExtractorSpec.resolve(config.extractor, config.options, outputs))
        except ReelqaError as error:
            errors += [f"{' and '.join(config.outputs)}: {line}" for line in str(error).split("\n")]
    if len(errors) == len(configs) == 1:
        raise ReelqaError(errors[0])
    if errors:
        listed = textwrap.indent("\n".join(errors), "  ")
        raise ReelqaError(f"some features cannot be made:\n{listed}\n{remedy}")
    return specs
