"""An extractor with its weights found and its settings fixed, ready to send to a worker."""

import gc
import json
import sys
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from reelqa.accel.switch import get_disabled_paths
from reelqa.extract.contract import (
    check_declarations,
    check_layouts,
    check_rows,
    compute_fingerprint,
    is_same_fingerprint,
    wrap_extractor_errors,
)
from reelqa.extract.worker_files import localize_file, localize_weights
from reelqa.features import EXTRACTORS, Extractor
from reelqa.features.weights import Weights
from reelqa.util.errors import ReelqaError
from reelqa.util.files import generate_unique_name, hash_file
from reelqa.util.process_resources import disable_gc
from reelqa.util.registry import (
    hash_source_code,
    is_external,
    require_unchanged_code,
    to_short_name,
)

_LARGE_BYTES = 50 * 2**20


def load_extractor_class(name: str) -> type[Extractor]:
    """Import an extractor and check its class attributes."""
    extractor = EXTRACTORS[name]
    check_declarations(extractor, to_short_name(name))
    return extractor


@dataclass(frozen=True)
class ExtractorSpec:
    network: str
    """A name in `EXTRACTORS`, or FILE.py:Class or MODULE:Class."""
    weights: Weights | None
    options: Mapping[str, Any]
    outputs: Mapping[str, str]
    """The feature name under which to store each requested output."""
    files: Mapping[str, str] = field(default_factory=dict)
    """Further arguments that are paths, and so no part of the settings."""
    code: str = ""
    """The source hash of an external extractor."""
    legacy_options: Mapping[str, Any] | None = None
    """The options that the same command had in reelqa 0.1."""
    skip_tuning: bool = False
    """Whether there are too few rows to repay tuning the network."""
    fingerprint: Mapping[str, Any] | None = None
    """An external extractor's fingerprint when its feature was created."""
    run_id: str = ""
    """Set for an external extractor, which may read any file and so is rebuilt for each run."""
    file_checksums: Mapping[str, str] = field(default_factory=dict)
    """The SHA-256 of each path in `files` that is a regular file, which a worker can copy."""

    @classmethod
    def resolve(
        cls, name: str, options: Mapping[str, Any], outputs: Mapping[str, str]
    ) -> "ExtractorSpec":
        extractor = load_extractor_class(name)
        with _wrap_external_errors(name, "resolve"):
            resolved = extractor.resolve(**options)
        spec = cls(name, resolved.weights, resolved.settings, outputs, resolved.files)
        checksums = {p: hash_file(Path(p)) for p in resolved.files.values() if Path(p).is_file()}
        spec = replace(spec, legacy_options=resolved.legacy_settings, file_checksums=checksums)
        if is_external(name):
            return replace(spec, code=hash_source_code(name), run_id=generate_unique_name())
        return spec

    @property
    def extractor_class(self) -> type[Extractor]:
        return load_extractor_class(self.network)

    @property
    def reads_frames(self) -> bool:
        """Audio has its own timeline, so its features do not depend on the frame sampling."""
        return self.extractor_class.source != "sound"

    def get_settings(self, output: str) -> dict[str, Any]:
        """Everything that the stored values depend on, except the sampling."""
        settings = {"network": to_short_name(self.network)}
        if self.weights:
            settings["weights"] = self.weights.sha256
        if self.code:
            settings["code"] = self.code
        return settings | self.extractor_class.identity(output, self.options)

    def get_provenance(self) -> dict[str, Any]:
        """The origin of the code and weights, and the settings that the identity omits."""
        implied = self.extractor_class.implied
        record = {
            "extractor": self.network,
            "version": self.extractor_class.version,
            "implied": {name: self.options.get(name, implied[name]) for name in implied},
        }
        return {**record, "weights": self.weights.to_record()} if self.weights else record

    @property
    def key(self) -> str:
        """Equal for specs that can share one loaded network."""
        return f"{self._static_key} {sorted(get_disabled_paths())}"

    @cached_property
    def _static_key(self) -> str:
        weights = self.weights and self.weights.sha256
        parts: list[Any] = [self.network, self.code, weights, self.options, self.files]
        parts += [self.skip_tuning, self.run_id]
        return json.dumps(parts, sort_keys=True, default=str)

    def build(self) -> Extractor:
        weights = Path(localize_weights(self.weights).path) if self.weights else None
        files = {
            name: localize_file(path, self.file_checksums.get(path))
            for name, path in self.files.items()
        }
        if self.code:
            require_unchanged_code(self.network, self.code, since="this run began")
        extractor = self.extractor_class
        arguments = {**extractor.implied, **self.options, **files}
        with _preserve_random_state(), _wrap_external_errors(self.network, "its constructor"):
            network = extractor(weights, **arguments)
            if not self.skip_tuning:
                network.tune()
        network.requested_outputs = tuple(self.outputs)
        if self.code:
            check_layouts(network, self.outputs, to_short_name(self.network))
            rows = check_rows(network, to_short_name(self.network))
            network.details = {**network.details, "fingerprint": compute_fingerprint(network, rows)}
        if _is_large(weights) and not self.skip_tuning:
            gc.collect()  # tracing leaves the untuned weights in reference cycles
        return network

    def require_same_fingerprint(self, network: Extractor) -> None:
        recorded = self.fingerprint
        if recorded and not is_same_fingerprint(recorded, network.details["fingerprint"]):
            features = " ".join(self.outputs.values())
            raise ReelqaError(
                f"the {to_short_name(self.network)} extractor differs from the one that created "
                f"{features}: its weights are random, or a file that it loads has changed. Declare "
                f"that file as its checkpoint, and start again with --replace-feature {features}"
            )


_loaded_networks: dict[str, Extractor] = {}


def load_networks(specs: Sequence[ExtractorSpec]) -> list[Extractor]:
    """Load each spec's network once per process, and free those of earlier runs.

    Loading a text encoder keeps the text encoders of other outputs, since `ask` alternates
    between them for each question.
    """
    classes = {spec.key: spec.extractor_class for spec in specs}
    text_outputs = {cls.outputs for cls in classes.values() if cls.source == "text"}
    for key, network in list(_loaded_networks.items()):
        is_other_text_encoder = (
            text_outputs and network.source == "text" and network.outputs not in text_outputs
        )
        if key not in classes and not is_other_text_encoder:
            del _loaded_networks[key]
    networks = []
    for spec in specs:
        if spec.key not in _loaded_networks:
            with disable_gc():  # importing torch makes a million long-lived objects
                _loaded_networks[spec.key] = spec.build()
        network = _loaded_networks[spec.key]
        network.requested_outputs = tuple(spec.outputs)
        check_layouts(network, spec.outputs, to_short_name(spec.network))
        spec.require_same_fingerprint(network)
        networks.append(network)
    return networks


def _is_large(path: Path | None) -> bool:
    if path is None:
        return False
    files = path.iterdir() if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files) > _LARGE_BYTES


def release_networks() -> None:
    """Free the networks that are loaded in this process."""
    _loaded_networks.clear()
    gc.collect()


def _wrap_external_errors(name: str, method_name: str) -> AbstractContextManager[None]:
    """An error in a built-in extractor keeps its type and traceback."""
    if is_external(name):
        return wrap_extractor_errors(to_short_name(name), method_name)
    return nullcontext()


def _preserve_random_state() -> AbstractContextManager[None]:
    """Building a network draws initial weights from torch's global generator."""
    torch = sys.modules.get("torch")
    return torch.random.fork_rng(devices=[]) if torch else nullcontext()
