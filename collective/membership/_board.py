"""Shares a board among the ranks of one host, with their wake-up eventfds and arenas.

The descriptors pass on the control connections of the host's first rank. Any rank may fail to get
them, so the exchange always runs to its end and then says whether it worked here.
"""

import errno
import os
import weakref

from kungfu.collective.membership._connection import MOST_DESCRIPTORS
from kungfu.collective.membership._membership import Membership
from kungfu.native import Arena, SharedMapping, create_shared, lib
from kungfu.native.limits import explain_errno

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
    board: Board, membership: Membership, members: list[int], arena: Arena | None
) -> None:
    """Fills `board` in. Its mapping stays None if this or another member could not take part."""
    if arena is None:
        board.failure = "memfd_create failed"
    own = (
        [board.wakeup_fd, arena.fd] if arena is not None and membership.router.shared_memory else []
    )
    size = lib.kf_board_bytes(len(members))
    count = 2 * len(members) + 1
    first, *others = members
    if membership.rank == first:
        try:
            board.descriptors += map(os.dup, own)
        except OSError as error:
            board.failure = str(error)
        for member in others:
            await _receive(board, membership, member)
        if len(board.descriptors) == count - 1 and len(members) <= MOST_MEMBERS:
            try:
                board.descriptors.append(create_shared(size))
            except OSError as error:
                board.failure = str(error)
        whole = board.descriptors if len(board.descriptors) == count else []
        for member in others:
            await _send(board, membership, member, whole, count * len(others) > MOST_DESCRIPTORS)
    else:
        await _send(board, membership, first, own, False)
        await _receive(board, membership, first)
    if len(board.descriptors) == count:
        try:
            board.mapping = SharedMapping(board.descriptors[-1], size)
        except OSError as error:
            board.failure = str(error)
        os.close(board.descriptors.pop())
        if arena is not None:
            board.keep(members.index(membership.rank), arena)


async def _send(
    board: Board, membership: Membership, peer: int, descriptors: list[int], is_paced: bool
) -> None:
    """Sends batches. Many are acknowledged one by one, since the kernel limits those in flight."""
    try:
        for start in range(0, len(descriptors), MOST_DESCRIPTORS):
            batch = descriptors[start : start + MOST_DESCRIPTORS]
            is_last = start + MOST_DESCRIPTORS >= len(descriptors)
            membership.send_step(peer, [len(batch), is_last, is_paced], batch)
            if is_paced:
                await membership.next_step(peer)
    except OSError as error:
        board.failure, descriptors = str(error), []
    if not descriptors:
        membership.send_step(peer, [0, True, False])


async def _receive(board: Board, membership: Membership, peer: int) -> None:
    is_last = False
    while not is_last:
        count, is_last, is_paced = await membership.next_step(peer)
        batch = membership.take_descriptors(peer)
        board.descriptors += batch
        if len(batch) != count:
            board.failure = explain_errno(errno.EMFILE)
        if is_paced:
            membership.send_step(peer, None)
