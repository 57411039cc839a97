"""A synthetic dataset in TVQA's layout, in which only the question's span has the answer.

A clip has five segments. Each shows one coloured shape while a speaker names one object. All of a
question's choices occur in its clip, so a model that reads the wrong segment performs at chance.
"""

import itertools
import json
import math
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import av
import pysubs2
from PIL import Image, ImageDraw

from reelqa.datasets.readers.tvqa import TVQA
from reelqa.util.files import atomic_write

FRAME_GROUP = "frames questions"
SUBTITLE_GROUP = "subtitle questions"
COLOURS = {
    "red": (220, 30, 30),
    "green": (30, 170, 50),
    "blue": (30, 60, 230),
    "yellow": (245, 225, 40),
    "white": (250, 250, 250),
}
SHAPES = ("circle", "square", "triangle", "star", "cross")
_ITEMS = ("keys", "hat", "ladder", "wallet", "guitar", "umbrella", "camera", "ticket")
_SPEAKERS = ("Mara", "Theo", "Ines", "Ravi")
_OPENINGS = ("What is the matter?", "You look worried.", "Is something wrong?")
_LINES = ("I lost my {}.", "My {} went missing.", "I cannot find the {}.")
_SEGMENT_SECONDS = 3
_FPS = 12
_SIZE = (256, 144)


@dataclass(frozen=True)
class _Segment:
    colour: str
    shape: str
    item: str
    speaker: str


def write_dataset(directory: Path, clip_counts: Mapping[str, int], seed: int = 0) -> None:
    """Write `clips/` and `annotations/` in `directory`. Existing clips are not rendered again."""
    annotations = directory / "annotations"
    question_ids = itertools.count(1)
    for split, count in clip_counts.items():
        lines = []
        for number in range(count):
            name = f"{split}_clip_{number:03}"
            rng = random.Random(f"{seed} {name}")
            pools = list(COLOURS), SHAPES, _ITEMS
            drawn = zip(*(rng.sample(pool, 5) for pool in pools), strict=True)
            segments = [_Segment(c, s, item, rng.choice(_SPEAKERS)) for c, s, item in drawn]
            with atomic_write(annotations / "tvqa_subtitles" / f"{name}.srt") as file:
                _create_subtitles(segments, rng).save(str(file))
            for question in _create_questions(segments, rng):
                lines.append(json.dumps({"qid": next(question_ids), "vid_name": name, **question}))
            if not (clip := directory / "clips" / f"{name}.mp4").exists():
                with atomic_write(clip) as file:
                    _render_clip(segments, rng, file)
        with atomic_write(annotations / TVQA.files[split][0]) as file:
            file.write_text("\n".join(lines))


def _create_subtitles(segments: list[_Segment], rng: random.Random) -> pysubs2.SSAFile:
    file = pysubs2.SSAFile()
    for index, segment in enumerate(segments):
        start = 1000 * _SEGMENT_SECONDS * index
        line = rng.choice(_LINES).format(segment.item)
        file.append(pysubs2.SSAEvent(start + 200, start + 1200, rng.choice(_OPENINGS)))
        file.append(pysubs2.SSAEvent(start + 1400, start + 2800, f"({segment.speaker}:){line}"))
    return file


def _create_questions(segments: list[_Segment], rng: random.Random) -> Iterator[dict[str, Any]]:
    for index, segment in enumerate(segments):
        start = _SEGMENT_SECONDS * index
        for group, text, attribute in (
            (FRAME_GROUP, "What colour is the shape?", "colour"),
            (FRAME_GROUP, "Which shape is on screen?", "shape"),
            (SUBTITLE_GROUP, f"What has {segment.speaker} lost?", "item"),
            (SUBTITLE_GROUP, "What is missing?", "item"),
        ):
            choices = rng.sample([getattr(other, attribute) for other in segments], 5)
            yield {
                "q": text,
                **{f"a{choice_index}": choice for choice_index, choice in enumerate(choices)},
                "answer_idx": choices.index(getattr(segment, attribute)),
                "ts": f"{start + 1.1}-{start + 1.9}",  # with its margins, just inside the segment
                "show_name": group,
            }


def draw_shape(
    canvas: ImageDraw.ImageDraw, shape: str, colour: str, x: float, y: float, radius: float
) -> None:
    fill = COLOURS[colour]
    if shape == "circle":
        canvas.circle((x, y), radius, fill)
    elif shape == "cross":
        for half_width, half_height in ((radius, radius / 4), (radius / 4, radius)):
            canvas.rectangle(
                (x - half_width, y - half_height, x + half_width, y + half_height), fill
            )
    elif shape == "star":
        points = [(radius * (0.4 if i % 2 else 1), math.pi * i / 5) for i in range(10)]
        canvas.polygon([(x + r * math.sin(a), y - r * math.cos(a)) for r, a in points], fill)
    else:
        canvas.regular_polygon((x, y, radius), 4 if shape == "square" else 3, fill=fill)


def _render_clip(segments: list[_Segment], rng: random.Random, path: Path) -> None:
    width, height = _SIZE
    frame_count = _SEGMENT_SECONDS * _FPS
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", _FPS, {"preset": "veryfast"})
        stream.codec_context.width, stream.codec_context.height = _SIZE
        for segment in segments:
            grey = rng.randint(30, 90)
            radius = rng.uniform(0.33, 0.45) * height
            first, last = (rng.uniform(radius, width - radius) for _ in range(2))
            y = rng.uniform(radius, height - radius)
            for step in range(frame_count):
                image = Image.new("RGB", _SIZE, (grey, grey, grey))
                x = first + (last - first) * step / frame_count
                draw_shape(ImageDraw.Draw(image), segment.shape, segment.colour, x, y, radius)
                container.mux(stream.encode(av.VideoFrame.from_image(image)))
        container.mux(stream.encode())
