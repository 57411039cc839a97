"""The options that select a dataset and control how its files are read."""

import codecs
from dataclasses import MISSING, dataclass
from pathlib import Path
from typing import cast

from reelqa.datasets.readers import DATASETS
from reelqa.util.component_options import format_pairs, option, parse_pairs
from reelqa.util.errors import ReelqaError, require_declared_types
from reelqa.util.registry import to_absolute_name


@dataclass(frozen=True, kw_only=True)
class DatasetOptions:
    """The options that locate a dataset. Only `open_dataset` imports outside code for them."""

    dataset: str
    """custom for your own tables, or tvqa, tvqa-plus, tgif-action, tgif-transition, tgif-count,
    tgif-frameqa, msvd-qa, msrvtt-qa, egovqa, youtube2text-qa, nextqa, activitynet-qa, intentqa,
    video-mme, longvideobench, egoschema, mvbench, mlvu, tempcompass, tempcompass-yes-no,
    tempcompass-caption-matching, vqa-v1, vqa-v2, visual7w, flickr30k-entities or FILE.py:Class."""
    annotations: Path = option(cast(Path, MISSING), affects_identity=False, is_input_path=True)
    """The directory with the dataset's questions and subtitles."""
    folds: int | None = None
    """Cross-validate: pool the answered splits and divide them into this many grouped, stratified
    folds. One fold is the test split, and val comes from the others. A sweep runs every fold."""
    fold: int = 0
    """Which of --folds is the test split, from 0; or which of a dataset's own splits, as EgoVQA."""
    encoding: str = option("utf-8", affects_identity=False)
    """The text encoding of the questions and subtitles, such as cp1252 or utf-16."""
    columns: tuple[str, ...] = option((), affects_identity=False)
    """Which of a table's columns holds which field, such as clip=Film question=Prompt."""
    dataset_options: tuple[str, ...] = ()
    """The dataset's own options, as NAME=VALUE."""
    tag_all_cues: bool | None = None
    """Put `UNKNAME :` before every subtitle or transcript cue that does not start with `(`, as
    runs of reelqa 0.2 did. Default: only TVQA's cues that its authors' code tags."""
    verbatim_cells: bool | None = option(None, affects_identity=False)
    """Read cells as stored, as runs of reelqa 0.2 did: choices keep their letters and stay in the
    question, units and number formats are not applied, and "two" is not "2". Default: False."""

    def __post_init__(self) -> None:
        require_declared_types(self)
        DATASETS.require_known(self.dataset)
        if self.fold < 0:
            raise ReelqaError(f"fold cannot be negative, got {self.fold}")
        if self.folds is not None and self.folds < 2:
            raise ReelqaError(f"--folds must be 2 or more, got {self.folds}")
        values = parse_pairs(self.dataset_options, "--dataset-options")
        # Normalize each value, so that equivalent options compare equal.
        object.__setattr__(self, "dataset", to_absolute_name(self.dataset))
        object.__setattr__(self, "annotations", Path(self.annotations).absolute())
        object.__setattr__(self, "encoding", _get_codec_name(self.encoding))
        object.__setattr__(self, "columns", tuple(sorted(self.columns)))
        object.__setattr__(self, "dataset_options", format_pairs(values))


def _get_codec_name(encoding: str) -> str:
    try:
        "".encode(encoding)
        return codecs.lookup(encoding).name
    except LookupError:
        raise ReelqaError(
            f"unknown --encoding {encoding!r}; common values are utf-8, utf-16, cp1252 and latin-1"
        ) from None
