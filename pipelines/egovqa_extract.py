"""Make EgoVQA's store."""

import sys
from pathlib import Path

from reelqa.cli import run
from reelqa.extract import ExtractOptions, TextOptions
from reelqa.extract.pipeline import Pipeline
from reelqa.util.object_storage import Location


def main(
    clips: Location,
    annotations: Path,
    store: Location,
    text: TextOptions,
    options: ExtractOptions = ExtractOptions(recipe="egovqa"),
) -> bool:
    """Make EgoVQA's store. Running it again resumes."""
    pipeline = Pipeline(["egovqa"], annotations, store, options, text)
    pipeline.check_text()
    pipeline.extract_clips(clips)  # every frame -> VGG-16 fc7 and C3D fc6
    pipeline.embed_text()
    return pipeline.failed


if __name__ == "__main__":
    sys.exit(run(main))
