"""Draw a contact sheet of a clip's stored rows or of search results, or an answer on its image."""

import logging
import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import matplotlib as mpl
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle
from PIL import Image

from reelqa.datasets.subtitles import Cue, read_cues
from reelqa.decode import Sampling
from reelqa.decode.clip_path import ClipPath, to_clip_path
from reelqa.decode.frame_directories import build_sequence_patterns, list_frames
from reelqa.decode.images import read_image
from reelqa.extract.clips import has_source_changed
from reelqa.store import Feature, Store
from reelqa.store.catalog import Entry
from reelqa.store.clip_aliases import find_clip_aliases
from reelqa.util.errors import ClipError, ReelqaError, require_positive
from reelqa.util.object_storage import Location
from reelqa.util.process_resources import get_core_count
from reelqa.workflows.figure_files import require_safe_figure, save_figure

if TYPE_CHECKING:
    from reelqa.inference import Prediction
    from reelqa.inference.moments import Moment

logger = logging.getLogger(__name__)

_STYLE: Any = {"text.parse_math": False, "font.size": 9}  # captions may contain $
_MAX_COLUMNS = 4
MAX_FRAME_COUNT = 96
_MAX_BOXES = 6
_THUMBNAIL_PIXELS = 640
_TEXT_COLOUR, _SUBTITLE_COLOUR = "#1c2530", "#1d5fa8"


@dataclass(frozen=True)
class _ClipFeatures:
    """A clip's features that share one sampling rule and one content hash."""

    clip: str
    main: Feature
    regions: Feature | None
    concepts: Feature | None
    transcript: Feature | None


class Thumbnail(NamedTuple):
    image: Image.Image
    width: int
    """Of the source frame, which is the coordinate system of boxes."""
    height: int


def show(
    store: Store,
    clip: str,
    out: Path,
    *,
    count: int = 12,
    span: tuple[float, float] | None = None,
    subtitles: Path | None = None,
    video: Location | None = None,
    encoding: str = "utf-8",
) -> None:
    """Draw `count` evenly spaced rows. `video` is the clip's current path, if it has moved."""
    require_positive(count=count)
    stored = _find_clip_features(store, clip)
    source = to_clip_path(video or stored.main.entry(stored.clip).path)
    inputs = [source, subtitles]
    require_safe_figure(out, inputs)
    start, stop = stored.main.rows_between(stored.clip, *(span or (None, None)))
    if start == stop:
        raise ReelqaError(f"{stored.clip} has no rows in the span {span}")
    count = min(count, MAX_FRAME_COUNT, stop - start)
    rows = np.linspace(start, stop - 1, count).round().astype(int).tolist()
    cues = []
    if subtitles:
        cues = read_cues(subtitles, encoding)
    elif stored.transcript:
        cues = [Cue(*cue) for cue in stored.transcript.cues(stored.clip)]
    thumbnails = load_thumbnails(stored.main, stored.clip, rows, source)
    with mpl.rc_context(_STYLE):
        figure = _draw_sheet(stored, dict(zip(rows, thumbnails, strict=True)), cues)
        save_figure(figure, out, inputs)


def _find_clip_features(store: Store, clip: str) -> _ClipFeatures:
    features = [store[name] for name in store.features()]
    sampled = [f for f in features if "sampling" in f.settings and not f.layout.intervals]
    candidates = [feature for feature in sampled if clip in feature]
    candidates = candidates or [f for f in sampled if find_clip_aliases(clip, f.catalog.entries)]
    if not candidates:
        raise ReelqaError(f"{store.path} has no extracted frames of a clip named {clip!r}")
    main = max(candidates, key=lambda feature: feature.layout.kind != "dense")
    clip = main.stored_name(clip)
    content = main.entry(clip).content
    same_file = [f for f in features if clip in f and f.entry(clip).content == content]
    by_kind = {
        feature.layout.kind: feature
        for feature in same_file
        if feature in sampled and feature.settings["sampling"] == main.settings["sampling"]
    }
    regions = by_kind.get("ragged")
    if regions and "boxes" not in regions.layout.columns:
        regions = None
    transcript = next((feature for feature in same_file if feature.layout.intervals), None)
    return _ClipFeatures(clip, main, regions, by_kind.get("strings"), transcript)


def load_thumbnails(
    feature: Feature, clip: str, rows: Sequence[int], source: ClipPath
) -> list[Thumbnail]:
    """Decode the frame of each row from `source`, which must match the stored content hash."""
    frame_times = feature.times(clip)[list(rows)].tolist()
    try:
        thumbnails = _decode_thumbnails(feature, clip, frame_times, source)
    except ClipError as error:
        raise ReelqaError(f"{source}: {error}; pass the clip's file with --video") from error
    if len(thumbnails) < len(rows):
        raise ReelqaError(f"{source} is shorter than its stored rows; extract it with --recompute")
    return thumbnails


