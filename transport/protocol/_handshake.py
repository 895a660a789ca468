"""The four records that open every connection, free of I/O.

    dialler                                   acceptor
    HELLO      nonce, job, identity, purpose  ->
               <-  nonce, identity, rings?    CHALLENGE
    PROOF      rings? (with their memory)     ->
               <-  rings?, busy?              WELCOME

Each record carries an HMAC, under the job's secret, of itself and of the record before it. So the
challenge proves the acceptor, and the proof the dialler, each against the other's fresh nonce. A
hello can be replayed, and earns only patience. Nothing is unpacked before its HMAC is checked.
"""

import hmac
import struct
from typing import Any

import msgpack

from kungfu.transport.errors import HandshakeError
from kungfu.transport.secret import HOW_TO_SHARE

PROTOCOL_VERSION = 2
REFUSAL, HELLO, CHALLENGE, PROOF, WELCOME = range(5)

_MAGIC = b"KungFu"
# This much stays the same in every version of the protocol, so that a mismatch can be explained.
_PRELUDE = struct.Struct("!6sHBH")  # magic, protocol version, step, length of what follows
_LONGEST_RECORD = 4096
_TAG_LENGTH = 32

_FIELDS: dict[int, dict[str, type | tuple[type, ...]]] = {
    HELLO: {
        "nonce": bytes,
        "job": str,
        "version": int,
        "address": str,
        "incarnation": bytes,
        "age": float,
        "kind": int,
        "lane": (bytes, type(None)),
    },
    CHALLENGE: {"nonce": bytes, "address": str, "incarnation": bytes, "age": float, "rings": bool},
    PROOF: {"rings": bool},
    WELCOME: {"rings": bool, "busy": bool},
}


class ForeignProtocolError(HandshakeError):
    """The other end is no KungFu router, so it gets no explanation."""


def refusal(reason: str) -> bytes:
    """Carries no HMAC, because the secret may be what differs."""
    text = reason.encode()[:_LONGEST_RECORD]
    return _PRELUDE.pack(_MAGIC, PROTOCOL_VERSION, REFUSAL, len(text)) + text


def check_membership(hello: dict[str, Any], job_id: str, version: int) -> None:
    if hello["job"] != job_id:
        raise HandshakeError(
            f"the job id differs: the dialler has {hello['job']!r}, the listener {job_id!r}. "
            "Is the address left over from another job?"
        )
    if hello["version"] != version:
        raise HandshakeError(
            f"the membership version differs: the dialler has {hello['version']}, "
            f"the listener {version}. One of them missed a change of members."
        )


class Handshake:
    """One end. To read a record, `feed` at most `missing()` bytes at a time until it returns."""

    def __init__(self, secret: bytes) -> None:
        self._secret = secret
        self._last_tag = b""
        self._record = b""
        self._step = HELLO

    def write(self, **fields: Any) -> bytes:
        body: bytes = msgpack.packb(fields)
        prelude = _PRELUDE.pack(_MAGIC, PROTOCOL_VERSION, self._step, _TAG_LENGTH + len(body))
        return prelude + self._sign(prelude, body) + body

    def missing(self) -> int:
        """Reading no further leaves what follows the handshake in the socket."""
        whole = _PRELUDE.size
        if len(self._record) >= whole:
            whole += _PRELUDE.unpack_from(self._record)[3]
        return whole - len(self._record)

    def feed(self, data: bytes) -> dict[str, Any] | None:
        self._record += data
        if not _MAGIC.startswith(self._record[: len(_MAGIC)]):
            raise ForeignProtocolError("the other end is not a KungFu router. Check the port.")
        if len(self._record) < _PRELUDE.size:
            return None
        _, protocol, step, length = _PRELUDE.unpack_from(self._record)
        if protocol != PROTOCOL_VERSION:
            raise HandshakeError(
                f"the protocol version differs: {protocol} against {PROTOCOL_VERSION}. "
                "Install the same release of KungFu everywhere."
            )
        if length > _LONGEST_RECORD or step not in (self._step, REFUSAL):
            raise ForeignProtocolError("the other end sent a malformed handshake")
        if self.missing():
            return None
        record, self._record = self._record, b""
        return self._open(step, record[: _PRELUDE.size], record[_PRELUDE.size :])

    def _open(self, step: int, prelude: bytes, rest: bytes) -> dict[str, Any]:
        if step == REFUSAL:
            if self._step == HELLO:
                raise ForeignProtocolError("the other end began with a refusal")
            reason = rest.decode(errors="replace")
            raise HandshakeError("".join(c if c.isprintable() else "?" for c in reason))
        tag, body = rest[:_TAG_LENGTH], rest[_TAG_LENGTH:]
        if not hmac.compare_digest(tag, self._sign(prelude, body)):
            raise HandshakeError(f"the job secret differs. {HOW_TO_SHARE}")
        try:
            fields: dict[str, Any] = msgpack.unpackb(body)
            if all(isinstance(fields[key], types) for key, types in _FIELDS[step].items()):
                return fields
        except (ValueError, TypeError, KeyError, msgpack.UnpackException):
            pass
        raise ForeignProtocolError("the other end sent a malformed handshake")

    def _sign(self, prelude: bytes, body: bytes) -> bytes:
        self._step += 1
        self._last_tag = hmac.digest(self._secret, self._last_tag + prelude + body, "sha256")
        return self._last_tag
