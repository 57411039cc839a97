"""sweep.json, which lists a sweep's runs by directory name."""

from pathlib import Path
from typing import Any

from pydantic import BaseModel, TypeAdapter, ValidationError

from reelqa.runs.run import SWEEP
from reelqa.util.errors import ReelqaError
from reelqa.util.files import write_json


class ManifestEntry(BaseModel):
    options: dict[str, Any]
    """As the grid gave them, without defaults resolved."""
    picks_rate: bool = False
    """Whether its learning rate is one of several, of which a report shows the best."""
    failure: str | None = None
    traceback: str = ""


_MANIFEST = TypeAdapter(dict[str, ManifestEntry])


def read_manifest(sweep_directory: Path) -> dict[str, ManifestEntry]:
    try:
        return _MANIFEST.validate_json((sweep_directory / SWEEP).read_bytes())
    except ValidationError as error:
        cause = error.errors()[0]["msg"]
        raise ReelqaError(f"{sweep_directory / SWEEP} is not a list of runs: {cause}") from error


def write_manifest(sweep_directory: Path, entries: dict[str, ManifestEntry]) -> None:
    write_json(sweep_directory / SWEEP, _MANIFEST.dump_python(entries), indent=1)
