import json as json_module
from dataclasses import asdict
from pathlib import Path

from reelqa.datasets import DatasetOptions, Split
from reelqa.runs.imported_options import ImportedOptions
from reelqa.tasks import metrics
from reelqa.util.errors import ReelqaError
from reelqa.util.object_storage import Location


def main(
    predictions: Path,
    /,
    options: DatasetOptions,
    split: Split = "val",
    row_ids: bool = False,
    json: bool = False,
    out: Path | None = None,
    name: str | None = None,
    seed: int = 0,
    gold_spans: bool = False,
    store: Location | None = None,
) -> None:
    """Score a JSON file that maps question ids to predictions, by the dataset's own metric.

    Args:
        predictions: The JSON file, such as `evaluate --predictions` writes.
        row_ids: The file names questions by their row, as in val-0, and the rows have not been
            reordered since.
        json: Print the scores as JSON.
        out: Keep the predictions as a run in this directory, for report and evaluate.
        name: The run's label in reports. Seeds and folds of one name make one row. Default: the
            name of --out.
        seed: The seed of the model that made the predictions.
        gold_spans: The model was shown each question's annotated span.
        store: A store of the clips, through which a report finds the frames of the run's errors.
    """
    from reelqa.evaluation.prediction_files import import_predictions, score_file

    if out:
        run_options = ImportedOptions(
            **asdict(options),
            name=name or out.resolve().name,
            seed=seed,
            gold_spans=gold_spans,
            store=store,
        )
        scores = import_predictions(predictions, run_options, split, out, row_ids=row_ids).scores
    elif name or seed or gold_spans or store:
        raise ReelqaError("--name, --seed, --gold-spans and --store describe a run; give --out")
    else:
        scores = score_file(predictions, options, split, row_ids=row_ids)
    print(json_module.dumps(scores) if json else f"{split}: {metrics.format_scores(scores)}")
