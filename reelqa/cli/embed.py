from dataclasses import asdict

from reelqa.cluster import ClusterOptions
from reelqa.datasets import DatasetOptions
from reelqa.extract import TextOptions, embed
from reelqa.util.object_storage import Location


def main(
    data: DatasetOptions,
    store: Location,
    options: TextOptions,
    cluster: ClusterOptions,
    rename: tuple[str, ...] = (),
    replace_feature: tuple[str, ...] = (),
    drop_missing: bool = False,
    with_questions: bool = False,
    overwrite: bool = False,
) -> bool:
    """Store embeddings of a dataset's questions, choices, subtitles, transcripts and concepts.

    Args:
        store: The Zarr store to make or add to: a path, or a URL such as s3://BUCKET/PREFIX.
        rename: Use other feature names, such as bert=bert-large.
        replace_feature: Recompute these features. The old ones stay until the new are complete.
        drop_missing: Let --replace-feature drop the old texts that this dataset lacks.
        with_questions: Add the questions to joint. Only `train --text joint` reads them.
        overwrite: Has no effect on text. To change an embedding's weights, use --replace-feature.
    """
    summaries = embed(
        store=store,
        options=options,
        cluster=cluster,
        rename=rename,
        replace_feature=replace_feature,
        drop_missing=drop_missing,
        with_questions=with_questions,
        **asdict(data),
    )
    for name, summary in summaries.items():
        print(f"{name}: {summary}")
    return not all(summary.is_complete for summary in summaries.values())
