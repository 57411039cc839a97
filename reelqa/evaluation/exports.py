"""Export a run's predictions: as a table of answers, as JSON, or as a leaderboard submission."""

import csv
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from reelqa.datasets import DATASETS
from reelqa.datasets.submissions import SubmissionContent, SubmissionMetadata
from reelqa.runs.results import SplitResult
from reelqa.runs.run import Run
from reelqa.tasks.metrics import FRAME_HIT_RATE, JUDGED_ACCURACY
from reelqa.util.errors import ReelqaError
from reelqa.util.object_storage import Location
from reelqa.util.outputs import create_prefix_detector, require_safe_output, write_output_file
from reelqa.util.process_resources import is_main_process
from reelqa.util.registry import to_short_name
from reelqa.util.spreadsheets import escape_formula

_FIRST_COLUMNS = ("id", "clip", "start", "end", "type", "question")
_OPTIONAL_COLUMNS = {
    "answer_class": "right_class",
    "predicted_class": "predicted_class",
    "reply": "reply",
    JUDGED_ACCURACY.key: "model_judged_correct",
    FRAME_HIT_RATE.key: "frame_hit",
}
_ANSWERS_PREFIX = f"\N{BYTE ORDER MARK}{','.join(_FIRST_COLUMNS)},right_answer,".encode()
_is_answers = create_prefix_detector(_ANSWERS_PREFIX)


def require_safe_outputs(
    answers: Path | None, predictions: Path | None, inputs: Iterable[Location | None]
) -> None:
    """Check the paths of `write_answers` and `write_predictions` before scoring."""
    inputs = list(inputs)
    if answers:
        require_safe_output(answers, inputs=inputs, is_previous_output=_is_answers)
    if predictions:
        require_safe_output(predictions, inputs=inputs, is_previous_output=_is_predictions)


def write_answers(result: SplitResult, path: Path, inputs: Iterable[Location | None]) -> None:
    """Write each question with its answer, prediction, confidence, votes and choices."""
    columns = result.columns
    count = len(columns["id"])
    spans = [span or (None, None) for span in columns["span"]]
    table: dict[str, list[Any]] = {
        "id": columns["id"],
        "clip": columns["clip"],
        "start": [start for start, _ in spans],
        "end": [end for _, end in spans],
        "type": ["; ".join(groups) for groups in columns["groups"]],
        "question": columns["question"],
        "right_answer": columns["answer"],
        "prediction": columns["shown"],
        "squared_error" if "mse" in result.scores else "correct": (
            columns["marks"].get("", [None] * count)
        ),
        "confidence": [value and round(value, 4) for value in columns["confidence"]],
    }
    for stream, votes in columns["votes"].items():
        table[f"vote_of_{stream}"] = votes
    for index in range(max(map(len, columns["choices"]))):
        table[f"choice{index + 1}"] = [
            choices[index] if index < len(choices) else None for choices in columns["choices"]
        ]
    table |= {name: columns[key] for key, name in _OPTIONAL_COLUMNS.items() if key in columns}
    if "frame_times" in columns:
        table["frame_times"] = [" ".join(map(str, times)) for times in columns["frame_times"]]
    if result.scores.get("resampling", {}).get("unit") == "group":
        table["group"] = result.group_keys
    with (
        write_output_file(path, inputs=inputs, is_previous_output=_is_answers) as temporary,
        # Without a byte order mark, Excel reads a CSV in a local encoding.
        temporary.open("w", encoding="utf-8-sig", newline="") as file,
    ):
        writer = csv.writer(file)
        writer.writerow(table)
        for row in zip(*table.values(), strict=True):
            writer.writerow(escape_formula(x) if isinstance(x, str) else x for x in row)


def write_predictions(result: SplitResult, path: Path, inputs: Iterable[Location | None]) -> None:
    """Write a JSON object from each question's id to its prediction, as `reelqa score` reads it."""
    with write_output_file(path, inputs=inputs, is_previous_output=_is_predictions) as temporary:
        temporary.write_text(json.dumps(result.predictions, indent=0))


def _is_predictions(path: Path) -> bool:
    text = path.read_text()
    content = json.loads(text)
    is_flat = all(isinstance(value, int | float | str | list) for value in content.values())
    return is_flat and text == json.dumps(content, indent=0)


def write_submission(
    run: Path,
    out: Path,
    entry: SubmissionMetadata,
    annotations: Path | None = None,
    store: Location | None = None,
    *,
    trust_code: bool = False,
) -> None:
    """Write the run's predictions in the format of its dataset's leaderboard."""
    from reelqa.evaluation.evaluate import evaluate  # imports torch, which --help must not

    opened = Run.open(run)
    options = opened.get_trusted_options(trust_code=trust_code)
    submission = DATASETS[options.dataset].submission
    name = to_short_name(options.dataset)
    if submission is None:
        supported = ", ".join(known for known in DATASETS if DATASETS[known].submission)
        raise ReelqaError(f"{run} is a run on {name}; submissions are for {supported}")
    if any(map(opened.record.samples.get, submission.splits)):
        raise ReelqaError(f"{run} answers a sample; run its command again without --sample")
    if not all(getattr(entry, field) for field in submission.required_fields):
        flags = " and ".join(f"--{field.replace('_', '-')}" for field in submission.required_fields)
        raise ReelqaError(f"the leaderboard of {name} needs {flags}")
    inputs = [run, annotations, store, *opened.input_paths]
    require_safe_output(out, inputs=inputs, is_previous_output=submission.is_submission_file)

    predictions = {}
    used_spans = False
    for split in submission.splits:
        result = evaluate(run, split, annotations=annotations, store=store, trust_code=trust_code)
        if skipped := result.scores["skipped"]:
            raise ReelqaError(
                f"{skipped:,} {split} questions lack features; a submission needs all"
            )
        predictions[split] = result.predictions
        used_spans |= result.scores["gold_spans"]
    if not is_main_process():
        return
    with write_output_file(
        out, inputs=inputs, is_previous_output=submission.is_submission_file
    ) as temporary:
        submission.write(temporary, SubmissionContent(predictions, entry, used_spans))
