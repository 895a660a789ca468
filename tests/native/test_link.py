import errno
import os
import random
import select
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kungfu.native import SharedMapping, create_shared, ffi, lib


class End:
    def __init__(self, sock, fd, side):
        self.socket = sock
        self.link = ffi.new("kf_link *", {"fd": sock.fileno()})
        self.mapping = None if fd is None else SharedMapping(fd, lib.kf_link_rings_size())
        if self.mapping:
            lib.kf_link_attach_rings(self.link, self.mapping.pointer, side)

    def move(self, buffer, *, sending, largest=1 << 30, seed=0):
        sizes, done = random.Random(seed), 0
        function = lib.kf_link_send if sending else lib.kf_link_receive
        pointer = ffi.from_buffer(buffer)
        while done < len(buffer):
            size = min(len(buffer) - done, sizes.randint(1, largest))
            moved = function(self.link, pointer + done, size)
            assert moved >= 0
            done += moved
            if not moved and (events := lib.kf_link_prepare_wait(self.link, not sending, sending)):
                poller = select.poll()
                poller.register(self.socket, events)
                assert poller.poll(30_000), "a wake-up was lost"


@pytest.fixture
def ends(request):
    rings = getattr(request, "param", "rings") == "rings"
    fd = create_shared(lib.kf_link_rings_size()) if rings else None
    pair = [End(sock, fd, side) for side, sock in enumerate(socket.socketpair())]
    if rings:
        os.close(fd)
    yield pair
    for end in pair:
        end.socket.close()
        if rings:
            end.mapping.close()


on_both = pytest.mark.parametrize("ends", ["socket", "rings"], indirect=True)


@on_both
@pytest.mark.parametrize("largest", [3000, 5 << 20])
def test_bytes_arrive_in_order_however_they_are_cut(ends, largest):
    sent = random.Random(1).randbytes(9_000_001)
    received = bytearray(len(sent))
    with ThreadPoolExecutor() as pool:
        sender = pool.submit(ends[0].move, sent, sending=True, largest=largest, seed=2)
        ends[1].move(received, sending=False, largest=largest, seed=3)
        sender.result()
    assert received == sent


@on_both
def test_no_wake_up_is_lost_when_both_sides_keep_sleeping(ends):
    def echo():
        word = bytearray(4)
        for _ in range(5000):
            ends[1].move(word, sending=False)
            ends[1].move(word, sending=True)

    with ThreadPoolExecutor() as pool:
        echoing = pool.submit(echo)
        for number in range(5000):
            answer = bytearray(4)
            ends[0].move(number.to_bytes(4), sending=True)
            ends[0].move(answer, sending=False)
            assert int.from_bytes(answer) == number
        echoing.result()


@on_both
def test_the_end_comes_after_the_data(ends):
    ends[0].move(b"last words", sending=True)
    ends[0].socket.close()
    received = bytearray(10)
    ends[1].move(received, sending=False)
    assert received == b"last words"
    lib.kf_link_prepare_wait(ends[1].link, True, False)
    assert lib.kf_link_receive(ends[1].link, ffi.from_buffer(received), 1) == -errno.EPIPE
    assert lib.kf_link_send(ends[1].link, b"x", 1) == -errno.EPIPE


def test_only_a_sleeper_is_woken_and_only_once(ends):
    ends[0].move(b"a", sending=True)
    assert select.select([ends[1].socket], [], [], 0)[0] == []
    assert lib.kf_link_prepare_wait(ends[1].link, True, False) == 0
    ends[1].move(bytearray(1), sending=False)
    assert lib.kf_link_prepare_wait(ends[1].link, True, False) == select.POLLIN
    ends[0].move(b"bcd", sending=True, largest=1)
    assert len(ends[1].socket.recv(16)) == 1


def test_scribbled_positions_are_an_error(ends):
    ffi.memmove(ends[0].mapping.pointer, b"\x7f" * 256, 256)
    large = ffi.from_buffer(bytearray(4 << 20))
    assert lib.kf_link_receive(ends[1].link, large, len(large)) == -errno.EPROTO
    assert lib.kf_link_send(ends[0].link, large, len(large)) == -errno.EPROTO


@pytest.mark.parametrize(("overcommit", "is_reserved"), [("0", False), ("2", True), (None, True)])
def test_shared_memory_is_reserved_where_a_page_could_be_refused_later(
    overcommit, is_reserved, tmp_path, monkeypatch
):
    if overcommit is not None:
        (tmp_path / "setting").write_text(overcommit)
    monkeypatch.setitem(create_shared.__globals__, "_OVERCOMMIT", tmp_path / "setting")
    with open(create_shared(1 << 20), "rb") as file:
        facts = os.fstat(file.fileno())
    assert (facts.st_size, facts.st_blocks * 512 >= 1 << 20) == (1 << 20, is_reserved)


def test_a_mapping_holds_no_descriptor():
    def mapped():
        return Path("/proc/self/maps").read_text().count("memfd:kungfu")

    descriptors, mappings = len(os.listdir("/proc/self/fd")), mapped()
    fd = create_shared(1 << 20)
    assert not os.get_inheritable(fd)
    with pytest.raises(OSError, match="cannot map"):
        SharedMapping(fd, 2 << 20)
    first, second = SharedMapping(fd, 1 << 20), SharedMapping(fd, 1 << 20, writable=False)
    os.close(fd)
    first.pointer[12345] = b"k"
    assert second.pointer[12345] == b"k"
    assert (len(os.listdir("/proc/self/fd")), mapped()) == (descriptors, mappings + 2)
    for mapping in (first, second, first):
        mapping.close()
    assert mapped() == mappings


def test_a_forked_child_lacks_the_mapping():
    script = """
import os
from kungfu.native import SharedMapping, create_shared
mapping = SharedMapping(create_shared(4096), 4096)
if os.fork() == 0:
    os._exit("memfd:kungfu" in open("/proc/self/maps").read())
assert os.wait()[1] == 0
"""
    subprocess.run([sys.executable, "-c", script], check=True)
