"""Make TVQA's store."""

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
    dataset: Literal["tvqa", "tvqa-plus"] = "tvqa",
    options: ExtractOptions = ExtractOptions(recipe="tvqa"),
) -> bool:
    """Make TVQA's store. Running it again resumes."""
    pipeline = Pipeline([dataset], annotations, store, options, text)
    pipeline.check_text()
    pipeline.extract_clips(clips)  # 3 FPS -> ResNet-101, C3D, regions and concepts
    pipeline.embed_text()
    return pipeline.failed


if __name__ == "__main__":
    sys.exit(run(main))
