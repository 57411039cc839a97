import pytest

from tests.store.helpers import DENSE, generate_rows
from tests.support import store_rows


@pytest.fixture
def store(tmp_path):
    """The feature `frames`, with no settings, and the clips a and b in one part."""
    clips = {"a": {"values": generate_rows(0)}, "b": {"values": generate_rows(1)}}
    store_rows(tmp_path / "s", "frames", DENSE, clips)
    return tmp_path / "s"
