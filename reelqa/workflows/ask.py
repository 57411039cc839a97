"""Ask questions about one raw clip or image."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from reelqa import accel
from reelqa.datasets import Question
from reelqa.datasets.answers import remove_choice_labels
from reelqa.decode.clip_path import ClipLike
from reelqa.extract.from_metadata import release_networks
from reelqa.inference.base import Prediction, Predictor
from reelqa.inference.frame_selection import SELECTOR_ROLE, SELECTORS
from reelqa.inference.joint_space import DEFAULT_FEATURE
from reelqa.inference.loading import load_predictor
from reelqa.inference.video_input import SelectionSettings, VideoInput
from reelqa.inference.workers import validate_predictions
from reelqa.inference.zero_shot import find_predictor, is_outside_predictor, require_usable_replies
from reelqa.runs.run import RECORD, Run
from reelqa.runs.zero_shot_options import AnswerOptions, ServerOptions
from reelqa.util.errors import ReelqaError
from reelqa.util.files import PathLike
from reelqa.util.object_storage import Location, parse_location
from reelqa.util.registry import is_external, require_trust, require_unchanged_code

__all__ = ["Session", "ask", "asking"]

logger = logging.getLogger(__name__)


class Session:
    """A predictor and one clip, which is encoded for the first question and then cached."""

    def __init__(self, predictor: Predictor, video: VideoInput, model_name: str) -> None:
        self._predictor = predictor
        self._video = video
        self._model_name = model_name
        self._source = predictor.open_clip(video)

    def check(self, question: str, choices: Sequence[str] = ()) -> None:
        """Raise for a question that the model cannot take, without any work on the clip."""
        self._create_question(question, choices)

    def ask(self, question: str, choices: Sequence[str] = ()) -> Prediction:
        (prediction,) = self.ask_all([(question, choices)])
        return prediction

    def ask_all(self, queries: Sequence[tuple[str, Sequence[str]]]) -> list[Prediction]:
        """Answer several (question, choices) pairs. A served model gets them concurrently."""
        questions = [self._create_question(*query) for query in queries]
        with accel.tuned_process():
            predictions = self._predictor.predict(questions, self._source)
        predictions = validate_predictions(questions, predictions)
        predictions = self._source.add_frame_times(questions, predictions)
        return list(map(self._add_answer, questions, predictions))

    def _add_answer(self, question: Question, prediction: Prediction) -> Prediction:
        choices = question.choices
        require_usable_replies(self._model_name, [prediction])
        if prediction.is_truncated:
            logger.warning("The reply was cut off; increase --max-new-tokens")
        if prediction.is_speech_thinned:
            logger.warning("The speech did not fit, so only the cues near the frames were shown")
        if prediction.is_tied:
            logger.warning("Several answers tie for the highest score; one was selected at random")
        if prediction.value is None:
            if choices:
                logger.warning("The reply names none of the choices")
            return replace(prediction, answer=prediction.text)
        if choices:
            assert isinstance(prediction.value, int)
            return replace(prediction, answer=choices[prediction.value])
        if prediction.answer is None:
            return replace(prediction, answer=prediction.value)
        return prediction

    def _create_question(self, text: str, choices: Sequence[str]) -> Question:
        # Labels such as "A." are removed, since a prompt would repeat them.
        stripped_choices = [choice.strip() for choice in choices]
        if not text.strip():
            raise ReelqaError("the question is empty")
        if len(choices) == 1:
            raise ReelqaError(f"{text!r:.60} has one choice; give two or more --choices, or none")
        if not all(stripped_choices):
            raise ReelqaError(f"{text!r:.60} has an empty choice")
        clip = self._video.get_clip_name()
        unlabelled_choices = remove_choice_labels(stripped_choices)
        question = Question("", clip, text.strip(), unlabelled_choices, span=self._video.span)
        self._predictor.check_question(question)
        return question


def ask(
    run: PathLike, video: ClipLike, question: str, choices: Sequence[str] = (), **settings: Any
) -> Prediction:
    """Answer one question. The `settings` are those of `asking`, which answers several."""
    with asking(run, video, **settings) as session:
        return session.ask(question, choices)


@contextmanager
def asking(
    run: PathLike,
    video: ClipLike,
    *,
    span: tuple[float, float] | None = None,
    subtitles: PathLike | None = None,
    transcribe: bool = False,
    encoding: str = "utf-8",
    options: AnswerOptions | None = None,
    server: ServerOptions | None = None,
    store: PathLike | Location | None = None,
    boxes: Sequence[Sequence[float]] = (),
    weights: Mapping[str, str] | None = None,
    trust_code: bool = False,
    code: Mapping[str, str] | None = None,
) -> Iterator[Session]:
    """Load a model once, and yield a session whose `ask` answers questions about `video`.

    Args:
        run: A run's directory, a pretrained model's directory or Hugging Face name, or a
            predictor as FILE.py:Class.
        video: A video, an animation, a frame directory or an image.
        span: The start and end, in seconds, of the part that the questions are about.
        transcribe: Give a generative model a transcript of the clip's speech.
        options: How a pretrained model is asked.
        server: The server of a served model. `run` is then its name there, or a run of it.
        store: Where frame selection reads the clip's image-text rows, and keeps new ones.
        encoding: That of the `subtitles` file.
        boxes: For grounding, the image's proposals.
        weights: Where a feature's checkpoint is now, if it has moved since extraction. For
            frame selection with no stored rows, `frames` names the image-text model.
        trust_code: Run the code from outside reelqa that the run or its features name.
        code: Where that code is now, by its role or its feature's name, such as
            {"fusion": "gated.py:Gated"}.
    """
    options = options or AnswerOptions()
    server = server or ServerOptions()
    is_run = (Path(run) / RECORD).exists() if server.base_url else _is_run(str(run))
    opened_run = Run.open(Path(run)) if is_run else None
    feature_names = opened_run.record.features if opened_run else {}
    moved_components = dict(code or {})
    moved_extractors = dict(weights or {})
    for name in moved_components.keys() & feature_names:
        moved_extractors[name] = moved_components.pop(name)
    if opened_run:
        selection = _restore_selection(opened_run, moved_components, moved_extractors, trust_code)
    elif options.frame_selection == "uniform":
        selection = SelectionSettings()
    else:
        SELECTORS[options.frame_selection]  # a mistyped class is refused before any download
        selection_weights = moved_extractors.pop(DEFAULT_FEATURE, None)
        selection = SelectionSettings(options.frame_selection, selection_weights)
    if store and selection.selector == "uniform":
        logger.warning("--store is not used, since only --frame-selection reads and keeps rows")
    video_input = VideoInput(
        parse_location(video),
        span,
        Path(subtitles) if subtitles else None,
        encoding,
        boxes,
        transcribe,
        moved_extractors,
        trust_code,
        selection,
        parse_location(store).absolute() if store else None,
    )
    predictor: Predictor
    if opened_run is None:
        video_input.get_clip_name()  # a mistyped clip is refused before any download
        predictor = find_predictor(str(run), options, server=server).build()
    elif transcribe or options.get_overrides():
        raise ReelqaError(
            f"{run} is a run, which has its own settings; the flags for prompts, frames and "
            "--transcribe are for a pretrained model"
        )
    else:
        predictor = load_predictor(opened_run, trust_code=trust_code, code=moved_components)
        if server.base_url:
            predictor.use_server(server)
    try:
        with closing(predictor):
            yield Session(predictor, video_input, str(run))
    finally:
        release_networks()


def _restore_selection(
    run: Run, moved_components: dict[str, str], moved_extractors: dict[str, str], trust_code: bool
) -> SelectionSettings:
    """Remove from the `moved` mappings the items that only frame selection reads."""
    record = run.record
    selector = record.option_values.get(SELECTOR_ROLE, "uniform")
    if selector == "uniform":
        return SelectionSettings()
    if is_external(selector):
        require_trust([selector], run.path, trust_code or SELECTOR_ROLE in moved_components)
        moved_selector = moved_components.pop(SELECTOR_ROLE, selector)
        if moved_selector.rpartition(":")[2] != selector.rpartition(":")[2]:
            raise ReelqaError(f"{moved_selector} is not the class that {run.path} was created with")
        selector = moved_selector
        remedy = f"restore it, or name a copy with --code {SELECTOR_ROLE}=FILE.py:Class"
        since = f"{run.path} was created"
        require_unchanged_code(selector, record.sources[SELECTOR_ROLE], since=since, remedy=remedy)
    settings = record.identity.get("selection_rows")
    features = (item for item in record.features.items() if item[1]["settings"] == settings)
    run_feature = next(features, None)
    name = run_feature[0] if run_feature else DEFAULT_FEATURE
    weights = moved_extractors.get(name)
    if "rows" not in record.identity:  # otherwise the predictor reads the feature too
        moved_extractors.pop(name, None)
    return SelectionSettings(selector, weights, run_feature)


def _is_run(name: str) -> bool:
    """A mistyped run such as runs/frist is reported as that, and not looked up on the hub."""
    path = Path(name)
    if path.exists():
        return (path / RECORD).exists() or not (path / "config.json").exists()
    return not is_outside_predictor(name) and (len(path.parts) != 2 or path.parent.is_dir())
