"""The data summary from which a model selects defaults, and the config that builds it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from reelqa import fusion
from reelqa.streams.kinds import Stream


@dataclass(frozen=True, kw_only=True)
class DataSummary:
    """The size and kind of a run's data, from which a model picks its defaults."""

    family: str
    """The dataset's family, such as "tgif", or "" for one that no paper here has settings for."""
    task: str
    questions: int
    """The number of training questions."""
    clips: int
    streams: Mapping[str, Stream] = field(default_factory=dict)
    """The model's input streams; empty in a blind run."""
    text: str = "learned"


@dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """All that is needed to rebuild a model before its weights are loaded."""

    model: str
    options: Mapping[str, Any] = field(default_factory=dict)
    """Values for the fields of the model's `Options`."""
    fusion: str = "concat"
    fusion_options: Mapping[str, Any] = field(default_factory=dict)
    streams: Mapping[str, Stream] = field(default_factory=dict)
    """What each batch's `contexts` holds."""
    withheld: tuple[str, ...] = ()
    """In a blind run, the names of the streams that the model does not receive."""
    task: str = "choice"
    classes: int = 0
    """The number of answer classes of an open-ended task."""
    vocabulary_size: int = 0
    text_width: int = 300
    embedded_text: bool = False
    """Whether texts arrive as vectors, such as BERT's, and not as word ids."""
    glove: bool = False
    word_vector_width: int = 0
    """The width of the frozen pretrained word vectors; 0 if the run has none."""
    joint_width: int = 0
    """The width of the batch's `joint` image-text embeddings; 0 if it has none."""
    label_smoothing: float = 0.0

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> "ModelConfig":
        streams = {name: Stream(**stream) for name, stream in record["streams"].items()}
        return replace(cls(**record), streams=streams, withheld=tuple(record["withheld"]))

    @property
    def stream_names(self) -> tuple[str, ...]:
        return (*self.streams, *self.withheld)

    def operator(self, x_dim: int, y_dim: int, out_dim: int) -> nn.Module:
        """Create an operator from `--fusion` and `--fusion-options`."""
        return fusion.create(self.fusion, x_dim, y_dim, out_dim, **self.fusion_options)
