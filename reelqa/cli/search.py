import json as json_module
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from reelqa.datasets.text_files import read_text
from reelqa.util.errors import ReelqaError
from reelqa.util.object_storage import Location

if TYPE_CHECKING:
    from reelqa.inference.moments import Moment


def main(
    store: Location,
    text: tuple[str, ...] = (),
    /,
    queries: Path | None = None,
    clip: str | None = None,
    top_k: int = 10,
    features: tuple[str, ...] = (),
    subtitles: Path | None = None,
    encoding: str = "utf-8",
    weights: str | None = None,
    json: bool = False,
    out: Path | None = None,
) -> None:
    """Find the moments of a store that match a text, in frames and in speech.

    Args:
        store: The store's directory or URL.
        text: What to look for. Quote each query; several share one scan of the store.
        queries: A file with one more query a line.
        clip: Search only this clip.
        top_k: How many moments to give for each query, up to 1,000.
        features: What to search. Default: the image-text rows and every transcript.
        subtitles: Also search a directory of subtitles, a JSON Lines file, or one clip's file.
        encoding: The text encoding of --subtitles and --queries.
        weights: Where the checkpoint that made the rows is now, if it has moved.
        json: Print each query's moments as a JSON list on one line.
        out: Draw the moments into this PNG, JPEG, PDF or SVG file.
    """
    from reelqa.inference.search import search
    from reelqa.store import open_store

    texts = list(text)
    if queries:
        texts += [line.strip() for line in read_text(queries, encoding).split("\n") if line.strip()]
    if out:
        from reelqa.workflows.figure_files import require_safe_figure
        from reelqa.workflows.show import MAX_FRAME_COUNT, draw_moments

        require_safe_figure(out, [queries, subtitles])
        if len(texts) * top_k > MAX_FRAME_COUNT:
            raise ReelqaError(
                f"--out draws at most {MAX_FRAME_COUNT} moments, got {len(texts)} x {top_k}; "
                "lower --top-k"
            )

    results = search(
        store,
        texts,
        top_k,
        clip=clip,
        features=features,
        subtitles=subtitles,
        encoding=encoding,
        weights=weights,
    )
    for query, moments in zip(texts, results, strict=True):
        if json:
            print(json_module.dumps([{**asdict(moment), "query": query} for moment in moments]))
        else:
            print(_format_moments(query, moments))
    if out:
        draw_moments(open_store(store), list(zip(texts, results, strict=True)), out)


def _format_moments(query: str, moments: Sequence["Moment"]) -> str:
    lines = [f"Query: {query}"]
    spans = [f"{moment.start_seconds:.1f} to {moment.end_seconds:.1f} s" for moment in moments]
    clip_width = max((len(moment.clip) for moment in moments), default=0)
    span_width = max(map(len, spans), default=0)
    for rank, (moment, span) in enumerate(zip(moments, spans, strict=True), 1):
        matches = ", ".join(f"{name} {score:.3f}" for name, score in moment.matches.items())
        words = f"  {moment.text!r}" if moment.text else ""
        lines.append(
            f"{rank:>4}  {moment.clip:<{clip_width}}  {span:>{span_width}}  {matches}{words}"
        )
    return "\n".join(lines if moments else [*lines, "  No match"])
