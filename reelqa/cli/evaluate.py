import json as json_module
from pathlib import Path

import reelqa.train
from reelqa.datasets import Split
from reelqa.evaluation.exports import require_safe_outputs, write_answers, write_predictions
from reelqa.runs.run import Run
from reelqa.tasks import metrics
from reelqa.util.component_options import parse_string_pairs
from reelqa.util.object_storage import Location
from reelqa.util.process_resources import is_main_process


def main(
    run: Path,
    /,
    split: Split = "val",
    answers: Path | None = None,
    predictions: Path | None = None,
    json: bool = False,
    annotations: Path | None = None,
    store: Location | None = None,
    skip_missing: bool = False,
    encoding: str | None = None,
    columns: tuple[str, ...] = (),
    trust_code: bool = False,
    code: tuple[str, ...] = (),
    judge: str | None = None,
    judge_base_url: str | None = None,
) -> None:
    """Score a run on a split.

    Args:
        run: The run's directory.
        answers: Write a CSV with each question, its prediction, confidence and streams' votes.
        predictions: Write each question's prediction to this JSON file.
        json: Print the scores as JSON.
        annotations: Default: the directory that the run trained on.
        store: Default: the store that the run trained on.
        skip_missing: Leave out questions whose clip has no features, and say how many.
        encoding: The text encoding of the annotations. Default: the run's.
        columns: Which of a table's columns holds which field. Default: the run's.
        trust_code: Run the code from outside reelqa that the run names.
        code: Where that code is now, if it has moved, such as fusion=gated.py:Gated.
        judge: A chat model that also grades open answers: a Hugging Face name, a directory, or a
            name on --judge-base-url. Its score stands beside exact match.
        judge_base_url: An OpenAI-compatible server that holds the judge. Its key, if it needs
            one, is read from OPENAI_API_KEY.
    """
    inputs = [run, annotations, store, *Run.open(run).input_paths]
    require_safe_outputs(answers, predictions, inputs)
    result = reelqa.train.evaluate(
        run,
        split,
        annotations=annotations,
        store=store,
        skip_missing=skip_missing,
        encoding=encoding,
        columns=columns,
        trust_code=trust_code,
        code=parse_string_pairs(code, "--code", "ROLE=FILE.py:Class"),
        judge=judge,
        judge_base_url=judge_base_url,
    )
    if not is_main_process():
        return
    if answers:
        write_answers(result, answers, inputs)
    if predictions:
        write_predictions(result, predictions, inputs)
    scores = result.scores
    print(json_module.dumps(scores) if json else f"{split}: {metrics.format_scores(scores)}")
