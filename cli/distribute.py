"""`kungfu-distribute`: runs a program once on each host, over ssh."""

import sys
from collections.abc import Sequence

from kungfu.cli._command import Command
from kungfu.cli._errors import UsageError
from kungfu.cli.flags._options import Options
from kungfu.cli.hosts._host_agent import Machine, Worker
from kungfu.cli.hosts._startup import connect_all, describe_start, prepare, wait_until_ready
from kungfu.cli.hosts._supervisor import Supervisor
from kungfu.cli.job._blame import Verdict, describe_status, shell_status
from kungfu.cli.job._environment import search_path

__all__ = ["main"]

_DESCRIPTION = """\
Runs a program once on each host, over ssh at its public address: to install, check
or clean up. The hosts need only Python 3.8 or later. A failure on one does not stop
the others; the status is that of the first failure. The program starts in the login
directory unless -wdir is given, and gets only the variables named with -x."""

_EXAMPLES = """\
  kungfu-distribute -H node1,node2 nvidia-smi -L
  kungfu-distribute -hostfile hosts -u ubuntu -logdir logs sh -c 'cd project && git pull'
"""

_FIELDS = {
    *("hosts", "hostfile", "start_timeout", "user", "ssh_port", "identity_file", "remote_shell"),
    *("exports", "directory", "timeout", "echo", "quiet", "log_directory", "log_file", "log_level"),
}


async def _distribute(options: Options, supervisor: Supervisor) -> Verdict:
    listed = options.hostfile or options.hosts
    if not listed:
        raise UsageError("no hosts. Name them with -H node1,node2 or -hostfile FILE")
    hosts = {host.public_address or host.name: host for host in listed}
    describe_start(options, supervisor.console)
    machines = await connect_all(supervisor, [(host, True) for host in hosts.values()])
    environment = {"PYTHONUNBUFFERED": "1", **dict(options.exports)}
    for machine in machines:
        prepare(machine, options, options.directory, _path(machine, environment))
    await wait_until_ready(supervisor)
    for index, (name, machine) in enumerate(zip(hosts, machines, strict=True)):
        supervisor.start(machine, Worker(index, name, options.arguments, environment))
    await supervisor.wait_unless_aborted(lambda: len(supervisor.ended) == len(hosts))
    failures = [(worker.label, worker.status) for worker in supervisor.ended if worker.status]
    if not failures:
        return Verdict(0)
    lines = [f"on {name}, the program {describe_status(status)}" for name, status in failures]
    return Verdict(shell_status(failures[0][1]), "\n".join(lines))


def _path(machine: Machine, environment: dict[str, str]) -> str:
    return environment.get("PATH") or search_path(machine.facts["environment"])


def main(argv: Sequence[str] | None = None) -> int:
    command = Command("kungfu-distribute", _DESCRIPTION, _EXAMPLES, _distribute, True, _FIELDS)
    return command.main(argv)


if __name__ == "__main__":
    sys.exit(main())
