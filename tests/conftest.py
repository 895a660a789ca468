import fcntl
import os
import signal
import sys
import tempfile
from contextlib import ExitStack

import pytest

# A shell's background job ignores SIGINT, and nohup SIGHUP. Children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)
for number in (signal.SIGHUP, signal.SIGQUIT):
    signal.signal(number, signal.SIG_DFL)

# Tests start thousands of processes. None should compile what it imports, or start BLAS threads,
# which spin for a quarter of the CPU time of a short process.
sys.dont_write_bytecode = False
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
os.environ["OPENBLAS_NUM_THREADS"] = "1"


@pytest.fixture(scope="session")
def fakes(tmp_path_factory):
    """The variables that give a process the fake CUDA runtime and the fake NCCL."""
    from support.fake_cuda import build_fakes

    return build_fakes(tmp_path_factory.mktemp("cuda"))


def pytest_configure(config):
    """Keeps the default secret, and all else, out of the user's own home folder."""
    home = tempfile.TemporaryDirectory(prefix="home-")
    config.add_cleanup(home.cleanup)
    os.environ["HOME"] = home.name
    os.environ.pop("XDG_CONFIG_HOME", None)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Among xdist's workers, keeps other tests from running beside one that is marked `alone`."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        return (yield)
    folder = os.path.dirname(item.config.option.basetemp)
    with ExitStack() as stack:

        def lock(name, how):
            file = stack.enter_context(open(f"{folder}/{name}.lock", "w"))
            fcntl.flock(file, how)
            # Closing would not do: a forked child may still have the file.
            stack.callback(fcntl.flock, file, fcntl.LOCK_UN)
            return file

        # Whoever waits holds the gate, so that a stream of shared tests cannot keep it out.
        gate = lock("gate", fcntl.LOCK_EX)
        lock("machine", fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH)
        fcntl.flock(gate, fcntl.LOCK_UN)
        return (yield)
