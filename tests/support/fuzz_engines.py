"""Fuzz targets for the parsers in C. They show most under `.ci/sanitize`."""

import mmap
import os
import socket
import struct
from contextlib import ExitStack, suppress
from functools import cache
from itertools import permutations

import numpy as np

from kungfu.collective import Collective, Tuning
from kungfu.collective.layout import RankLayout
from kungfu.collective.operations import Signature, mismatch_error
from kungfu.collective.programs import Compiler
from kungfu.collective.strategies import resolve_strategy
from kungfu.native import Arena, ffi, lib
from kungfu.transport.arrays import resolve_dtype

HOSTS = [(0, 1), (0, 0), (0, 1, 2), (0, 0, 1), (0, 0, 0)]
# Each rank's element counts: with the ballot, staged, late for the ballot, and mismatched.
CALLS = [[[2]] * 3, [[20_000]] * 3, [[2, 3]] * 3, [[2], [3], [3]], [[0]] * 3]
# The turn, the lane or slot, an offset in it, and the bits to flip there.
FLIP = struct.Struct("4B")
_TURNS, _UNWRITTEN, _LINE = 8, -7.0, 128


@cache
def _program(hosts, rank, count):
    layout = RankLayout(hosts, rank, has_boards=True, is_oversubscribed=False)
    compiler = Compiler(layout, resolve_strategy("AUTO", len(hosts)), Tuning())
    dtype = resolve_dtype("float32")
    return compiler.program(Signature("all_reduce", Collective.ALL_REDUCE, dtype, (count,), "sum"))