def _decode_thumbnails(
    feature: Feature, clip: str, frame_times: Sequence[float], source: ClipPath
) -> list[Thumbnail]:
    entry = feature.entry(clip)
    thumbnails = []
    sampling = Sampling(
        "at",
        times=tuple(frame_times),
        folder_fps=feature.settings.get("sampling", {}).get("folder_fps", Sampling.folder_fps),
        folder_pattern=_find_source_pattern(source, entry),
        folder_numbering="any",
    )
    on_damage = (lambda cause: None) if entry.note else None
    frames = sampling.read_timed_frames(source, threads=get_core_count(), on_damage=on_damage)
    for frame, times in frames:
        if times:
            image = Image.fromarray(frame.rgb())
            width, height = image.size
            image.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
            thumbnails += [Thumbnail(image, width, height)] * len(times)
    return thumbnails


def _find_source_pattern(source: ClipPath, entry: Entry) -> str:
    """Return the frame pattern with which `source` matches the content hash in `entry`."""
    patterns = ["*"]
    if source.is_dir():
        patterns += build_sequence_patterns(list_frames(source))
    for pattern in patterns:
        if not has_source_changed(entry.source, str(source), pattern):
            return pattern
    raise ClipError("it is not the file that the rows came from")


def _draw_sheet(
    stored: _ClipFeatures, thumbnails: dict[int, Thumbnail], cues: Sequence[Cue]
) -> Figure:
    rows = list(thumbnails)
    times = stored.main.times(stored.clip)
    column_count = min(_MAX_COLUMNS, len(rows))
    line_count = math.ceil(len(rows) / column_count)
    first = thumbnails[rows[0]]
    image_inches = 3.4 * min(first.height / first.width, 1.4)
    caption_inches = 0.35 * (1 + bool(stored.concepts) + bool(cues))
    inches = (max(7, 3.5 * column_count), line_count * (image_inches + caption_inches) + 1.3)
    figure = Figure(figsize=inches, layout="constrained")
    title = f"{stored.clip}: {len(rows)} of {len(times):,} rows"
    if stored.main.entry(stored.clip).note:
        title += ", up to its damage"
    figure.suptitle(title, x=0.005, ha="left", size=13, weight="bold")
    grid = figure.add_gridspec(
        line_count + 1, column_count, height_ratios=[0.45, *[image_inches] * line_count]
    )
    _draw_timeline(figure.add_subplot(grid[0, :]), times[rows], cues)
    for index, (row, thumbnail) in enumerate(thumbnails.items()):
        axes = figure.add_subplot(grid[1 + index // column_count, index % column_count])
        axes.imshow(thumbnail.image, extent=(0, thumbnail.width, thumbnail.height, 0))
        axes.set_title(f"{times[row]:.2f} s, row {row}", loc="left", size=9, pad=3)
        axes.set_axis_off()
        if stored.regions:
            _draw_regions(axes, stored.regions, stored.clip, row)
        concepts = stored.concepts.values(stored.clip, row, row + 1)[0] if stored.concepts else ""
        subtitle = " ".join(c.text for c in cues if c.start_seconds <= times[row] < c.end_seconds)
        _draw_captions(axes, ", ".join(dict.fromkeys(concepts.split(", "))), subtitle)
    return figure


def draw_moments(
    store: Store, results: Sequence[tuple[str, Sequence["Moment"]]], out: Path
) -> None:
    """Draw the best frame of each moment, under its query. `results` pairs the two."""
    moment_counts = [max(1, len(moments)) for _, moments in results]
    column_count = min(_MAX_COLUMNS, max(moment_counts))
    section_inches = [2.9 * math.ceil(count / column_count) + 0.4 for count in moment_counts]
    with mpl.rc_context(_STYLE):
        inches = (max(7, 3.5 * column_count), sum(section_inches))
        figure = Figure(figsize=inches, layout="constrained")
        sections = figure.subfigures(len(results), squeeze=False, height_ratios=section_inches)
        for (query, moments), section in zip(results, sections[:, 0], strict=True):
            title = textwrap.shorten(query if moments else f"No match: {query}", 35 * column_count)
            section.suptitle(title, x=0.005, ha="left", size=13, weight="bold")
            line_count = math.ceil(len(moments) / column_count)
            for rank, moment in enumerate(moments, 1):
                axes = section.add_subplot(line_count, column_count, rank)
                _draw_moment(axes, store, rank, moment)
        save_figure(figure, out, [])


def _draw_moment(axes: Axes, store: Store, rank: int, moment: "Moment") -> None:
    span = f"{moment.start_seconds:.1f} to {moment.end_seconds:.1f} s"
    axes.set_title(f"{rank}. {moment.clip[-30:]}, {span}", loc="left", size=9, pad=3)
    axes.set_axis_off()
    try:
        axes.imshow(_load_moment_image(store, moment))
    except ClipError as error:
        logger.warning("The sheet has no frame of %s: %s", moment.clip, error)
        axes.text(0.5, 0.5, "no frame", ha="center", color=_TEXT_COLOUR)
    matches = ", ".join(f"{name} {score:.3f}" for name, score in moment.matches.items())
    _draw_captions(axes, matches, moment.text)


def _load_moment_image(store: Store, moment: "Moment") -> Image.Image:
    """Decode it from the file of a feature that matched, or else of any other."""
    for name in sorted(store.features(), key=lambda name: name not in moment.matches):
        feature = store[name]
        if feature.layout.timed and moment.clip in feature and feature.entry(moment.clip).path:
            source = to_clip_path(feature.entry(moment.clip).path)
            for thumbnail in _decode_thumbnails(
                feature, moment.clip, [moment.peak_seconds], source
            ):
                return thumbnail.image
    raise ClipError(f"{store.path} records no file that lasts {moment.peak_seconds:g} s")


def draw_answer(image: Location, question: str, answer: "Prediction", out: Path) -> None:
    """Draw the image with the predicted box, or next to each of its attention maps."""
    rgb = read_image(to_clip_path(image))
    height, width = rgb.shape[:2]
    extent = (0, width, height, 0)
    panel_count = 1 + len(answer.attention)
    is_box = isinstance(answer.answer, tuple)
    title = question if is_box else f"{question}  {answer.answer}"
    inches = (4 * panel_count, 4 * min(height / width, 2) + 0.7)
    with mpl.rc_context(_STYLE):
        figure = Figure(figsize=inches, layout="constrained")
        figure.suptitle(textwrap.fill(title, 45 * panel_count), size=11)
        for glimpse, axes in enumerate(figure.subplots(1, panel_count, squeeze=False)[0]):
            axes.imshow(rgb, extent=extent)
            axes.set_axis_off()
            if glimpse:
                weights = np.array(answer.attention[glimpse - 1])
                axes.imshow(
                    weights, "inferno", vmin=0, alpha=0.6, extent=extent, interpolation="bicubic"
                )
                axes.set_title(f"glimpse {glimpse}", size=9)
            elif is_box:
                _draw_box(axes, answer.answer, f"{answer.probabilities[0]:.0%}", "C3")
        save_figure(figure, out, [image])


def _draw_timeline(axes: Axes, row_times: np.ndarray, cues: Sequence[Cue]) -> None:
    bars = [(cue.start_seconds, cue.end_seconds - cue.start_seconds) for cue in cues]
    axes.broken_barh(bars, (0.08, 0.35), color=_SUBTITLE_COLOUR, alpha=0.55, edgecolor="white")
    axes.plot(
        row_times, [0.72] * len(row_times), "v", color=_TEXT_COLOUR, markersize=6, clip_on=False
    )
    axes.set(xlim=(row_times[0], max(row_times[-1], row_times[0] + 1)), ylim=(0, 1))
    if cues:
        axes.set_yticks([0.25, 0.72], ["subtitles", "shown"])
    else:
        axes.set_yticks([0.72], ["shown"])
    axes.xaxis.set_major_formatter("{x:g} s")
    axes.spines[["top", "left", "right"]].set_visible(False)
    axes.tick_params(axis="y", length=0, pad=8)


def _draw_box(axes: Axes, box: Sequence[float], label: str, colour: str) -> None:
    left, top, right, bottom = box
    axes.add_patch(
        Rectangle((left, top), right - left, bottom - top, fill=False, color=colour, linewidth=1.4)
    )
    background = {"facecolor": colour, "edgecolor": "none", "pad": 1.2}
    axes.text(left, top, label, color="white", size=7, va="top", bbox=background, clip_on=True)


def _draw_regions(axes: Axes, regions: Feature, clip: str, row: int) -> None:
    names = regions.settings["options"].get("objects")
    items = regions.rows(clip, row, row + 1, regions.layout.columns.keys() - {"values"})
    for rank, box in reversed(list(enumerate(items["boxes"][:_MAX_BOXES].tolist()))):
        class_index = int(items["classes"][rank]) if names else rank
        label = f"{names[class_index]} {items['scores'][rank]:.2f}" if names else ""
        _draw_box(axes, box, label, f"C{class_index % 10}")


def _draw_captions(axes: Axes, concepts: str, subtitle: str) -> None:
    offset_points = 4
    for text, colour, style in (
        (concepts, _TEXT_COLOUR, "normal"),
        (subtitle, _SUBTITLE_COLOUR, "italic"),
    ):
        lines = textwrap.wrap(text, 54, max_lines=2, placeholder=" ...")
        if lines:
            anchor: Any = {"xycoords": "axes fraction", "textcoords": "offset points", "va": "top"}
            font: Any = {"size": 8, "color": colour, "style": style}
            axes.annotate("\n".join(lines), (0, 0), (0, -offset_points), **anchor, **font)
            offset_points += 11 * len(lines)
