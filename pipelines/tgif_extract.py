"""Make TGIF-QA's store."""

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
    tasks: tuple[str, ...] = ("action", "transition", "count", "frameqa"),
    options: ExtractOptions = ExtractOptions(recipe="tgif-qa"),
) -> bool:
    """Make TGIF-QA's store. Running it again resumes."""
    pipeline = Pipeline([f"tgif-{task}" for task in tasks], annotations, store, options, text)
    pipeline.check_text()
    pipeline.extract_clips(clips)  # up to 35 frames -> ResNet-152 and C3D fc6
    pipeline.embed_text()
    return pipeline.failed


if __name__ == "__main__":
    sys.exit(run(main))
