"""Make a store of MSVD's or MSR-VTT's videos."""

import sys
from pathlib import Path
from typing import Literal

from reelqa.cli import run
from reelqa.extract import ExtractOptions, TextOptions
from reelqa.extract.pipeline import Pipeline
from reelqa.util.object_storage import Location


def main(
    clips: Location,
    annotations: Path,
    store: Location,
    text: TextOptions,
    dataset: Literal["msvd-qa", "msrvtt-qa", "youtube2text-qa"] = "msvd-qa",
    options: ExtractOptions = ExtractOptions(recipe="msvd-qa"),
) -> bool:
    """Make a store of MSVD's or MSR-VTT's videos. Running it again resumes."""
    pipeline = Pipeline([dataset], annotations, store, options, text)
    pipeline.check_text()
    pipeline.extract_clips(clips)  # 20 frames -> VGG-16 fc7 and C3D fc7
    pipeline.embed_text()
    return pipeline.failed


if __name__ == "__main__":
    sys.exit(run(main))
