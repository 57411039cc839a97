"""Load and validate everything that a run needs before its next step. Nothing is written."""

from contextlib import suppress
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

from reelqa import fusion
from reelqa.inference.trained.inputs import Inputs, Lexicon, LoadedSplit, Sources
from reelqa.models import ModelConfig
from reelqa.models.config import DataSummary
from reelqa.models.factory import require_compatible_config, require_streams
from reelqa.runs.run import Run
from reelqa.runs.train_options import TrainOptions
from reelqa.tasks import open_task
from reelqa.train.config import plan_record, resolve_config
from reelqa.train.initialization import WORD_VECTOR_WIDTH
from reelqa.util.errors import ReelqaError
from reelqa.util.registry import is_external

_LEARNED_TEXT_WIDTH = 300


@dataclass(frozen=True)
class PreparedRun:
    """A run's record as it would be written now, and the data that it describes."""

    run: Run
    inputs: Inputs
    training: LoadedSplit
    validation: LoadedSplit
    lexicon: Lexicon
    config: ModelConfig


def prepare_run(
    options: TrainOptions, run_directory: Path, previous: Run | None = None
) -> PreparedRun:
    """`previous` is the run that is in the directory already."""
    sources = Sources(options)
    options, summary = resolve_config(options, sources)
    require_streams(options.model, summary.streams)
    if is_external(options.fusion):
        fusion.check_operator(options.fusion, **options.fusion_spec.options)
    inputs = Inputs(options, sources)
    training = inputs.load_split("train", require_answers=True)
    validation = inputs.load_split("val", require_answers=True)
    if previous and previous.checkpoint.exists():
        lexicon = Lexicon(**previous.read_json("lexicon"))
    else:
        lexicon = inputs.build_lexicon(training.questions)
    if not previous:
        inputs.require_lowercased_joint()
    config = _build_model_config(inputs, lexicon, summary)
    require_compatible_config(config)

    test_data = None
    with suppress(ReelqaError):  # there may be no test split, or no features for it yet
        test_data = inputs.compute_fingerprint(inputs.load_split("test"))
    task = open_task(inputs.dataset, training.questions[0])
    record = plan_record(options, summary).replace(
        migrated=bool(previous and previous.record.migrated),
        model=asdict(config),
        features=inputs.get_feature_records(),
        data={each.split: inputs.compute_fingerprint(each) for each in (training, validation)},
        test_data=test_data,
        guesses=task.trivial_guesses(training.questions, validation.questions),
        versions={name: version(name) for name in ("reelqa", "torch")},
    )
    run = Run(run_directory, record)
    return PreparedRun(run, inputs, training, validation, lexicon, config)


def _build_model_config(inputs: Inputs, lexicon: Lexicon, summary: DataSummary) -> ModelConfig:
    options = inputs.options
    glove = inputs.get_glove()
    text = inputs.tokens or glove
    return ModelConfig(
        model=options.model,
        options=dict(options.model_spec.options),
        fusion=options.fusion,
        fusion_options=dict(options.fusion_spec.options),
        streams=inputs.streams,
        withheld=options.streams if options.blind else (),
        task=summary.task,
        classes=len(lexicon.answers),
        vocabulary_size=len(lexicon.words),
        text_width=text.width if text else _LEARNED_TEXT_WIDTH,
        embedded_text=inputs.tokens is not None,
        glove=glove is not None,
        word_vector_width=0 if options.word_vectors == "none" else WORD_VECTOR_WIDTH,
        joint_width=inputs.joint.width if inputs.joint else 0,
        label_smoothing=options.label_smoothing or 0.0,
    )
