"""`kungfu-distribute`: runs a program once on each host, over ssh."""

import sys

from kungfu.cli._command import LaunchCommand
from kungfu.cli._errors import CommandLineError, LaunchError
from kungfu.cli._supervisor import Supervisor
from kungfu.cli.hosts import WorkerProcess
from kungfu.cluster.membership import describe_status, shell_status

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


async def _distribute(supervisor: Supervisor) -> None:
    options = supervisor.options
    if not options.hosts:
        raise CommandLineError("no hosts. Name them with -H node1,node2 or -hostfile FILE")
    hosts = {host.public_address or host.name: host for host in options.hosts}
    supervisor.console.print_summary()
    agents = [supervisor.new_agent(host, is_remote=True) for host in hosts.values()]
    await supervisor.open_agents(agents)
    environment = {"PYTHONUNBUFFERED": "1", **dict(options.exports)}
    for agent in agents:
        agent.prepare(options.directory, environment)
    await supervisor.wait_until_ready(agents)
    for index, (name, agent) in enumerate(zip(hosts, agents, strict=True)):
        agent.start(WorkerProcess(index, name, options.arguments, environment))
    await supervisor.wait_unless_aborted(lambda: len(supervisor.exited) == len(hosts))
    if failures := [(worker.label, worker.status) for worker in supervisor.exited if worker.status]:
        lines = [f"on {name}, the program {describe_status(status)}" for name, status in failures]
        raise LaunchError("\n".join(lines), shell_status(failures[0][1]))


main = LaunchCommand("kungfu-distribute", _DESCRIPTION, _EXAMPLES, _distribute, True, _FIELDS).main

if __name__ == "__main__":
    sys.exit(main())
