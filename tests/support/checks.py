"""Makes each `check_*` function a test, though one job runs them all: imports take seconds."""

import os
import re
from pathlib import Path

import pytest


def each_check(*files):
    """Decorates a function that starts a job, whose ranks pass its argument to `run_checks`.

    After a failure, a new job runs the checks that are left. If only the job's ending fails, that
    counts against its last check.
    """
    text = "".join(Path(file).read_text() for file in files)
    names = re.findall(r"^def check_(\w+)", text, re.MULTILINE)
    assert names and len(set(names)) == len(names)

    def decorate(run_job):
        passed, failures = set(), {}

        @pytest.mark.parametrize("name", names)
        def test(name, request, tmp_path_factory):
            if name in passed:
                return
            if name in failures:
                raise failures[name]
            chosen = [x.callspec.params["name"] for x in request.session.items if x.obj is test]
            left = chosen[chosen.index(name) :]
            folder = tmp_path_factory.mktemp("checks")
            try:
                run_job({"names": left, "folder": str(folder)})
            except Exception as error:
                logs = [path.read_text().split() for path in folder.iterdir()]
                count = min(map(len, logs), default=0)
                *left, failed = left[: count + 1]
                if failed == name:
                    raise
                failures[failed] = error
            passed.update(left)

        return test

    return decorate


def run_checks(namespace, checks):
    """On a rank."""
    with open(Path(checks["folder"], str(os.getpid())), "w") as log:
        for name in checks["names"]:
            namespace[f"check_{name}"]()
            print(name, file=log, flush=True)
