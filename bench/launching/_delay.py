"""A program that delays packets, since not every kernel has netem.

It makes the tun device that its first argument names, and hands every packet back to the kernel
after the seconds of its second.
"""

import contextlib
import fcntl
import os
import select
import struct
import sys
import time
from collections import deque

_TUNSETIFF = 0x400454CA
_IFF_TUN, _IFF_NO_PI = 0x1, 0x1000
_LARGEST_PACKET = 1 << 14
# Once our input has closed, launchers may still need the network to end their job.
_IDLE_SECONDS = 3.0


def _delay_packets(device: int, seconds: float) -> None:
    held: deque[tuple[float, bytes]] = deque()
    awaited = [device, 0]
    while True:
        while held and held[0][0] <= time.monotonic():
            os.write(device, held.popleft()[1])
        pause = max(0, held[0][0] - time.monotonic()) if held else _IDLE_SECONDS
        ready = select.select(awaited, [], [], pause)[0]
        if 0 in ready:
            awaited.remove(0)
        elif not (ready or held or 0 in awaited):
            return
        with contextlib.suppress(BlockingIOError):
            while True:
                held.append((time.monotonic() + seconds, os.read(device, _LARGEST_PACKET)))


def _main(name: str, seconds: str) -> None:
    try:
        device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
        flags = _IFF_TUN | _IFF_NO_PI
        fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", name.encode(), flags))
    except OSError as error:
        sys.exit(str(error))
    print("ready", flush=True)
    _delay_packets(device, float(seconds))


if __name__ == "__main__":
    _main(*sys.argv[1:])
