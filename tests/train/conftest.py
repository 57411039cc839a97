import pytest

from tests.inference.conftest import chat_model  # noqa: F401
from tests.train.custom_tables import create_custom_options


@pytest.fixture
def custom(tmp_path):
    return create_custom_options(tmp_path)