class Engines:
    """A group's C engines, which take turns on this thread. Their lanes pass through `relay`."""

    def __init__(self, stack, hosts, recorder=ffi.NULL):
        self.hosts, self.natives, self.calls, self._kept = hosts, [], [], []
        self.board = mmap.mmap(-1, lib.kf_board_bytes(len(hosts)))
        self._arenas = [Arena() for _ in hosts]
        bells = [os.eventfd(0, os.EFD_NONBLOCK) for _ in hosts]
        for bell in bells:
            stack.callback(os.close, bell)
        pairs = {}
        for pair in permutations(range(len(hosts)), 2):
            pairs[pair] = [stack.enter_context(end) for end in socket.socketpair()]
            pairs[pair][1].setblocking(False)
        self._lanes = [(pairs[a, b][1], pairs[b, a][1]) for a, b in pairs]
        for rank in range(len(hosts)):
            layout = RankLayout(hosts, rank, has_boards=True, is_oversubscribed=False)
            setup = {
                "rank": rank,
                "size": len(hosts),
                "doorbell": bells[rank],
                "notifier": bells[rank],
                "hops": ffi.new("kf_hop[]", layout.hops()),
                "hop_count": len(layout.hops()),
                "board": ffi.from_buffer(self.board) if len(layout.members) > 1 else ffi.NULL,
                "member": layout.member,
                "member_count": len(layout.members),
                "doorbells": ffi.new("int[]", bells),
                "arenas": ffi.new("int[]", [arena.fd for arena in self._arenas]),
                "recorder": ffi.NULL if rank else recorder,
            }
            self.natives.append(native := lib.kf_engine_new(ffi.new("kf_setup *", setup)))
            stack.callback(lib.kf_engine_free, native)
            stack.callback(lib.kf_engine_close, native)
            self._kept.append(setup)
            for peer in set(range(len(hosts))) - {rank}:
                self._kept.append(link := ffi.new("kf_link *", [pairs[rank, peer][0].fileno()]))
                lib.kf_engine_attach(native, peer, link)

    def submit(self, rank, count, *, is_shared=False):
        program, arena = _program(self.hosts, rank, count), self._arenas[rank]
        allocate = arena.allocate if is_shared else lambda size: np.empty(size, np.uint8)
        x, out = (allocate(4 * count).view(np.float32) for _ in range(2))
        x[:], out[:] = rank + 1, _UNWRITTEN
        call = lib.kf_call_new(program.native, ffi.from_buffer(x), ffi.from_buffer(out))
        if is_shared and program.may_go_direct:
            call.shared_input = ffi.cast("void *", arena.locate(x.ctypes.data, x.nbytes))
            call.shared_output = ffi.cast("void *", arena.locate(out.ctypes.data, out.nbytes))
        self.calls.append((rank, ffi.gc(call, lib.kf_call_free), x, out))
        lib.kf_submit(self.natives[rank], call, 0, False)

    def drive(self, rank):
        for owner, call, _, _ in self.calls:
            if owner == rank:
                lib.kf_wait(self.natives[rank], call, 0)

    def relay(self, flips):
        for number, (source, target) in enumerate(self._lanes):
            with suppress(BlockingIOError):
                data = bytearray(source.recv(1 << 17))
                for place, offset, bits in flips:
                    if place % len(self._lanes) == number:
                        data[offset % len(data)] ^= bits
                target.send(data)

    def flip_on_board(self, place, offset, bits):
        area = lib.kf_board_bytes(1)
        member, slot = divmod(place % (2 * len(self.hosts)), 2)
        self.board[member * area + _LINE + slot * (area - _LINE) // 2 + offset % 96] ^= bits


def feed_engines(data):
    """The first byte chooses the hosts and the calls. The rest garbles what the ranks exchange."""
    choice, data = data[0] if data else 0, data[1:]
    hosts, counts = HOSTS[choice % 5], CALLS[choice // 5 % 5]
    flips = list(FLIP.iter_unpack(data[: len(data) - len(data) % FLIP.size]))
    with ExitStack() as stack:
        group = Engines(stack, hosts)
        for rank in range(len(hosts)):
            for count in counts[rank]:
                group.submit(rank, count, is_shared=bool(choice // 25 % 2))
        for turn in range(_TURNS * len(hosts)):
            group.drive(turn % len(hosts))
            now = [rest for when, *rest in flips if when % _TURNS == turn]
            group.relay(now)
            for flip in now:
                group.flip_on_board(*flip)
        assert flips or not any(lib.kf_engine_fault(native).kind for native in group.natives)
    for _, call, x, out in group.calls:
        state = lib.kf_call_state(call)
        if state == lib.KF_MISMATCHED:
            sides = {call.ranks[side]: ffi.string(call.descriptions[side]) for side in (0, 1)}
            assert set(sides) <= set(range(len(hosts))) and mismatch_error("all_reduce", sides)
        elif state == lib.KF_DONE:
            assert not (out == _UNWRITTEN).any(), "a call ended well with no result"
            assert flips or (out == sum(range(len(hosts) + 1))).all()
        assert (x == x[:1]).all()


def feed_rings(data):
    """Steps of 10 bytes: store a word in a ring's header, and then move some bytes."""
    size = lib.kf_link_rings_size()
    memory, buffer = mmap.mmap(-1, size), np.zeros(3 << 19, np.uint8)
    with ExitStack() as stack:
        ends = [stack.enter_context(end) for end in socket.socketpair()]
        links = [ffi.new("kf_link *", [end.fileno()]) for end in ends]
        for side, link in enumerate(links):
            lib.kf_link_attach_rings(link, ffi.from_buffer(memory), side)
        for place, length, word in struct.iter_unpack("=BB8s", data[: len(data) // 10 * 10]):
            if place & 8:
                start = (place & 1) * size // 2 + (place >> 1 & 3) * _LINE
                memory[start : start + 8] = word
            link, wanted = links[place >> 4 & 1], 1 + length * 6000
            move = lib.kf_link_send if place & 32 else lib.kf_link_receive
            assert move(link, ffi.from_buffer(buffer[-wanted:]), wanted) <= wanted
            lib.kf_link_prepare_wait(link, place & 64, place & 128)


TARGETS = {
    "engines": (feed_engines, [bytes([choice]) for choice in range(50)]),
    "rings": (feed_rings, [b"\x20\xff" + bytes(8) + b"\xd8\x01\x01" + bytes(7)]),
}
