"""What our own store's client and server say to each other.

The handshake has fixed sizes, so that a stranger cannot make either side allocate:

    client: MAGIC, challenge, digest of the job id
    server: MAGIC, verdict, challenge
    client: proof
    server: verdict, proof

The server proves itself last, so a stranger gets nothing to guess the secret from. After that,
each request and its reply is a msgpack value behind its length.
"""

import hashlib
import hmac
import os
import struct
from typing import Any

import msgpack

MAGIC = b"KFSTORE1"
CHALLENGE_SIZE = 16
DIGEST_SIZE = 32
ACCEPTED, OTHER_JOB, OTHER_SECRET = b"A", b"J", b"S"
LENGTH = struct.Struct("!I")
LARGEST_MESSAGE = 64 * 1024 * 1024


def job_digest(job_id: str) -> bytes:
    return hashlib.sha256(os.fsencode(job_id)).digest()


def prove(secret: bytes, role: bytes, transcript: bytes) -> bytes:
    return hmac.digest(secret, MAGIC + role + transcript, "sha256")


def pack(message: Any) -> bytes:
    body: bytes = msgpack.packb(message)
    return LENGTH.pack(len(body)) + body


def unpack(body: bytes) -> Any:
    return msgpack.unpackb(body)


def abstract_address(name: str) -> str:
    """Hashed, since a socket's name holds only 107 bytes."""
    return f"\0kungfu-store-{os.geteuid()}-{job_digest(name).hex()[:32]}"
