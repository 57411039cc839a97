from pathlib import Path

import reelqa.train
from reelqa.cluster import ClusterOptions
from reelqa.runs.results import load_result
from reelqa.tasks import metrics
from reelqa.train import TrainOptions
from reelqa.util.process_resources import is_main_process


def main(out: Path, training: TrainOptions, cluster: ClusterOptions) -> None:
    """Train a model, or fine-tune a pretrained one. Running it again resumes.

    The cluster options only apply to the extraction of a pretrained model's visual tokens.

    Args:
        out: The run's directory.
    """
    run = reelqa.train.train(training, out, cluster=cluster)
    if is_main_process():
        result = load_result(run, "val")  # unlike the record's scores, it is migrated
        scores = result.scores if result else run.record.val
        print(f"Kept weights, on val: {metrics.format_scores(scores)}")
