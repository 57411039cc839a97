import json as json_module
from pathlib import Path

from reelqa.cluster import ClusterOptions
from reelqa.datasets import Split
from reelqa.runs.zero_shot_options import ServerOptions, ZeroShotOptions
from reelqa.tasks import metrics


def main(
    weights: str,
    /,
    out: Path,
    options: ZeroShotOptions,
    cluster: ClusterOptions,
    server: ServerOptions,
    split: Split = "val",
    json: bool = False,
) -> None:
    """Answer a dataset with a pretrained model, with no training. Running it again resumes.

    Args:
        weights: An image-text-to-text model or a joint encoder, as a Hugging Face name or a
            directory; or your own predictor, as FILE.py:Class. With --base-url, the server's
            name for the model.
        out: The run's directory. Another --split adds to it.
        json: Print the scores as JSON.
    """
    from reelqa.experiments.zero_shot import zero_shot

    scores = zero_shot(weights, options, out, split, cluster, server).scores
    print(json_module.dumps(scores) if json else f"{split}: {metrics.format_scores(scores)}")
