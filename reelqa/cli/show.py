from pathlib import Path

from reelqa.util.object_storage import Location


def main(
    store: Location,
    clip: str,
    /,
    out: Path,
    count: int = 12,
    span: tuple[float, float] | None = None,
    subtitles: Path | None = None,
    video: Location | None = None,
    encoding: str = "utf-8",
) -> None:
    """Draw a contact sheet of a clip's stored rows, with boxes, concepts and subtitles.

    Args:
        store: The store's directory or URL.
        clip: The clip's name in the store.
        out: A PNG, JPEG, PDF or SVG file. Only an earlier sheet is ever replaced.
        count: How many rows to show, up to 96.
        span: The start and end, in seconds, of the part to show.
        subtitles: An SRT, WebVTT or ASS file.
        video: Where the clip is now, if it has moved.
        encoding: The text encoding of --subtitles.
    """
    from reelqa.store import open_store
    from reelqa.workflows.show import show

    show(
        open_store(store),
        clip,
        out,
        count=count,
        span=span,
        subtitles=subtitles,
        video=video,
        encoding=encoding,
    )
    print(f"Wrote {out}")
