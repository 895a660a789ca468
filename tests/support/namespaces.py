"""Hosts in network namespaces of the test's own, joined by a bridge in one more."""

import secrets
import subprocess
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from support import require, require_program, require_root


def _ip(*arguments):
    subprocess.run([require_program("ip"), *arguments], check=True, timeout=20)


@dataclass
class Host:
    address: str
    namespace: str
    switch: str
    port: str

    @property
    def prefix(self):
        """Goes before a command to run it on this host."""
        return [require_program("ip"), "netns", "exec", self.namespace]

    def go_dark(self):
        """Packets vanish, and no interface goes down to tell anyone."""
        _ip("-n", self.switch, "link", "set", self.port, "nomaster")


@contextmanager
def bridged_hosts(count):
    require_root()
    with ExitStack() as stack:

        def new_namespace():
            name = f"kungfu-test-{secrets.token_hex(4)}"
            made = subprocess.run([require_program("ip"), "netns", "add", name], timeout=20)
            require(made.returncode == 0, "network namespaces")
            stack.callback(_ip, "netns", "delete", name)
            return name

        switch = new_namespace()
        _ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        hosts = [Host(f"10.0.0.{i + 1}", new_namespace(), switch, f"port{i}") for i in range(count)]
        for host in hosts:
            far_end = ["peer", "name", "eth0", "netns", host.namespace]
            _ip("-n", switch, "link", "add", host.port, "type", "veth", *far_end)
            _ip("-n", switch, "link", "set", host.port, "master", "bridge0", "up")
            _ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
            for interface in ("eth0", "lo"):
                _ip("-n", host.namespace, "link", "set", interface, "up")
        yield hosts
