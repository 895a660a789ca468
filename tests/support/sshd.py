"""A real sshd with keys and configuration of its own, on loopback or in a network namespace."""

import contextlib
import getpass
import os
import socket
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from support import require_program, require_root


@dataclass
class Sshd:
    folder: Path
    port: int
    pid: int

    @property
    def shell(self):
        """ssh, kept from the user's own configuration. It knows the server as `pet-name`."""
        return f"ssh -F {self.folder}/ssh_config"

    @property
    def flags(self):
        login = ["-u", getpass.getuser(), "-p", str(self.port), "-i", f"{self.folder}/user_key"]
        return ["-rsh", self.shell, *login]


@contextlib.contextmanager
def running_sshd(folder, addresses=("127.0.0.2", "127.0.0.3"), enter=()):
    """`enter` is the command prefix that enters the server's namespace, if it has one."""
    program = require_program("sshd")
    require_program("ssh")
    if os.geteuid() == 0:
        os.makedirs("/run/sshd", exist_ok=True)  # Compiled in, and made by the system's service.
    for name in ("host_key", "user_key"):
        keygen = ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name]
        subprocess.run(keygen, check=True)
    # Real accounts greet, and that must not confuse whoever logs in.
    (folder / "home").mkdir()
    (folder / "home/.bashrc").write_text("echo Welcome; echo 'stty: not a terminal' >&2\n")
    (folder / "known_hosts").write_text(f"server {(folder / 'host_key.pub').read_text()}")
    (folder / "ssh_config").write_text(
        f"UserKnownHostsFile {folder}/known_hosts\nHostKeyAlias server\nIdentitiesOnly yes\n"
        "IdentityAgent none\nKexAlgorithms curve25519-sha256\n"
        f"Host pet-name\n  HostName {addresses[0]}\n"
    )
    # Bound but not listening, this keeps the port from others while sshd may take it.
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("", 0))
        port = holder.getsockname()[1]
        (folder / "sshd_config").write_text(
            "".join(f"ListenAddress {address}:{port}\n" for address in addresses)
            + f"HostKey {folder}/host_key\nAuthorizedKeysFile {folder}/user_key.pub\n"
            f"SetEnv HOME={folder}/home\nPidFile none\nStrictModes no\nUsePAM no\n"
            "PermitUserRC no\nPasswordAuthentication no\nKbdInteractiveAuthentication no\n"
        )
        log = folder / "sshd.log"
        log.touch()
        server = subprocess.Popen([*enter, program, "-D", "-f", folder / "sshd_config", "-E", log])
        try:
            deadline = time.monotonic() + 30
            while log.read_text().count("Server listening") < len(addresses):
                assert server.poll() is None and time.monotonic() < deadline, log.read_text()
                time.sleep(0.02)
            yield Sshd(folder, port, server.pid)
        finally:
            server.terminate()
            server.wait(30)


@dataclass
class Namespace:
    name: str
    address: str

    @property
    def enter(self):
        return [require_program("ip"), "netns", "exec", self.name]

    def ip(self, *words):
        subprocess.run([require_program("ip"), "-n", self.name, *words], check=True)


@contextlib.contextmanager
def two_machines():
    """Two network namespaces, joined only to each other by a link called `wire`."""
    require_root()
    ip = require_program("ip")
    token = os.urandom(4).hex()
    near, far = (Namespace(f"kungfu-{token}-{n}", f"10.77.0.{n}") for n in (1, 2))
    with contextlib.ExitStack() as stack:
        for machine in (near, far):
            subprocess.run([ip, "netns", "add", machine.name], check=True)
            stack.callback(subprocess.run, [ip, "netns", "delete", machine.name], check=True)
        near.ip("link", "add", "wire", "type", "veth", "peer", "name", "wire", "netns", far.name)
        for machine in (near, far):
            machine.ip("address", "add", f"{machine.address}/24", "dev", "wire")
            machine.ip("link", "set", "wire", "up")
            machine.ip("link", "set", "lo", "up")
        yield near, far
