import logging
import sys

import pytest

from reelqa.cli import run
from reelqa.util.console import package_logger
from tests.support import start_python

logger = logging.getLogger("reelqa.example")


@pytest.fixture
def root_handler(capsys):
    """What `logging.basicConfig` installs."""

    def install():
        handler = logging.StreamHandler(sys.stderr)
        handler.setFormatter(logging.Formatter("application: %(message)s"))
        logging.root.addHandler(handler)

    original_handlers = logging.root.handlers[:]
    yield install
    logging.root.handlers[:] = original_handlers


def test_command_prints_the_bare_message(root_handler, capsys):
    def command() -> None:
        root_handler()
        logger.info("100% of [bold]clips")

    run(command, [])
    assert capsys.readouterr().err == "100% of [bold]clips\n"


def test_application_handler_replaces_the_console(root_handler, capsys):
    root_handler()
    logger.info("stored")
    assert capsys.readouterr().err == "application: stored\n"


def test_application_sets_the_level(caplog, capsys):
    with caplog.at_level(logging.WARNING, package_logger.name):
        logger.info("stored")
        logger.warning("skipped")
    assert capsys.readouterr().err == "skipped\n"


def test_standard_error_stays_open_at_exit():
    code = (
        "import atexit, sys, reelqa.cli\n"
        "atexit.register(print, 'late message', file=sys.stderr)\n"
        "reelqa.cli.main()"
    )
    assert "late message" in start_python("-c", code).communicate()[0]
