"""Describe a checkpoint, fetch all of its files and compute their checksum."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from reelqa.features.checksums import hash_weight_files
from reelqa.features.deferred import transformers
from reelqa.features.hub import Repository, read_config
from reelqa.util.errors import ReelqaError
from reelqa.util.files import hash_json

UNKNOWN_LICENCE = "see the source"

Part = Literal["images", "video", "sound", "tokenizer"]

_SHARD_INDEX = "model.safetensors.index.json"
_VOCABULARY_FILES = (
    "vocab.txt",
    "vocab.json",
    "merges.txt",
    "spiece.model",
    "spm.model",
    "tokenizer.model",
    "sentencepiece.bpe.model",
)
# The files that may configure a transformers processor, in order of preference.
_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")


@dataclass(frozen=True)
class Checkpoint:
    """The source of an extractor's weights, whose checksum is part of a feature's identity."""

    source: str
    """A Hugging Face repository, a URL, or a local file or directory."""
    file: str = "model.safetensors"
    """The weights file, if the source contains several files."""
    licence: str = UNKNOWN_LICENCE
    sha256: str = ""
    """The expected checksum or a prefix of it, if known."""
    parts: tuple[Part, ...] = ()
    """The preprocessors that a transformers model needs. If set, `Weights.path` is a directory."""
    companions: tuple[str, ...] = ()
    """Optional additional files of that directory."""


@dataclass(frozen=True)
class Weights:
    """A checkpoint that is available locally."""

    source: str
    path: str
    sha256: str
    """For a directory, this covers the weights, config, preprocessing and tokenizer."""
    licence: str
    revision: str = ""
    """The hub's commit."""
    file_checksums: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    """The SHA-256 of each file that a worker needs, by its path below `directory`."""

    @property
    def _single_file(self) -> str | None:
        """A transformers model has at least a config and weights."""
        return next(iter(self.file_checksums)) if len(self.file_checksums) == 1 else None

    @property
    def directory(self) -> Path:
        if self._single_file:
            return Path(self.path).parents[self._single_file.count("/")]
        return Path(self.path)

    def relocate(self, directory: Path) -> "Weights":
        """Return the same weights with their files below `directory`."""
        return replace(self, path=str(directory / (self._single_file or "")))

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "Weights":
        return cls(**record)

    def to_record(self) -> dict[str, str]:
        """Return the fields that stores and runs record."""
        return {name: value for name, value in asdict(self).items() if name != "file_checksums"}

    def read_config(self) -> dict[str, Any]:
        """Return the config.json of a transformers model."""
        return read_config(Path(self.path, "config.json"))


def fetch_weights(checkpoint: Checkpoint, flag: str, revision: str = "") -> Weights:
    """Download `checkpoint` unless it is cached. `flag` is the option that errors suggest."""
    repository = Repository(checkpoint.source, flag, revision)
    try:
        return _fetch_checkpoint(checkpoint, repository)
    except ReelqaError:
        if not (repository.on_hub and repository.revision):
            raise
        # The cached revision is incomplete and its other files are unavailable.
        return _fetch_checkpoint(checkpoint, Repository(checkpoint.source, flag, newest=True))


def download_again(weights: Weights) -> Weights | None:
    """Fetch another machine's `weights` by name and revision, or by URL. None for a local source.

    The caller verifies `file_checksums`.
    """
    repository = Repository(weights.source, "the weights option", weights.revision)
    if not (repository.is_url or (repository.on_hub and weights.revision)):
        return None
    paths = [repository.get_file(name) for name in weights.file_checksums]
    return replace(weights, path=str(paths[0] if len(paths) == 1 else paths[0].parent))


def is_joint(config: Mapping[str, Any]) -> bool:
    """Whether a transformers config describes both a text encoder and an image encoder."""
    return "text_config" in config and "vision_config" in config


