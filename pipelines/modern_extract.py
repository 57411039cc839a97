"""Make a store of today's features for any dataset: SigLIP, a transcript, and their text."""

import sys
from pathlib import Path

from reelqa.cli import run
from reelqa.datasets import DatasetOptions
from reelqa.extract import ExtractOptions, TextOptions
from reelqa.extract.pipeline import Pipeline
from reelqa.util.object_storage import Location


def main(
    clips: Location,
    annotations: Path,
    store: Location,
    text: TextOptions,
    dataset: str = "custom",
    columns: tuple[str, ...] = (),
    dataset_options: tuple[str, ...] = (),
    options: ExtractOptions = ExtractOptions(recipe="modern"),
) -> bool:
    """Make a store of today's features for any dataset. Running it again resumes.

    Args:
        dataset: Its name, as for `reelqa train`.
        columns: Which of a table's columns holds which field, such as clip=Film.
        dataset_options: The dataset's own options, as NAME=VALUE.
    """
    data = DatasetOptions(
        dataset=dataset,
        annotations=annotations,
        encoding=options.encoding,
        columns=columns,
        dataset_options=dataset_options,
    )
    pipeline = Pipeline([data], annotations, store, options, text)
    pipeline.check_text()
    pipeline.extract_clips(clips)  # 1 FPS -> SigLIP; subtitle track or Whisper -> transcript
    pipeline.embed_text()  # SigLIP's text vectors, and BERT's tokens
    return pipeline.failed


if __name__ == "__main__":
    sys.exit(run(main))
