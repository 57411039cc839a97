import errno
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from reelqa import ReelqaError
from reelqa.util.errors import LockHeldError
from reelqa.util.files import acquire_lock, atomic_write, write_json


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def test_the_next_write_removes_what_a_killed_one_left(tmp_path):
    code = (
        "import os, pathlib, sys\n"
        "from reelqa.util.files import atomic_write\n"
        "with atomic_write(pathlib.Path(sys.argv[1])) as temporary:\n"
        "    temporary.write_text('half')\n"
        "    os.kill(os.getpid(), 9)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "killed.json"])
    assert len(list_names(tmp_path)) == 1
    write_json(tmp_path / "other.json", {})
    assert list_names(tmp_path) == ["other.json"]


def test_concurrent_writers_share_a_directory(tmp_path):
    with atomic_write(tmp_path / "slow") as temporary, ThreadPoolExecutor(4) as threads:
        temporary.write_text("whole")
        list(threads.map(lambda number: write_json(tmp_path / "quick", number), range(100)))
    assert list_names(tmp_path) == ["quick", "slow"]
    assert (tmp_path / "slow").read_text() == "whole"


def test_full_disk_keeps_the_old_file(tmp_path):
    write_json(tmp_path / "run.json", 1)
    with pytest.raises(OSError, match=r"No space.*run\.json"), atomic_write(tmp_path / "run.json"):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    assert list_names(tmp_path) == ["run.json"]
    assert (tmp_path / "run.json").read_text() == "1"


def test_a_lock_has_one_holder(tmp_path):
    lock = tmp_path / "lock"
    with acquire_lock(lock, "it"), pytest.raises(LockHeldError), acquire_lock(lock, "it"):
        pass
    with acquire_lock(lock, "it"):
        pass


def test_mount_without_locks_needs_an_override(tmp_path, monkeypatch):
    def raise_enosys(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    monkeypatch.setattr("fcntl.flock", raise_enosys)
    with pytest.raises(ReelqaError, match="REELQA_NO_LOCKS"), acquire_lock(tmp_path / "lock", "it"):
        pass
    monkeypatch.setenv("REELQA_NO_LOCKS", "1")
    with acquire_lock(tmp_path / "lock", "it"), atomic_write(tmp_path / "slow") as temporary:
        temporary.write_text("whole")
        write_json(tmp_path / "quick", 1)
    assert list_names(tmp_path) == ["lock", "quick", "slow"]
