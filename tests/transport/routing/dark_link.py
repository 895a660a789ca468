"""Run in a network namespace of its own. Joins it to a second one, then darkens the link."""

import asyncio
import os
import signal
import subprocess
import sys

import uvloop

from kungfu.transport import Kind, PeerGoneError, Router

NEAR, FAR = "10.77.0.1:7000", "10.77.0.2:7000"
LINK_TIMEOUT = 3
os.environ["PATH"] += ":/usr/sbin:/sbin"


def ip(*commands):
    for command in commands:
        subprocess.run(["ip", *command.split()], check=True)


async def far():
    print(flush=True)
    sys.stdin.readline()
    ip("address add 10.77.0.2/24 dev far", "link set far up")
    async with Router(FAR, link_timeout=LINK_TIMEOUT, timeout=60) as router:
        await router.recv(NEAR, "go dark")
        # Packets for an address that the host lacks vanish without an answer.
        ip("address flush dev far")
        print(flush=True)
        sys.stdin.readline()


async def near(process):
    process.stdout.readline()
    ip(f"link add near type veth peer name far netns {process.pid}")
    ip("address add 10.77.0.1/24 dev near", "link set near up")
    print(file=process.stdin, flush=True)
    loop = asyncio.get_running_loop()
    async with Router(NEAR, link_timeout=LINK_TIMEOUT, timeout=60) as router:
        lane = await router.open_lane(FAR, "detector", kind=Kind.CONTROL)
        await router.send(FAR, "x", b"")
        await asyncio.sleep(0.2)
        receive = asyncio.create_task(router.recv(FAR, "never"))

        process.send_signal(signal.SIGSTOP)
        flood = asyncio.gather(*(router.send(FAR, "x", bytes(200_000)) for _ in range(19)))
        lane.socket.send(b"quiet")
        await asyncio.sleep(LINK_TIMEOUT + 1)
        process.send_signal(signal.SIGCONT)
        await flood
        await router.send(FAR, "go dark", b"")
        print("survived")

        await asyncio.to_thread(process.stdout.readline)
        # Unacknowledged data stops keepalive on these two sockets.
        lane.socket.send(b"into the dark")
        send = asyncio.create_task(router.send(FAR, "x", bytes(1 << 20)))
        # The kernel alone would take a quarter of an hour.
        async with asyncio.timeout(10 * LINK_TIMEOUT):
            for name, call in [("recv", receive), ("send", send)]:
                try:
                    await call
                except PeerGoneError as error:
                    assert "link to it failed" in str(error), error
                    print(name)
            try:
                await loop.sock_recv(lane.socket, 1)
            except OSError:
                print("lane")


if sys.argv[1:] == ["far"]:
    uvloop.run(far())
else:
    command = ["unshare", "--net", sys.executable, __file__, "far"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            uvloop.run(near(process))
        finally:
            process.kill()
