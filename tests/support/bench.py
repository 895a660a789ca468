"""Runs kungfu-bench as a user would."""

import contextlib
import json
import os
import subprocess
import sys

import psutil

COMMAND = [sys.executable, "-P", "-m", "kungfu.bench"]
BRIEF = ["--rounds", "2", "--budget", "1ms"]


def run_bench(*arguments, variables=None, entrance=()):
    with started_bench(*arguments, variables=variables, entrance=entrance) as process:
        stdout, stderr = process.communicate(timeout=100)
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def measure(folder, *arguments, **options):
    """The JSON and the tables of a run that must succeed."""
    result = run_bench(*arguments, "--json", folder / "run.json", **options)
    assert result.returncode == 0, result.stderr
    document = json.loads((folder / "run.json").read_text())
    assert document["complete"]
    return document, result.stdout


@contextlib.contextmanager
def started_bench(*arguments, variables=None, entrance=()):
    with psutil.Popen(
        [*entrance, *COMMAND, *map(str, arguments)],
        env=os.environ | (variables or {}),
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                process.terminate()


def run_first_in_ranks(folder, library, code):
    """The variables under which that library's ranks run `code` before the harness."""
    guard = f"import sys\nif sys.orig_argv[-1] == {library!r} and '-m' not in sys.orig_argv:\n"
    (folder / "sitecustomize.py").write_text(f"{guard}    exec({code!r}, {{}})\n")
    return {"PYTHONPATH": str(folder)}
