import ast
import subprocess
import sys

import pytest

from reelqa.cli import COMMANDS
from tests.support import ROOT

_FOR_EXTRACTION = {"accel", "cluster", "datasets", "decode", "features", "store", "streams"}
_FOR_TRAINING = {"accel", "datasets", "features", "fusion", "models", "store", "streams", "tasks"}
_FOR_INFERENCE = {*_FOR_EXTRACTION, *_FOR_TRAINING, "extract", "runs"}
_ALL_BELOW_WORKFLOWS = {*_FOR_INFERENCE, "inference", "evaluation", "train", "experiments"}
ALLOWED_IMPORTS = {
    "util": set(),
    "accel": set(),
    "decode": set(),
    "store": set(),
    "datasets": set(),
    "cluster": {"accel"},
    "fusion": {"accel"},
    "streams": {"datasets", "store"},
    "tasks": {"datasets", "streams"},
    "models": {"accel", "datasets", "fusion", "streams", "tasks"},
    "features": {"accel", "datasets", "decode", "store"},
    "extract": _FOR_EXTRACTION,
    "runs": {"datasets", "fusion", "models", "streams", "tasks"},
    "inference": _FOR_INFERENCE,
    "evaluation": {*_FOR_INFERENCE, "inference"},
    "train": {*_FOR_TRAINING, "cluster", "runs", "inference", "evaluation"},
    "experiments": _ALL_BELOW_WORKFLOWS,
    "workflows": _ALL_BELOW_WORKFLOWS,
    "cli": {*_ALL_BELOW_WORKFLOWS, "workflows"},
}


def iter_imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from ((prefix + alias.name).split(".") for alias in node.names)


@pytest.mark.parametrize("package", ALLOWED_IMPORTS)
def test_imports_run_one_way(package):
    names = [
        name for path in (ROOT / "reelqa" / package).rglob("*.py") for name in iter_imports(path)
    ]
    used = {name[1] for name in names if name[0] == "reelqa" and len(name) > 1}
    assert used & ALLOWED_IMPORTS.keys() <= ALLOWED_IMPORTS[package] | {package, "util"}


def test_every_package_has_a_rule():
    packages = {path.parent.name for path in (ROOT / "reelqa").glob("*/__init__.py")}
    assert packages == ALLOWED_IMPORTS.keys()


def test_help_for_every_command_needs_no_torch():
    code = (
        "import contextlib, sys, reelqa.cli as cli\n"
        "for name in cli.COMMANDS:\n"
        "    with contextlib.suppress(SystemExit): cli.main([name, '--help'])\n"
        "assert 'torch' not in sys.modules"
    )
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert all(f"usage: reelqa {name} " in output for name in COMMANDS)


def test_scoring_a_served_model_needs_no_torch():
    code = (
        "import sys, reelqa.experiments.zero_shot, reelqa.inference.served\n"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"
