import json as json_module
from statistics import fmean

from reelqa.store import open_store
from reelqa.store.compare import compare_features
from reelqa.util.errors import format_truncated_list
from reelqa.util.object_storage import Location


def main(
    first: Location,
    second: Location,
    /,
    feature: str = "frames",
    second_feature: str | None = None,
    json: bool = False,
) -> None:
    """Give each clip's mean cosine between two stores' rows, least alike first.

    Args:
        first: One store.
        second: The other store, which may be the same one.
        feature: The feature to compare.
        second_feature: The feature's name in the second store, if it differs.
        json: Print the result as JSON.
    """
    result = compare_features(
        open_store(first)[feature], open_store(second)[second_feature or feature]
    )
    if json:
        print(json_module.dumps(vars(result)))
        return
    for clip, cosine in sorted(result.cosines.items(), key=lambda pair: pair[1]):
        print(f"{cosine:.6f}  {clip}")
    print(f"{fmean(result.cosines.values()):.6f}  mean of {len(result.cosines):,} clips")
    if result.unequal_rows:
        clips = format_truncated_list(result.unequal_rows)
        print(f"Rows differ in count or time, so the nearest were paired: {clips}")
    if result.only_in_one:
        print(f"In one store only: {format_truncated_list(result.only_in_one)}")
