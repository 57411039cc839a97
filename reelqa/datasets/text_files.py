"""Read a file, gzipped or not, as bytes, text or JSON."""

import gzip
import json
import zlib
from pathlib import Path
from typing import Any

from reelqa.util.errors import ReelqaError


def get_suffix(name: str) -> str:
    """Return the suffix in lower case, ignoring a final .gz."""
    _, dot, extension = name.lower().removesuffix(".gz").rpartition(".")
    return dot + extension if dot else ""


def get_stem(path: Path) -> str:
    """Return the name in lower case, without any suffix."""
    return path.name.lower().partition(".")[0]


def require_symlink_target(path: Path) -> None:
    if path.is_symlink() and not path.exists():
        raise ReelqaError(f"{path} is a link to {path.readlink()}, which does not exist")


def read_bytes(path: Path) -> bytes:
    try:
        content = path.read_bytes()
        return gzip.decompress(content) if path.name.lower().endswith(".gz") else content
    except (OSError, EOFError, zlib.error) as error:
        require_symlink_target(path)
        cause = getattr(error, "strerror", None) or error
        raise ReelqaError(f"cannot read {path}: {cause}") from None


def read_text(path: Path, encoding: str | None = None) -> str:
    """Decode and normalize newlines. `encoding` is None for a command without --encoding."""
    codec = encoding or "utf-8"
    content = read_bytes(path)
    try:
        text = content.decode(codec)
    except UnicodeDecodeError as error:
        prefix = content[: error.start].decode(codec, errors="replace")
        raise _create_encoding_error(path, prefix, encoding, error.reason) from None
    if "\0" in text:
        raise _create_encoding_error(
            path, text.partition("\0")[0], encoding, "it contains null bytes"
        )
    return _normalize_newlines(text.removeprefix("\N{BYTE ORDER MARK}"))


def _normalize_newlines(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n") if "\r" in text else text


def _create_encoding_error(
    path: Path, prefix: str, encoding: str | None, cause: str
) -> ReelqaError:
    line = _normalize_newlines(prefix).count("\n") + 1
    remedy = "save it as UTF-8"
    if encoding:
        remedy += ", or name its encoding, such as --encoding cp1252 or --encoding utf-16"
    expected = (encoding or "utf-8").upper()
    return ReelqaError(f"{path}, line {line}: not {expected} text ({cause}); {remedy}")


def read_json(path: Path, encoding: str | None = None) -> Any:
    return parse_json(read_text(path, encoding), path)


def parse_json(text: str, path: Path, first_line: int = 1) -> Any:
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ReelqaError(f"{path}, line {line}: not valid JSON ({error.msg})") from None
    except (RecursionError, ValueError) as error:
        raise ReelqaError(f"{path}, line {first_line}: not usable JSON ({error})") from None
