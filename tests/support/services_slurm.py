"""Two hosts made of namespaces, and a Slurm cluster on them. Both need root."""

import os
import signal
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from support import require, require_program, require_root
from support.services import clean_environ, running, wait_until


@dataclass(frozen=True)
class FakeHost:
    name: str
    address: str
    # Put before a command to run it on this host.
    enter: tuple[str, ...]

    def run(self, *command):
        subprocess.run([*self.enter, *map(str, command)], check=True, timeout=30)


@contextmanager
def two_hosts():
    """Hosts joined by the interface `wire`, and to nothing else.

    As on Debian, each one's own name means 127.0.1.1 to itself, and its real address to the other.
    """
    require_root()
    unshare, nsenter, ip = map(require_program, ["unshare", "nsenter", "ip"])
    isolate = [unshare, "--net", "--uts", "--mount"]
    require(subprocess.run([*isolate, "true"]).returncode == 0, "permission to make namespaces")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        hosts, pids = [], []
        for number in (1, 2):
            # It holds the namespaces until its input closes, which it does if the tests die.
            command = [*isolate, "sh", "-c", "echo; exec cat"]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
            holder = stack.enter_context(running(command, **pipes))
            assert holder.stdout.readline()
            enter = (nsenter, f"--target={holder.pid}", "--net", "--uts", "--mount", "--wd=.")
            hosts.append(FakeHost(f"host{number}", f"10.77.0.{number}", enter))
            pids.append(holder.pid)
            stack.callback(_end_daemons_beside, holder.pid)
        hosts[0].run(ip, *f"link add wire type veth peer name wire netns {pids[1]}".split())
        for host, other in zip(hosts, reversed(hosts), strict=True):
            names = folder / host.name
            names.write_text(
                f"127.0.0.1 localhost\n127.0.1.1 {host.name}\n{other.address} {other.name}\n"
            )
            host.run("mount", "--bind", names, "/etc/hosts")
            host.run("hostname", host.name)
            host.run(ip, "address", "add", f"{host.address}/24", "dev", "wire")
            host.run(ip, "link", "set", "lo", "up")
            host.run(ip, "link", "set", "wire", "up")
        yield hosts


def _end_daemons_beside(holder):
    """Slurm's steps detach from what we started, but stay in the namespace that we made."""
    ours = os.readlink(f"/proc/{holder}/ns/net")
    assert ours != os.readlink("/proc/self/ns/net")
    for pid in psutil.pids():
        with suppress(OSError):
            if pid != holder and os.readlink(f"/proc/{pid}/ns/net") == ours:
                os.kill(pid, signal.SIGKILL)


_SLURM_CONF = """
ClusterName=test
SlurmctldHost=host1({first.address})
SlurmUser=root
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool-%n
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
SlurmdParameters=config_overrides
NodeName=n01 NodeHostname=host1 NodeAddr={first.address} CPUs=4
NodeName=n02 NodeHostname=host2 NodeAddr={second.address} CPUs=4
PartitionName=all Nodes=ALL Default=YES State=UP
"""


@contextmanager
def slurm_cluster(hosts):
    """Yields the variables for Slurm's commands. The node names, n01 and n02, do not resolve."""
    munged, slurmctld, slurmd, sinfo = map(
        require_program, ["munged", "slurmctld", "slurmd", "sinfo"]
    )
    first, second = hosts
    with ExitStack() as stack:
        # Not under pytest's folder, whose path is too long for a socket's.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="slurm")))
        (folder / "state").mkdir()
        (folder / "munge.key").write_bytes(os.urandom(128))
        (folder / "munge.key").chmod(0o600)
        configuration = folder / "slurm.conf"
        configuration.write_text(_SLURM_CONF.format(folder=folder, first=first, second=second))
        variables = {"SLURM_CONF": str(configuration)}
        environ = clean_environ(**variables)
        log = stack.enter_context((folder / "log").open("ab"))

        def start(host, *command):
            stack.enter_context(
                running([*host.enter, *command], env=environ, stdout=log, stderr=log)
            )

        def nodes_are_idle():
            command = [*first.enter, sinfo, "--noheader", "--Node", "--format=%t"]
            shown = subprocess.run(command, env=environ, capture_output=True, timeout=30)
            return shown.stdout.split() == [b"idle", b"idle"]

        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed", "log")]
        start(first, munged, "--foreground", "--force", f"--socket={folder}/munge.socket", *files)
        try:
            wait_until((folder / "munge.socket").exists, "munged")
            start(first, slurmctld, "-D", "-c")
            start(first, slurmd, "-D", "-N", "n01")
            start(second, slurmd, "-D", "-N", "n02")
            wait_until(nodes_are_idle, "Slurm's nodes")
        except AssertionError as error:
            error.add_note((folder / "log").read_text())
            raise
        yield variables
