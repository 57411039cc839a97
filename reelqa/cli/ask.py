import json as json_module
import logging
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from reelqa.datasets.records import read_text
from reelqa.runs.zero_shot_options import AnswerOptions, ServerOptions
from reelqa.util.component_options import parse_string_pairs
from reelqa.util.errors import ReelqaError
from reelqa.util.object_storage import Location

if TYPE_CHECKING:
    from reelqa.inference.base import Prediction

logger = logging.getLogger(__name__)


class _Query(NamedTuple):
    question: str
    choices: Sequence[str]


def main(
    run: str,
    video: Location,
    question: str | None = None,
    /,
    choices: tuple[str, ...] = (),
    questions: Path | None = None,
    span: tuple[float, float] | None = None,
    store: Location | None = None,
    subtitles: Path | None = None,
    transcribe: bool = False,
    encoding: str = "utf-8",
    boxes: tuple[tuple[float, float, float, float], ...] = (),
    out: Path | None = None,
    weights: tuple[str, ...] = (),
    trust_code: bool = False,
    code: tuple[str, ...] = (),
    json: bool = False,
    *,
    pretrained: AnswerOptions,
    server: ServerOptions,
) -> bool:
    """Ask a pretrained model, or a run, about a raw clip or image.

    Args:
        run: A run's directory, or a pretrained model's Hugging Face name or directory. With
            --base-url, the server's name for the model.
        video: A video, an animation, a directory of frames or an image, or the URL of one.
        question: Without one, and without --questions, type questions one after another.
        choices: The answers to choose among. Without them, the question is open.
        questions: A file with one question a line, as QUESTION or QUESTION | CHOICE | CHOICE.
        span: The start and end, in seconds, of the part that the questions are about.
        store: Where --frame-selection reads the clip's image-text rows, and keeps new ones.
        subtitles: An SRT, WebVTT or ASS file.
        transcribe: Give a pretrained model a transcript of the speech, made by Whisper.
        encoding: The text encoding of --subtitles and --questions.
        boxes: For grounding, the proposals: x1 y1 x2 y2, one after another.
        out: For an image, draw the attention maps or the chosen box into this file.
        weights: Where a run's checkpoints are now, if they have moved, such as frames=resnet.pth.
            With --frame-selection and no stored rows, frames=MODEL replaces SigLIP.
        trust_code: Run the code from outside reelqa that the run or its features name.
        code: Where that code is now, such as fusion=gated.py:Gated, or FEATURE=FILE.py:Class.
        json: Print each answer as a line of JSON.
    """
    queries = [] if question is None else [_Query(question, choices)]
    if questions:
        queries += _read_questions(questions, encoding, choices)
    if out:
        _require_drawable(out, video, len(queries), [Path(run), subtitles, questions])

    from reelqa.workflows.ask import asking

    with asking(
        run,
        video,
        span=span,
        subtitles=subtitles,
        transcribe=transcribe,
        encoding=encoding,
        options=pretrained,
        server=server,
        store=store,
        boxes=boxes,
        weights=parse_string_pairs(weights, "--weights", "FEATURE=PATH"),
        trust_code=trust_code,
        code=parse_string_pairs(code, "--code", "NAME=FILE.py:Class"),
    ) as session:

        def print_answer(query: _Query, answer: "Prediction") -> None:
            if json:
                print(
                    json_module.dumps({"question": query.question, **answer.to_json()}), flush=True
                )
            elif len(queries) > 1:
                print(f"Question: {query.question}\n{answer}\n", flush=True)
            else:
                print(answer, flush=True)
            if out:
                from reelqa.workflows.show import draw_answer

                draw_answer(video, query.question, answer, out)

        if not queries:
            return _answer_interactively(lambda q: print_answer(q, session.ask(*q)), choices)
        for query in queries:
            session.check(*query)
        batch_size = server.concurrency if server.base_url else 1
        for start in range(0, len(queries), batch_size):
            batch = queries[start : start + batch_size]
            for query, answer in zip(batch, session.ask_all(batch), strict=True):
                print_answer(query, answer)
    return False


def _answer_interactively(print_answer: Callable[[_Query], None], choices: Sequence[str]) -> bool:
    """Answer typed questions until the input ends. Return whether any was invalid."""
    has_errors = False
    for line in _iter_input_lines():
        try:
            print_answer(_parse_query(line, choices))
        except ReelqaError as error:  # keep the model loaded after an invalid question
            logger.error("error: %s", error)
            has_errors = True
    return has_errors


def _iter_input_lines() -> Iterator[str]:
    if sys.stdin.isatty():
        logger.info("Type QUESTION or QUESTION | CHOICE | CHOICE, one a line. Ctrl-D ends.")
    for line in sys.stdin:
        if line.strip():
            yield line.removeprefix("\N{BYTE ORDER MARK}")


def _read_questions(path: Path, encoding: str, choices: Sequence[str]) -> list[_Query]:
    lines = [line for line in read_text(path, encoding).split("\n") if line.strip()]
    if not lines:
        raise ReelqaError(f"{path} holds no questions")
    return [_parse_query(line, choices) for line in lines]


def _parse_query(line: str, default_choices: Sequence[str]) -> _Query:
    question, *line_choices = map(str.strip, line.split("|"))
    return _Query(question, line_choices or default_choices)


def _require_drawable(
    out: Path, video: Location, count: int, inputs: Sequence[Path | None]
) -> None:
    from reelqa.decode.images import is_image
    from reelqa.workflows.figure_files import require_safe_figure

    require_safe_figure(out, [video, *inputs])
    if count != 1:
        raise ReelqaError("--out draws one answer, so it takes one question")
    if not is_image(video.name):
        raise ReelqaError(f"--out draws on an image, and {video} is not one")
