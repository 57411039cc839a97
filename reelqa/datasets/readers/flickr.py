"""Flickr30k Entities: one question for each caption phrase that has a box."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import ClassVar
from xml.etree import ElementTree

from reelqa.datasets.file_dataset import FileDataset, FileNames
from reelqa.datasets.file_search import require_companion_file
from reelqa.datasets.question import SPLITS, Box, Question
from reelqa.datasets.text_files import read_text
from reelqa.util.errors import ReelqaError

logger = logging.getLogger(__name__)

_PHRASE = re.compile(r"\[/EN#(\d+)/(\S+) ([^\]]*)\]")
_EDGES = ("xmin", "ymin", "xmax", "ymax")


class Flickr30kEntities(FileDataset):
    files: ClassVar[FileNames] = {split: (f"{split}.txt",) for split in SPLITS}
    fixed_task = "box"
    words = "vqa"

    def read_file(self, path: Path, split: str = "") -> Iterator[Question]:
        sentences = require_companion_file(path, "Sentences")
        annotations = require_companion_file(sentences, "Annotations")
        skipped_count = 0
        for image in read_text(path, self.options.encoding).split():
            if not re.fullmatch(r"[\w-]+", image):
                raise ReelqaError(f"{path}: {image!r} is not an image id")
            boxes = self._read_boxes(annotations / f"{image}.xml")
            for suffix, entity, types, text in self._read_phrases(sentences / f"{image}.txt"):
                if entity not in boxes:
                    skipped_count += 1
                    continue
                groups = tuple(types.split("/"))
                yield Question(image + suffix, image, text, answer=boxes[entity], groups=groups)
        if skipped_count:
            logger.info(f"Skipping {skipped_count:,} phrases of {path.name} that have no box")

    def _read_phrases(self, path: Path) -> Iterator[tuple[str, str, str, str]]:
        """Yield each phrase's id suffix, entity id, entity types and text."""
        captions = filter(str.strip, read_text(path, self.options.encoding).split("\n"))
        for number, caption in enumerate(captions, 1):
            phrases = _PHRASE.findall(caption)
            if len(phrases) != caption.count("[/"):
                raise ReelqaError(f"{path}, caption {number}: a phrase is not [/EN#id/type words]")
            for index, (entity, types, text) in enumerate(phrases):
                yield f"_{number}_{index}", entity, types, text.strip()

    def _read_boxes(self, path: Path) -> dict[str, Box]:
        """Map each entity id to the union of its boxes."""
        boxes = defaultdict(list)
        try:
            root = ElementTree.fromstring(read_text(path, self.options.encoding))
            for item in root.iterfind(".//object[bndbox]"):
                left, top, right, bottom = (int(item.findtext(f"bndbox/{e}", "")) for e in _EDGES)
                for name in item.iter("name"):  # the file's coordinates are 1-based and inclusive
                    boxes[(name.text or "").strip()].append((left - 1, top - 1, right, bottom))
        except (ElementTree.ParseError, ValueError) as error:
            raise ReelqaError(f"{path} is not a valid annotation: {error}") from None
        return {entity: _merge_boxes(entity_boxes) for entity, entity_boxes in boxes.items()}


def _merge_boxes(boxes: Sequence[Box]) -> Box:
    lefts, tops, rights, bottoms = zip(*boxes, strict=True)
    return min(lefts), min(tops), max(rights), max(bottoms)
