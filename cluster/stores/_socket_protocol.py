"""What our own store's client and server say to each other. docs/protocol.md describes it.

The handshake is the router's. Its first two records are signed with the job id, and only the last
two with the secret. So another job is not reported as a wrong secret, and the server proves itself
last, which gives an outsider nothing to guess the secret from.

After that, each request and its reply is a msgpack value behind its length.
"""

import hashlib
import os
import struct
from typing import Any

import msgpack

from kungfu.transport.protocol import HandshakeFormat

# Never change the magic: every release answers to it, and so can be told apart at once.
HANDSHAKE = HandshakeFormat(b"KFSTORE1", [{"nonce": bytes}, {"nonce": bytes}, {}, {}])
LENGTH = struct.Struct("!I")
LARGEST_MESSAGE = 64 * 1024 * 1024


def job_digest(job_id: str) -> bytes:
    return hashlib.sha256(os.fsencode(job_id)).digest()


def pack(message: Any) -> bytes:
    body: bytes = msgpack.packb(message)
    return LENGTH.pack(len(body)) + body


def abstract_address(name: str) -> str:
    """The Unix socket of unix://NAME. It is hashed, since a socket's name holds only 107 bytes."""
    return f"\0kungfu-store-{os.geteuid()}-{job_digest(name).hex()[:32]}"
