"""Save a figure without overwriting anything except a figure that reelqa wrote."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from reelqa.decode.frame_directories import find_numbered_images
from reelqa.util.errors import ReelqaError
from reelqa.util.object_storage import Location
from reelqa.util.outputs import require_safe_output, write_output_file

_SIGNATURE = "Drawn by reelqa"
_SAVE_OPTIONS: dict[str, dict[str, Any]] = {
    "png": {"metadata": {"Software": _SIGNATURE}},
    "jpg": {"pil_kwargs": {"comment": _SIGNATURE}},
    "jpeg": {"pil_kwargs": {"comment": _SIGNATURE}},
    "pdf": {"metadata": {"Creator": _SIGNATURE}},
    "svg": {"metadata": {"Creator": _SIGNATURE}},
}
_SIGNATURE_SEARCH_BYTES = 64 * 1024


def require_safe_figure(out: Path, inputs: Sequence[Location | None]) -> None:
    """Raise unless `out` has a supported format and is new or a figure that reelqa wrote."""
    local_inputs = _select_local_paths(inputs)
    require_safe_output(out, inputs=local_inputs, is_previous_output=_has_signature)
    if _get_format(out) not in _SAVE_OPTIONS:
        raise ReelqaError(f"will not write {out}: the format must be PNG, JPEG, PDF or SVG")
    directories = [path.resolve() for path in local_inputs if path.is_dir()]
    if find_numbered_images([out.name]) and out.parent.resolve() in directories:
        raise ReelqaError(f"will not write {out}: it would become one of the clip's frames")


def save_figure(figure: Figure, out: Path, inputs: Sequence[Location | None]) -> None:
    require_safe_figure(out, inputs)
    file_format = _get_format(out)
    try:
        with write_output_file(
            out, inputs=_select_local_paths(inputs), is_previous_output=_has_signature
        ) as temporary:
            figure.savefig(temporary, dpi=110, format=file_format, **_SAVE_OPTIONS[file_format])
    except (OSError, ValueError) as error:
        raise ReelqaError(f"cannot write {out}: {error}") from error


def _select_local_paths(inputs: Sequence[Location | None]) -> list[Path]:
    return [path for path in inputs if isinstance(path, Path)]


def _get_format(out: Path) -> str:
    return out.suffix[1:].lower() or "png"


def _has_signature(path: Path) -> bool:
    """PDF stores its metadata at the end of the file, and the other formats at the start."""
    with path.open("rb") as file:
        head = file.read(_SIGNATURE_SEARCH_BYTES)
        file.seek(max(0, path.stat().st_size - _SIGNATURE_SEARCH_BYTES))
        return _SIGNATURE.encode() in head + file.read(_SIGNATURE_SEARCH_BYTES)
