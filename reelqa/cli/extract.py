from reelqa.extract import ExtractOptions, extract
from reelqa.util.object_storage import Location


def main(inputs: list[Location], /, store: Location, extraction: ExtractOptions) -> bool:
    """Store the features of clips. Running it again resumes.

    Args:
        inputs: Videos, GIFs, directories of numbered frames, trees of those, or @FILE with a list.
            Each may be an s3://, gs:// or az:// URL.
        store: The Zarr store to make or add to: a path, or a URL such as s3://BUCKET/PREFIX.
    """
    summary = extract(inputs, store, extraction)
    print(summary)
    return not summary.is_complete
