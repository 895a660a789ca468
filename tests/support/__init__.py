"""What tests of several layers share."""

import os
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
# The installed commands, found even when the environment is not activated.
BIN = Path(sys.executable).parent


def require(available, what):
    """Skips a test that lacks `what`. CI installs everything, so there it fails instead."""
    if available:
        return
    if os.environ.get("KUNGFU_TEST_STRICT"):
        pytest.fail(f"this test needs {what}")
    pytest.skip(f"needs {what}")


def require_program(name):
    path = shutil.which(name, path=os.pathsep.join([str(BIN), os.environ["PATH"], "/usr/sbin"]))
    require(path, f"the program {name}")
    return path


def require_root():
    require(os.geteuid() == 0, "root")


def long(*values):
    """One case of a slow test that is left to `make test-long`."""
    return pytest.param(*values, marks=pytest.mark.long)
