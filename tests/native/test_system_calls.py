"""A Python that lacks memfd_create and its kin, as conda's does, loses nothing."""

import os
import select

import numpy as np

import kungfu as kf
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
    assert (
        len(kf._core.core_of(kf._core.join_world()).engine.layout.members) == 2
        and kf._core.observing._process.journal
    )
    assert select.select([pidfd_open(os.getpid())], [], [], 0)[0] == []


def test_a_job_still_uses_shared_memory(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(AS_CONDA)
    paths = os.pathsep.join([str(tmp_path), os.path.dirname(os.path.dirname(__file__))])
    assert launch(rank_without_them, [2], env={"PYTHONPATH": paths}).stderr == ""
