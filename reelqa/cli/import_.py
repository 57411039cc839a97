from pathlib import Path

from reelqa.store import open_store
from reelqa.store.array_import import ARRAY_LAYOUTS, import_arrays
from reelqa.store.legacy import FORMATS, ImportOptions, import_features
from reelqa.util.errors import get_by_name
from reelqa.util.object_storage import Location


def main(files: list[Path], /, layout: str, store: Location, importing: ImportOptions) -> bool:
    """Bring feature files into a store, unchanged. Running it again resumes.

    Args:
        files: The files or directories, all in one layout.
        layout: npy (a directory with one array for each clip), hdf5 (a file with one dataset for
            each clip), tvqa-frames, tvqa-motion, tvqa-concepts, tvqa-regions, tvqa-regions-raw,
            tgif-frames, tgif-motion, msvd, msrvtt, egovqa, nextqa or bottom-up.
        store: The Zarr store to make or add to.
    """
    get_by_name(dict.fromkeys([*ARRAY_LAYOUTS, *FORMATS]), layout, "layout")
    if layout in ARRAY_LAYOUTS:
        counts, refusals = import_arrays(files, store, layout, importing)
    else:
        counts, refusals = import_features(files, store, layout, importing), []
    for name, (stored, unchanged) in counts.items():
        rows = open_store(store)[name].layout
        print(f"{name}: stored {stored:,} clips with {rows}; {unchanged:,} already stored")
    if refusals:
        print(f"Refused {len(refusals):,} clips")
    return bool(refusals)
