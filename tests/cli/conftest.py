import contextlib
import itertools
import json
import os
import re
import socket
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from kungfu.cli.agent import WELL_KNOWN_VARIABLES
from support import BIN
from support.sshd import running_sshd

# Each worker starts a child, a child in a session of its own, and an orphan in one. The last
# rank and its children ignore SIGTERM.
FAMILY = """
    import os, signal, subprocess, time
    if int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
    child = subprocess.Popen(["sleep", "100"])
    loner = subprocess.Popen(["sleep", "100"], start_new_session=True)
    orphan = subprocess.check_output("setsid sleep 100 >/dev/null & echo $!", shell=True)
    print("pids", os.getpid(), child.pid, loner.pid, int(orphan), os.getppid())
    print("store", os.environ["KUNGFU_RENDEZVOUS"])
    time.sleep(100)
"""


# Trains until the file `stop` appears, and reports on entering each membership and at its end.
TRAINING = """
    import json, os, time
    import numpy as np
    import kungfu as kf

    me, steps_run = int(os.environ["KUNGFU_WORKER_ID"].split("/")[1]), 0

    def report(state, **facts):
        facts |= {"id": me, "step": state.step, "undone": max(steps_run - state.step, 0)}
        print(json.dumps({"pid": os.getpid(), "parent": os.getppid(), **facts}))

    @kf.elastic.run
    def train(state):
        global steps_run
        report(state, members=kf.all_gather_object(me), environ=dict(os.environ))
        steps_run = state.step
        while not kf.all_reduce(np.array([os.path.exists("stop")], np.int32))[0]:
            time.sleep(0.03)
            state.step = steps_run = state.step + 1
            state.commit()

    train(state := kf.elastic.State(step=0))
    report(state, final_rank=kf.rank())
"""


def wait_until(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return value


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Launched:
    """A running command. Its output goes to files, which can be read at any time."""

    def __init__(self, command, stem, **options):
        self._paths = stem.with_suffix(".out"), stem.with_suffix(".err")
        with open(self._paths[0], "wb") as out, open(self._paths[1], "wb") as err:
            self.process = subprocess.Popen(command, **{"stdout": out, "stderr": err, **options})
        self.family = []

    @property
    def raw(self):
        return self._paths[0].read_bytes()

    @property
    def out(self):
        return self.raw.decode(errors="replace")

    @property
    def err(self):
        return self._paths[1].read_text(errors="replace")

    @property
    def lines(self):
        """What the workers printed, without prefixes and in sorted order."""
        return sorted(re.findall(r"^\[\S+::stdout\] (.*)$", self.out, re.MULTILINE))

    @property
    def objects(self):
        return [json.loads(line) for line in self.lines]

    def wait(self, status=0):
        assert self.process.wait(90) == status, self.out[-2000:] + self.err[-4000:]
        return self

    def wait_for(self, text, count=1):
        def seen():
            ended = self.process.poll() is not None
            found = (self.out + self.err).count(text) >= count
            assert found or not ended, self.out + self.err
            return found

        wait_until(seen)
        return self

    def reports(self, key):
        """For a job that runs `TRAINING`."""
        found = re.findall(r"^\[\S+::stdout\] (\{.*\})\n", self.out, re.MULTILINE)
        return [report for report in map(json.loads, found) if key in report]

    def entered(self, worker, members):
        """Waits until `worker` was last seen among `members`, and returns what it said then."""

        def latest():
            ended = self.process.poll() is not None
            own = [report for report in self.reports("members") if report["id"] == worker]
            found = own and own[-1]["members"] == members
            assert found or not ended, self.err
            return found and own[-1]

        return wait_until(latest)

    def record_family(self, workers):
        """For a job that runs `FAMILY`: notes every process that must not survive it."""
        self.wait_for("] store ", workers)
        told = [int(pid) for line in self.lines if "pids" in line for pid in line.split()[1:]]
        assert len(told) == 5 * workers
        self.family = [psutil.Process(pid) for pid in told]
        self.family += psutil.Process(self.process.pid).children(recursive=True)
        return self

    def survivors(self):
        return [process for process in self.family if is_alive(process)]


class Launcher:
    family = FAMILY
    training = TRAINING
    wait_until = staticmethod(wait_until)

    def __init__(self, folder):
        self.folder = folder
        self.started = []
        self._numbers = itertools.count()

    def script(self, source):
        path = self.folder / f"script{next(self._numbers)}.py"
        path.write_text(textwrap.dedent(source))
        return [sys.executable, str(path)]

    def start(self, *words, script=None, env=(), command="kungfu-run", enter=(), **options):
        """Words with flags may be given as one string, which is split at spaces."""
        argv = [w for word in words for w in (word.split() if isinstance(word, str) else word)]
        own = ("KUNGFU_", "CUDA_", "OMP_")
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(own) and not WELL_KNOWN_VARIABLES.fullmatch(name)
        }
        launched = Launched(
            [*enter, BIN / command, *argv, *(self.script(script) if script else ())],
            self.folder / f"launch{next(self._numbers)}",
            env=inherited | dict(env),
            **{"cwd": self.folder, "start_new_session": True, **options},
        )
        self.started.append(launched)
        return launched

    def train(self, *words, **options):
        return self.start("-q", *words, script=TRAINING, **options)

    def finish_training(self, *launched):
        (self.folder / "stop").touch()
        for each in launched:
            each.wait()

    def mock_names(self, names, hostname=None):
        """The environment in which only `names` and numeric addresses resolve."""
        folder = self.folder / f"mock{next(self._numbers)}"
        folder.mkdir()
        (folder / "sitecustomize.py").write_text(
            textwrap.dedent(f"""
                import socket
                real = socket.getaddrinfo
                def getaddrinfo(host, port, family=0, type=0, proto=0, flags=0):
                    found = []
                    for address in {names!r}.get(host, [host]):
                        try:
                            found += real(
                                address, port, family, type, proto, flags | socket.AI_NUMERICHOST
                            )
                        except OSError:
                            pass
                    if not found:
                        raise socket.gaierror(socket.EAI_NONAME, "Name or service not known")
                    return found
                socket.getaddrinfo = getaddrinfo
                socket.gethostbyname = lambda host: getaddrinfo(host, 0, socket.AF_INET)[0][4][0]
                if {hostname!r}:
                    socket.gethostname = lambda: {hostname!r}
            """)
        )
        return {"PYTHONPATH": str(folder)}


@pytest.fixture
def launcher(tmp_path):
    launcher = Launcher(tmp_path)
    yield launcher
    for launched in launcher.started:
        launched.process.kill()
        launched.process.communicate()
        for process in launched.survivors():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.fixture
def port():
    """A free port. Bound but not listening, it is kept from others while a server may take it."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        yield holder.getsockname()[1]


@pytest.fixture(scope="session")
def sshd(tmp_path_factory):
    with running_sshd(tmp_path_factory.mktemp("sshd")) as server:
        yield server
