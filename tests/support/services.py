"""Real servers for tests, on loopback. Each is a context manager that ends what it started."""

import asyncio
import os
import signal
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress

import psutil

from kungfu.cluster.stores import HANDSHAKE, StoreServer, job_digest
from kungfu.transport.protocol import Handshake
from support import require_program


def free_port():
    """A free port below the range that the kernel hands out, so that it stays free."""
    while True:
        port = 12000 + int.from_bytes(os.urandom(2)) % 7000
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


def wait_until(condition, what, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)
    return result


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def clean_environ(**extra):
    """Our environment without any launcher's variables, in case the tests run under one."""
    prefixes = ("KUNGFU_", "SLURM_", "OMPI_", "PMI", "MPI_", "TORCHELASTIC_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    return kept | {name: str(value) for name, value in extra.items()}


@contextmanager
def running(command, **options):
    """Starts a process, and at the end kills it with all its descendants."""
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                for each in [*psutil.Process(process.pid).children(recursive=True), process]:
                    with suppress(psutil.NoSuchProcess):
                        each.send_signal(signal.SIGKILL)


@contextmanager
def _server(command, port, folder):
    log_path = folder / f"server-{port}.log"
    with log_path.open("wb") as log, running(command, stdout=log, stderr=log, cwd=folder) as server:
        wait_until(lambda: is_listening(port) or server.poll() is not None, command[0])
        assert server.poll() is None, log_path.read_text()
        yield


@contextmanager
def redis_server(folder, *options, port=None):
    port = port or free_port()
    command = [require_program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
    with _server([*command, *options], port, folder):
        yield f"redis://127.0.0.1:{port}"


@contextmanager
def etcd_server(folder, *options, port=None):
    port = port or free_port()
    s = "s" * any(option.startswith("--cert-file") for option in options)
    clients, peers = f"http{s}://127.0.0.1:{port}", f"http://127.0.0.1:{free_port()}"
    command = [
        # Older releases refuse to start on Arm without this.
        *(["env", "ETCD_UNSUPPORTED_ARCH=arm64"] if os.uname().machine == "aarch64" else []),
        require_program("etcd"),
        f"--data-dir={folder}/etcd-{port}",
        f"--listen-client-urls={clients}",
        f"--advertise-client-urls={clients}",
        f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}",
        f"--initial-cluster=default={peers}",
        "--heartbeat-interval=20",
        "--election-timeout=200",
    ]
    with _server([*command, *options], port, folder):
        yield f"etcd{s}://127.0.0.1:{port}"


@contextmanager
def torch_server(port=0):
    """The server that torchrun runs. Left to itself, it would listen on every address."""
    from torch.distributed import TCPStore

    listener = socket.create_server(("127.0.0.1", port))
    port = listener.getsockname()[1]
    server = TCPStore(
        "127.0.0.1",
        port,
        is_master=True,
        wait_for_workers=False,
        master_listen_fd=listener.detach(),
    )
    yield f"torch://127.0.0.1:{server.port}"


@contextmanager
def store_server(job_id, secret, host="127.0.0.1", port=0, new_loop=asyncio.new_event_loop):
    """A `StoreServer` on a loop of its own, as in the launcher."""
    loop = new_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    server = StoreServer(host, port, job_id=job_id, secret=secret)
    try:
        asyncio.run_coroutine_threadsafe(server.start(), loop).result(30)
        yield server.url
    finally:
        asyncio.run_coroutine_threadsafe(server.close(), loop).result(30)
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def shake_hands_as_store(connection, job_id, secret, *, is_client):
    """Plays one end of our store's handshake on a blocking socket."""
    handshake = Handshake(b"", HANDSHAKE)
    for handshake.secret in (job_digest(job_id), secret):
        if is_client:
            connection.sendall(handshake.write(nonce=b"client", id=b"client"))
        while handshake.feed(data := connection.recv(handshake.missing())) is None:
            assert data
        if not is_client:
            connection.sendall(handshake.write(nonce=b"server", id=b"server"))
