"""A real kungfu-config-server on a free port."""

import os
import subprocess
import sys
from contextlib import contextmanager

COMMAND = [sys.executable, "-P", "-m", "kungfu.cli.config_server"]


@contextmanager
def config_server(*flags, env=None):
    """Yields the config's URL and the process."""
    command = [*COMMAND, "-port", "0", *flags]
    environment = {**os.environ, **(env or {})}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as process:
        try:
            word, url = process.stdout.readline().split()
            assert word == "Serving"
            yield url, process
        finally:
            process.kill()
