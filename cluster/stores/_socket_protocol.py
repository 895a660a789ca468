"""What our own store's client and server say to each other.

The handshake is the router's. Its first two records are signed with the job id's SHA-256, and only
the last two with the secret. So another job is not reported as a wrong secret, which would end a
job that is forming. And the server proves itself last, which gives an outsider nothing to guess the
secret from.

After that, each request and its reply is a msgpack value behind a header with checksums. Requests
are numbered, and the last two records name the client and the server. So a request can be sent
again on a new connection, to the same server, which applies it once.

    [number, "get", keys]                     their values
    [number, "set", key, value]               true. Nil deletes
    [number, "swap", key, expected, value]    whether the key held `expected`, and so was set
    [number, "wait", {key: known}, seconds]   a map of the keys that differ from `known` to their
                                              values, as soon as any does

Nil stands for an absent key. A bad checksum ends the connection.
"""

import hashlib
import os
import struct
import zlib
from typing import Any

import msgpack

from kungfu.transport.protocol import HandshakeFormat

# Never change the magic: every release answers to it, and so can be told apart at once.
# Version 1 had another handshake behind it, and its clients take a later server for another job's.
HANDSHAKE = HandshakeFormat(b"KFSTORE1", [{"nonce": bytes}] * 2 + [{"id": bytes}] * 2)
# The body's length, the CRC-32 of that length, and that of the body.
HEADER = struct.Struct("!III")
LARGEST_MESSAGE = 64 * 1024 * 1024


def job_digest(job_id: str) -> bytes:
    return hashlib.sha256(os.fsencode(job_id)).digest()


def pack(message: Any) -> bytes:
    return seal(msgpack.packb(message))


def seal(body: bytes) -> bytes:
    return HEADER.pack(len(body), zlib.crc32(len(body).to_bytes(4)), zlib.crc32(body)) + body


def body_length(header: bytes) -> int:
    """Checks the length first, since a damaged one would have us wait for bytes that never come."""
    length, checksum, _ = HEADER.unpack(header)
    _check(header[:4], checksum)
    return int(length)


def unpack(header: bytes, body: bytes) -> Any:
    _check(body, HEADER.unpack(header)[2])
    return msgpack.unpackb(body)


def _check(data: bytes, checksum: int) -> None:
    if zlib.crc32(data) != checksum:
        raise ConnectionError("a message was damaged on its way")


def abstract_address(name: str) -> str:
    """The Unix socket of unix://NAME. It is hashed, since a socket's name holds only 107 bytes."""
    return f"\0kungfu-store-{os.geteuid()}-{job_digest(name).hex()[:32]}"
