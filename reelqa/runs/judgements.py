"""A judge's verdicts on a result, in a file of their own so that rescoring cannot erase them.

The file's name holds a hash of the judged answers, so verdicts never apply to other answers.
"""

from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from reelqa.runs.results import SplitResult
from reelqa.runs.run import Run
from reelqa.tasks.metrics import JUDGED_ACCURACY
from reelqa.util.errors import ReelqaError
from reelqa.util.files import hash_json


class OpenAnswer(NamedTuple):
    """All that a judge is shown of one question."""

    question: str
    reference: str
    candidate: str


def list_open_answers(result: SplitResult) -> list[OpenAnswer]:
    """The candidate is the model's whole reply, or else its predicted word."""
    columns = result.columns
    replies = columns.get("reply") or [""] * len(columns["id"])
    rows = zip(columns["question"], columns["answer"], replies, columns["prediction"], strict=True)
    return [
        OpenAnswer(question, str(answer), reply or str(prediction))
        for question, answer, reply, prediction in rows
    ]


class Judgement(BaseModel):
    judge: str
    """The model's name."""
    marks: list[float]
    """Each question's credit."""
    adjustments: dict[str, int]
    """Each key completes "12 ..."."""

    @classmethod
    def load(cls, run: Run, split: str, result: SplitResult) -> "Judgement | None":
        """Return the latest judgement of these answers, if there is one."""
        if "answer" not in result.columns or not any(run.path.glob(f"judged-{split}-*.json")):
            return None  # hashing the answers of every run would slow a report
        name = _get_file_name(split, result)
        try:
            return cls.model_validate(run.read_json(name)) if run.has_json(name) else None
        except ValidationError as error:
            raise ReelqaError(f"cannot read {run.path / name}.json: it is no judgement") from error

    def save(self, run: Run, split: str, result: SplitResult) -> None:
        run.write_json(_get_file_name(split, result), self.model_dump())

    def add_to_result(self, result: SplitResult) -> None:
        """Put the judged accuracy beside the exact-match score, which stays as it is."""
        result.add_proportion(JUDGED_ACCURACY, self.marks)
        result.scores["judge"] = self.judge
        result.scores["adjustments"] = result.scores.get("adjustments", {}) | self.adjustments


def _get_file_name(split: str, result: SplitResult) -> str:
    digest = hash_json([list_open_answers(result), result.columns["marks"][""]])
    return f"judged-{split}-{digest[:16]}"
