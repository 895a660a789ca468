"""Shares a board among the ranks of one host, with their wake-up eventfds and arenas.

The descriptors pass over Unix sockets, through the host's first rank. Any rank may fail to get
them, so the exchange always runs to its end and then says whether it worked here.
"""

import array
import asyncio
import errno
import os
import socket
import weakref
from contextlib import ExitStack

from kungfu.native import Arena, SharedMapping, create_shared, lib
from kungfu.native.limits import explain_errno
from kungfu.transport import Kind, Lane, Router

# The kernel passes at most 253 descriptors in one message.
_BATCH = 200
# Each member needs a cache line of every slot.
MOST_MEMBERS = lib.KF_SLOT_BYTES // 64


class _ArenaFile:
    """A member's arena. All groups of a process share one descriptor for it."""

    def __init__(self, descriptor: int) -> None:
        self.fd = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False


_arena_files: "weakref.WeakValueDictionary[int, _ArenaFile]" = weakref.WeakValueDictionary()


class Board:
    """The memory that a host's ranks share, with the descriptors by which they reach each other."""

    def __init__(self) -> None:
        self.wakeup_fd = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)  # this rank's own
        self.mapping: SharedMapping | None = None
        # The descriptors that it owns. While they are passed, each member's eventfd and arena.
        self.descriptors: list[int] = []
        # By member, once it is shared.
        self.doorbells: list[int] = []
        self.arenas: list[int] = []
        self._arena_owners: list[Arena | _ArenaFile] = []
        self.failure: str | None = None

    def close(self) -> None:
        self.stop_sharing()
        os.close(self.wakeup_fd)

    def keep(self, member: int, own_arena: Arena) -> None:
        """Sorts the descriptors that were passed, and closes those that the process had already."""
        passed, self.descriptors = self.descriptors, []
        for index, (doorbell, arena) in enumerate(zip(passed[::2], passed[1::2], strict=True)):
            owner: Arena | _ArenaFile = own_arena
            if index == member:
                os.close(doorbell)
                os.close(arena)
            else:
                self.descriptors.append(doorbell)
                owner = _arena_files.setdefault(os.fstat(arena).st_ino, _ArenaFile(arena))
            self.doorbells.append(self.wakeup_fd if index == member else doorbell)
            self.arenas.append(owner.fd)
            self._arena_owners.append(owner)

    def stop_sharing(self) -> None:
        self.doorbells, self.arenas, self._arena_owners = [], [], []
        while self.descriptors:
            os.close(self.descriptors.pop())
        if self.mapping is not None:
            self.mapping.close()


async def share_board(
    board: Board, router: Router, members: list[str], name: str, arena: Arena | None, timeout: float
) -> None:
    """Fills `board` in. Its mapping stays None if this or another member could not take part."""
    if arena is None:
        board.failure = "memfd_create failed"
    own = [board.wakeup_fd, arena.fd] if arena is not None and router.shared_memory else []
    size = lib.kf_board_bytes(len(members))
    count = 2 * len(members) + 1
    with ExitStack() as lanes:
        if router.address == members[0]:
            others = []
            try:
                board.descriptors += map(os.dup, own)
            except OSError as error:
                board.failure = str(error)
            for member in members[1:]:
                others.append(lane := await router.accept_lane(member, name, timeout=timeout))
                lanes.callback(lane.close)
                await _receive(board, lane, 2)
            if len(board.descriptors) == count - 1 and len(members) <= MOST_MEMBERS:
                try:
                    board.descriptors.append(create_shared(size))
                except OSError as error:
                    board.failure = str(error)
            is_whole = len(board.descriptors) == count
            for lane in others:
                await _send(board, lane, board.descriptors if is_whole else [])
        else:
            lane = await router.open_lane(members[0], name, kind=Kind.COLLECTIVE, timeout=timeout)
            lanes.callback(lane.close)
            await _send(board, lane, own)
            await _receive(board, lane, count)
    if len(board.descriptors) == count:
        try:
            board.mapping = SharedMapping(board.descriptors[-1], size)
        except OSError as error:
            board.failure = str(error)
        os.close(board.descriptors.pop())
        if arena is not None:
            board.keep(members.index(router.address), arena)


async def _send(board: Board, lane: Lane, descriptors: list[int]) -> None:
    """Sends descriptors in acknowledged batches, since the kernel limits those in flight."""
    if descriptors and not lane.is_local:
        board.failure, descriptors = f"{lane.peer} has no Unix socket that we can reach", []
    for start in range(0, len(descriptors), _BATCH):
        try:
            socket.send_fds(lane.socket, [b"+"], descriptors[start : start + _BATCH])
        except OSError as error:
            board.failure = str(error)
            break
        await _read_byte(lane)
    lane.socket.send(b".")


async def _receive(board: Board, lane: Lane, expected: int) -> None:
    before = len(board.descriptors)
    while await _read_byte(lane, board.descriptors) == b"+":
        lane.socket.send(b"+")
        if len(board.descriptors) - before not in (expected, *range(_BATCH, expected, _BATCH)):
            board.failure = explain_errno(errno.EMFILE)


async def _read_byte(lane: Lane, descriptors: list[int] | None = None) -> bytes:
    loop, fd, readable = asyncio.get_running_loop(), lane.socket.fileno(), asyncio.Event()
    loop.add_reader(fd, readable.set)
    try:
        await readable.wait()
    finally:
        loop.remove_reader(fd)
    room = socket.CMSG_SPACE(_BATCH * array.array("i").itemsize)
    data, ancillary, _, _ = lane.socket.recvmsg(1, room, socket.MSG_CMSG_CLOEXEC)
    for _, kind, payload in ancillary:
        if kind == socket.SCM_RIGHTS and descriptors is not None:
            descriptors += array.array("i", payload)
    if not data:
        raise ConnectionResetError(f"{lane.peer} closed its connection while sharing memory")
    return data
