"""The handshake, fed by hand."""

import struct

import pytest

from kungfu.transport import HandshakeError
from kungfu.transport.protocol import ForeignProtocolError, Handshake

IDENTITY = {"address": "a:1", "incarnation": b"i", "age": 0.0}
HELLO = {"nonce": b"1", "job": "", "version": 0, "kind": 0, "lane": None, "link": None, **IDENTITY}


def read(handshake, record, step=1):
    fields = None
    while record and fields is None:
        count = min(step, handshake.missing())
        fields, record = handshake.feed(record[:count]), record[count:]
    return fields


@pytest.mark.parametrize("step", [1, 4096])
def test_a_recorded_handshake_cannot_be_replayed(step):
    dialler, acceptor = Handshake(b"secret"), Handshake(b"secret")
    hello = dialler.write(**HELLO)
    assert read(acceptor, hello, step) == HELLO
    challenge = acceptor.write(nonce=b"2", rings=False, **IDENTITY)
    read(dialler, challenge, step)
    proof = dialler.write(rings=False)
    assert read(acceptor, proof, step) == {"rings": False}
    assert b"secret" not in hello + challenge + proof

    acceptor = Handshake(b"secret")
    read(acceptor, hello)
    acceptor.write(nonce=b"fresh", rings=False, **IDENTITY)
    dialler = Handshake(b"secret")
    dialler.write(**HELLO | {"nonce": b"fresh"})
    for end, record in [(acceptor, proof), (dialler, challenge)]:
        with pytest.raises(HandshakeError, match="secret differs"):
            read(end, record, step)


def test_no_changed_byte_of_a_hello_is_accepted():
    hello = Handshake(b"secret").write(**HELLO)
    for index in range(len(hello)):
        changed = hello[:index] + bytes([hello[index] ^ 1]) + hello[index + 1 :]
        with pytest.raises(HandshakeError):
            read(Handshake(b"secret"), changed + bytes(4096), 4096)


def test_other_protocols_are_known_by_their_first_bytes():
    oversized = Handshake(b"").write(**HELLO)[:9] + struct.pack("!H", 65535)
    for record in (b"G", oversized, Handshake(b"").write(nonce=1), Handshake(b"").refuse("no")):
        with pytest.raises(ForeignProtocolError):
            read(Handshake(b""), record)


def test_a_refusal_cannot_steer_the_terminal():
    dialler = Handshake(b"")
    dialler.write(**HELLO)
    with pytest.raises(HandshakeError, match=r"^no\?\[2J\?$"):
        read(dialler, Handshake(b"").refuse("no\x1b[2J\n"))
