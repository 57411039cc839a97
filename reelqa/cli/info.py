import json as json_module

from reelqa.store import open_store
from reelqa.store.describe import describe_store, format_description
from reelqa.util.object_storage import Location


def main(store: Location, /, json: bool = False) -> None:
    """Describe a store: its features, their settings, and clips that failed.

    Args:
        store: The store's directory or URL.
        json: Print the full record as JSON.
    """
    record = describe_store(open_store(store))
    print(json_module.dumps(record, indent=1) if json else format_description(record))
