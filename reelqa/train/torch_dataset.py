"""A torch Dataset over a store and a dataset, for a custom training loop."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch.utils.data import Dataset

from reelqa.evaluation.leakage import QuestionKeys
from reelqa.inference.trained.inputs import GLOVE, LEARNED, Inputs
from reelqa.inference.trained.predictor import create_split_plan
from reelqa.models.base import TRAINING_DEFAULTS, Model
from reelqa.runs.train_options import TrainOptions
from reelqa.streams.batch import Example
from reelqa.tasks import open_task
from reelqa.util.errors import ReelqaError
from reelqa.util.files import PathLike
from reelqa.util.object_storage import ObjectPath, parse_location


class QuestionDataset(Dataset[Example]):
    """One split's questions with their rows. Give a DataLoader `collate_fn=collate`.

    `options` are those of `reelqa train` that choose and cut the inputs, such as `max_rows`,
    `unit_rows`, `no_timestamps`, `skip_missing` and `columns`. Words and answer classes always come
    from the training split, so every split has the same ids.
    """

    def __init__(
        self,
        dataset: str,
        annotations: PathLike,
        split: str,
        *,
        store: PathLike | ObjectPath | None = None,
        streams: Sequence[str] = (),
        text: str = LEARNED,
        **options: Any,
    ) -> None:
        if text == GLOVE:
            raise ReelqaError(
                'GloVe only initializes embeddings; use text="learned", and look up `words` '
                "in the store's glove feature"
            )
        train_options = TrainOptions(
            dataset=dataset,
            annotations=Path(annotations),
            store=None if store is None else parse_location(store),
            streams=tuple(streams),
            text=text,
            **options,
        )
        inputs = Inputs(
            train_options.filled({**TRAINING_DEFAULTS, "unit_rows": False}), model=Model
        )
        training = inputs.load_split("train", require_answers=True).questions
        loaded = inputs.load_split(split)
        lexicon = inputs.build_lexicon(training)
        training_keys = QuestionKeys.from_questions(inputs.contexts, training, [])
        plan = create_split_plan(inputs, loaded, lexicon)
        training_keys.count_overlaps(plan, "a model would be")  # raises if most questions leak
        self.questions = loaded.questions
        self.streams = inputs.streams
        self.words = lexicon.words
        self.classes = lexicon.answers
        self._examples = inputs.build_examples(loaded, lexicon)
        self._task = open_task(inputs.dataset, training[0], lexicon.answers)

    def __len__(self) -> int:
        return len(self.questions)

    def __getitem__(self, index: int) -> Example:
        return self._examples.get_example(index)

    def score(self, outputs: Sequence[float]) -> dict[str, Any]:
        """Return the dataset's metric, given each question's best-scoring index, or its count."""
        if len(outputs) != len(self):
            raise ReelqaError(f"there are {len(self):,} questions, and {len(outputs):,} outputs")
        predictions = [
            self._task.prediction(float(output), self._examples.get_proposal_boxes(index))
            for index, output in enumerate(outputs)
        ]
        return self._task.score(self.questions, predictions)
