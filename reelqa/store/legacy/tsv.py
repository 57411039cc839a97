"""The bottom-up-attention TSV. Each line is one image, and so a clip of one row."""

import base64
import codecs
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from reelqa.store.feature import Feature
from reelqa.store.importer import ImportedClip, ImportOptions
from reelqa.store.legacy.common import LegacyFormat, get_export_metadata
from reelqa.util.errors import ReelqaError


def _decode_array(field: bytes, count: int) -> np.ndarray:
    data = base64.b64decode(field, validate=True)
    return np.frombuffer(data, "<f4").reshape(count, -1)


def _read_tsv(path: Path, options: ImportOptions) -> Iterator[ImportedClip]:
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            fields = line.removeprefix(codecs.BOM_UTF8).rstrip().split(b"\t")
            try:
                name, width, height, count, encoded_boxes, encoded_values = fields
                boxes = _decode_array(encoded_boxes, int(count))
                values = _decode_array(encoded_values, int(count))
            except ValueError as error:
                raise ValueError(f"line {number} is not six well-formed fields ({error})") from None
            if not name:
                raise ValueError(f"line {number} has no image id")
            rows = {"counts": np.array([len(boxes)]), "values": values, "boxes": boxes}
            metadata = [path.name, number, width.decode(), height.decode(), line.endswith(b"\r\n")]
            yield ImportedClip("regions", name.decode(), [rows], metadata)


def _write_tsv(path: Path, feature: Feature) -> None:
    if feature.settings.get("imported") != "bottom-up":
        raise ReelqaError(f"{feature.directory} records no image sizes; export tvqa-regions")
    lines = sorted((get_export_metadata(feature, clip), clip) for clip in feature.clips())
    with path.open("wb") as file:
        for (_, _, width, height, crlf), clip in lines:
            rows = feature.rows(clip)
            fields = [text.encode() for text in (clip, width, height, str(len(rows["boxes"])))]
            fields += [base64.b64encode(rows[name].tobytes()) for name in ("boxes", "values")]
            file.write(b"\t".join(fields) + (b"\r\n" if crlf else b"\n"))


BOTTOM_UP = LegacyFormat(("regions",), "ragged", _read_tsv, _write_tsv)
