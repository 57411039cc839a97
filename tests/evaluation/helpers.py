import csv
import json

from reelqa.datasets import DatasetOptions, open_dataset
from reelqa.evaluation.prediction_files import import_predictions
from reelqa.runs.imported_options import ImportedOptions


def write_table(path, rows):
    path.parent.mkdir(exist_ok=True)
    with path.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)


def read_table(path):
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def import_run(annotations, out, predict, split="val", name=None, seed=0, **dataset_options):
    """Make a run from `predict(question)` on a custom dataset, and return its result."""
    dataset_options |= {"dataset": "custom", "annotations": annotations}
    questions = open_dataset(DatasetOptions(**dataset_options)).load(split)
    path = annotations.parent / "predictions.json"
    path.write_text(json.dumps({question.id: predict(question) for question in questions}))
    options = ImportedOptions(name=name or out.name, seed=seed, **dataset_options)
    return import_predictions(path, options, split, out)
