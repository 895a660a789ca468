"""The command that starts an agent on this host or another.

It holds nothing of the job: the program, its environment and the secret follow on stdin.
"""

import os
import re
import sys

from kungfu.cli.agent import BOOTSTRAP
from kungfu.cli.flags import LaunchOptions
from kungfu.cluster.hosts import Host

LOCAL_COMMAND = (sys.executable, "-ISc", BOOTSTRAP, "kungfu-agent")


def remote_command(host: Host, options: LaunchOptions) -> list[str]:
    command = list(options.remote_shell)
    user = host.user or options.user
    port = host.ssh_port or options.ssh_port
    if user:
        command += ["-l", user]
    if port:
        command += ["-p", str(port)]
    if options.identity_file:
        command += ["-i", options.identity_file]
    if os.path.basename(command[0]) == "ssh":
        # Nobody could answer a prompt, and a terminal would mangle the channel. For ssh the
        # first value of an option wins, so the user's own come first.
        command += ["-T", "-o", "BatchMode=yes", "-o", "ConnectTimeout=20"]
    return [*command, host.public_address or host.name, _shell_command()]


def _shell_command() -> str:
    """Starts Python under sh, csh or fish. It prefers the one that runs the launcher."""
    python = sys.executable if re.fullmatch(r"[\w/.+@ -]+", sys.executable) else "python3"
    script = (
        f'for python in "{python}" python3 python; do command -v "$python" >/dev/null && '
        f'exec "$python" -ISc "{BOOTSTRAP}" kungfu-agent; done; '
        "echo python3 is not installed on this host >&2; exit 127"
    )
    return f"exec sh -c '{script}'"
