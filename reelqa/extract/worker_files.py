"""Find a network's files on a worker, which may have no path in common with the client."""

import logging
from pathlib import Path

from reelqa.cluster import make_inaccessible_path_error
from reelqa.cluster.client_files import copy_client_files, has_files, is_remote_worker
from reelqa.decode.clip_path import to_clip_path
from reelqa.features.weights import Weights, download_again
from reelqa.util.errors import ReelqaError

logger = logging.getLogger(__name__)


def require_visible_path(path: str) -> None:
    """Raise if this process, which may be on another machine, cannot see `path`."""
    if not to_clip_path(path).exists():
        raise make_inaccessible_path_error(path)


def localize_weights(weights: Weights) -> Weights:
    """Return `weights` with a path at which this process has the client's files.

    A remote worker tries the same path, then the name and revision, and last the client's copy.
    """
    checksums = weights.file_checksums
    if not (checksums and is_remote_worker()):
        require_visible_path(weights.path)
        return weights
    if has_files(weights.directory, checksums):
        return weights
    try:
        downloaded = download_again(weights)
    except ReelqaError as error:  # a cluster's network often has no route to the hub
        logger.info("Copying %s from the client: %s", weights.source, error)
        downloaded = None
    if downloaded and has_files(downloaded.directory, checksums):
        return downloaded
    return weights.relocate(copy_client_files(weights.directory, checksums))


def localize_file(path: str, sha256: str | None) -> str:
    """Return a path at which this process has the client's file. A directory has no `sha256`."""
    if not (sha256 and is_remote_worker()):
        require_visible_path(path)
        return path
    file = Path(path)
    checksums = {file.name: sha256}
    if has_files(file.parent, checksums):
        return path
    return str(copy_client_files(file.parent, checksums) / file.name)