def _fetch_checkpoint(checkpoint: Checkpoint, repository: Repository) -> Weights:
    if checkpoint.parts:
        files = _fetch_model_files(checkpoint, repository)
        path = files[0].parent
        # The shard index and some settings files are loaded, but are no part of the digest.
        settings_files = filter(Path.is_file, path.glob("*.json"))
        checksums_by_path = hash_weight_files({*files, *settings_files})
        checksums = {file.name: checksum for file, checksum in checksums_by_path.items()}
        digest = hash_json([checksums[file.name] for file in files])
    else:
        path = repository.get_file(checkpoint.file)
        digest = hash_weight_files([path])[path]
        checksums = {checkpoint.file if repository.on_hub else path.name: digest}
    if not digest.startswith(checkpoint.sha256):
        raise ReelqaError(
            f"{path} has checksum {digest}, expected {checkpoint.sha256}; "
            f"delete it to download it again, or pass a file with {repository.flag}"
        )
    return Weights(
        checkpoint.source, str(path), digest, checkpoint.licence, repository.revision, checksums
    )


def _fetch_model_files(checkpoint: Checkpoint, repository: Repository) -> list[Path]:
    """Return the model's files, weights first. These are fetched last, after validation."""
    if repository.is_one_file:
        repository.get_file(checkpoint.file)
        raise ReelqaError(
            f"{repository.flag} must be the model's directory, got the file {checkpoint.source}"
        )
    config_file = repository.get_file("config.json")
    config = read_config(config_file)
    _require_library_model(config, checkpoint.source)
    # Both encoders of an image-text model share one checksum, which pairs their features.
    parts: tuple[Part, ...] = ("images", "tokenizer") if is_joint(config) else checkpoint.parts
    files = [config_file]
    for part in parts:
        part_files = _fetch_part_files(part, repository, all_vocabularies=is_joint(config))
        if part in checkpoint.parts and not part_files:
            missing = "tokenizer" if part == "tokenizer" else f"preprocessing for {part}"
            raise ReelqaError(
                f"{checkpoint.source} is a {config['model_type']} model with no {missing}; "
                f"select another with {repository.flag}"
            )
        files += part_files
    files += _find_files(repository, checkpoint.companions)
    return [*_fetch_weight_files(repository), *files]


def _require_library_model(config: Mapping[str, Any], source: str) -> None:
    if "model_type" not in config:
        raise ReelqaError(f"{source} is not a transformers model: its config has no model_type")
    if "auto_map" in config and config["model_type"] not in transformers.CONFIG_MAPPING:
        raise ReelqaError(f"{source} requires remote code, which reelqa never runs")


def _fetch_part_files(part: Part, repository: Repository, all_vocabularies: bool) -> list[Path]:
    if part != "tokenizer":
        video_files = ("video_preprocessor_config.json",) if part == "video" else ()
        for name in (*video_files, *_PROCESSOR_FILES):
            if path := repository.find_file(name):
                return [path]
        return []
    # tokenizer.json is sufficient, except for some image-text models such as SigLIP.
    vocabulary = _find_files(repository, ("tokenizer.json",))
    if all_vocabularies or not vocabulary:
        vocabulary += _find_files(repository, _VOCABULARY_FILES)
    if not vocabulary:
        return []
    return vocabulary + _find_files(repository, ("tokenizer_config.json",))


def _fetch_weight_files(repository: Repository) -> list[Path]:
    if single_file := repository.find_file("model.safetensors"):
        return [single_file]
    if index := repository.find_file(_SHARD_INDEX):
        shards = sorted(set(read_config(index)["weight_map"].values()))
        return [repository.get_file(shard) for shard in shards]
    return [repository.find_file("pytorch_model.bin") or repository.get_file("model.safetensors")]


def _find_files(repository: Repository, names: tuple[str, ...]) -> list[Path]:
    paths = [repository.find_file(name) for name in names]
    return [path for path in paths if path]
