"""An old Python loses nothing, nor does one that lacks memfd_create and its kin, like conda's."""

import ast
import os
import re
import select
import sys
from pathlib import Path

import numpy as np
import pytest

import kungfu as kf
from kungfu.native import cgroups, journal_file, system_calls
from kungfu.native.system_calls import pidfd_open
from support.jobs import launch

AS_CONDA = """
import fcntl, os
for module, prefixes in [(os, ("memfd_", "MFD_", "pidfd_")), (fcntl, ("F_SEAL", "F_ADD_SEALS"))]:
    for name in [name for name in dir(module) if name.startswith(prefixes)]:
        delattr(module, name)
"""


def rank_without_them():
    assert not hasattr(os, "memfd_create")
    x = kf.empty(1 << 20)
    x[:] = 1
    assert np.all(kf.all_reduce(x, out=x) == 2)
    mapped = set(re.findall(r"memfd:(\S+)", Path("/proc/self/maps").read_text()))
    assert mapped == {"kungfu", "kungfu-arena", "kungfu-journal"}  # The first is the board.
    assert select.select([pidfd_open(os.getpid())], [], [], 0)[0] == []


def test_a_job_still_uses_shared_memory(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(AS_CONDA)
    paths = os.pathsep.join([str(tmp_path), os.path.dirname(os.path.dirname(__file__))])
    assert launch(rank_without_them, [2], env={"PYTHONPATH": paths}).stderr == ""


@pytest.mark.parametrize("module", [cgroups, journal_file, system_calls])
def test_what_is_sent_to_hosts_needs_only_python_3_8(module):
    tree = ast.parse(Path(module.__file__).read_text(), feature_version=(3, 8))
    imported = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            imported.add(node.module)
    assert imported <= {*sys.stdlib_module_names, system_calls.__name__}
