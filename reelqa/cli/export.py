import logging
from pathlib import Path

from reelqa.datasets.readers.tgif import read_gif_keys
from reelqa.store import open_store
from reelqa.store.export import export_features
from reelqa.store.zarr_format import METADATA_FILE
from reelqa.util.errors import ReelqaError
from reelqa.util.object_storage import Location
from reelqa.util.outputs import is_stream

logger = logging.getLogger(__name__)

_RUN_LAYOUTS = ("peft", "merged")


def main(
    source: Location,
    /,
    layout: str,
    out: Path,
    features: tuple[str, ...] = (),
    rename: tuple[str, ...] = (),
    annotations: Path | None = None,
) -> None:
    """Write features as NumPy or HDF5 files, or in a layout that the original loaders read.

    For a fine-tuned run, write its weights for transformers, peft and vLLM.

    Args:
        source: A store's directory or URL, or a fine-tuned run.
        layout: npy (OUT/FEATURE/CLIP.npy) or hdf5, which keep every row and its time; or any
            layout of `reelqa import`. For a run, peft (the adapter) or merged (the whole model).
        out: A new file, or for npy, egovqa, peft and merged a new directory.
        features: For npy and hdf5, the features to write. Default: all.
        rename: For a legacy layout, read features under other names, such as frames=frames-old.
        annotations: For the tgif layouts, the directory of questions that gives each GIF its key.
    """
    if layout in _RUN_LAYOUTS:
        if features or rename or annotations:
            raise ReelqaError(f"--layout {layout} takes no --features, --rename or --annotations")
        _export_run(source, layout, out)
        return
    if isinstance(source, Path) and not (source / METADATA_FILE).exists():
        _reject_run(source, layout)
    keys = read_gif_keys(annotations) if annotations else None
    notes = export_features(open_store(source), out, layout, rename, keys, features=features)
    # The export itself may be on standard output.
    write_line = logger.info if is_stream(out) else print
    for line in (f"Wrote {out}", *notes):
        write_line(line)


def _reject_run(source: Path, layout: str) -> None:
    from reelqa.runs.run import RECORD  # slow to import, and a store's export needs no run

    if (source / RECORD).exists():
        raise ReelqaError(f"{source} is a run, so --layout must be peft or merged, got {layout!r}")


def _export_run(run_directory: Location, layout: str, out: Path) -> None:
    from reelqa.runs.run import Run

    if not isinstance(run_directory, Path):
        raise ReelqaError(f"--layout {layout} exports a run's directory, got {run_directory}")
    run = Run.open(run_directory)
    if not run.record.is_fine_tuned:
        raise ReelqaError(f"{run_directory} is not a fine-tuned run, so it has no adapter")
    from reelqa.inference.trained.fine_tuned import export_weights  # it imports torch

    export_weights(run, out, is_merged=layout == "merged")
    print(f"Wrote {out}: {run.record.label}")
    print(f"It was trained with the prompt {run.record.identity['prompt']!r}")
