"""The four signed records that open every connection to a router or to our store. Free of I/O.

    dialler                                   acceptor
    HELLO      nonce, job, identity, purpose  ->
               <-  nonce, identity, rings?    CHALLENGE
    PROOF      rings? (with their memory)     ->
               <-  rings?, busy?, offset      WELCOME

A record has this layout. Integers are big-endian, and the body is a msgpack map.

    magic | protocol version (u16) | step (u8) | length of the rest (u16) | HMAC (32 bytes) | body

The HMAC is HMAC-SHA256, under the job's secret, of the previous record's HMAC and of this record's
other bytes. So the challenge proves the acceptor, and the proof the dialler, each against the
other's fresh nonce. A replayed hello gets no further than the challenge. Nothing is unpacked before
its HMAC is checked. An acceptor that disagrees on the secret, the job, a version or TLS answers
with a refusal, which has its reason in UTF-8 in place of the HMAC and the body.

The picture shows a router's records. Their fields, which `_ROUTER_FORMAT` lists, mean:

    address          the router's own name for itself, which a dialler may have spelled otherwise
    incarnation      16 random bytes, drawn once by each router
    age              the router's age in seconds, which shows whether it began after a loss
    job, version     the job's id, and the version of its membership
    kind             a `Kind`, or WATCH
    lane             a name, if the connection is lent out whole, or nil if frames follow
    link             nil, or the resumable link that it is for (`connections/_resuming.py`)
    received, ended  the answer about that link
    rings            in the challenge, that the acceptor would take them; in the proof, that their
                     memfd comes with this record; in the welcome, that they are in use
    busy             the acceptor is closing, or has too many unclaimed lanes: dial again
"""

import hmac
import struct
from collections.abc import Mapping, Sequence
from contextlib import suppress
from types import NoneType
from typing import Any, NamedTuple

import msgpack

from kungfu.transport.errors import HandshakeError
from kungfu.transport.secret import HOW_TO_SHARE

PROTOCOL_VERSION = 6
# The steps after the hello count on from it.
REFUSAL, HELLO = 0, 1

_LONGEST_RECORD = 4096
_TAG_LENGTH = 32


class HandshakeFormat(NamedTuple):
    """The bytes that begin a service's records, and the types of the fields of all four."""

    magic: bytes
    fields: Sequence[Mapping[str, type | tuple[type, ...]]]


_IDENTITY = {"nonce": bytes, "address": str, "incarnation": bytes, "age": float}
_ROUTER_FORMAT = HandshakeFormat(
    b"KungFu",
    [
        {**_IDENTITY, "job": str, "version": int, "kind": int}
        | {"lane": (bytes, NoneType), "link": (list, NoneType)},
        {**_IDENTITY, "rings": bool},
        {"rings": bool},
        {"rings": bool, "busy": bool, "received": int, "ended": (str, NoneType)},
    ],
)


class ForeignProtocolError(HandshakeError):
    """The other end speaks something else, so it gets no explanation."""


class ProtocolVersionError(HandshakeError):
    """The other end is of another release. `hello` is what it said, if it knew the secret."""

    hello: Any = None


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
    """One end's state in a handshake.

    To read a record, `feed` at most `missing()` bytes at a time until it returns the fields.
    Both ends may replace `secret` between the same two records.
    """

    def __init__(self, secret: bytes, service: HandshakeFormat = _ROUTER_FORMAT) -> None:
        self.secret = secret
        self.step = HELLO
        self._magic, self._fields = service
        # All before the HMAC. This much stays the same in every version of the protocol, so that a
        # mismatch can be explained.
        self._prelude = struct.Struct(f"!{len(self._magic)}sHBH")
        self._last_tag = b""
        self._record = b""

    def write(self, **fields: Any) -> bytes:
        body: bytes = msgpack.packb(fields)
        length = _TAG_LENGTH + len(body)
        prelude = self._prelude.pack(self._magic, PROTOCOL_VERSION, self.step, length)
        return prelude + self._sign(prelude, body) + body

    def refuse(self, reason: str) -> bytes:
        """The record that ends the handshake. It has no HMAC, since the secret may differ."""
        text = reason.encode()[:_LONGEST_RECORD]
        return self._prelude.pack(self._magic, PROTOCOL_VERSION, REFUSAL, len(text)) + text

    def missing(self) -> int:
        """How many bytes to read next. Reading no more leaves what follows in the socket."""
        whole = self._prelude.size
        if len(self._record) >= whole:
            whole += self._prelude.unpack_from(self._record)[3]
        return whole - len(self._record)

    def feed(self, data: bytes) -> dict[str, Any] | None:
        self._record += data
        if not self._magic.startswith(self._record[: len(self._magic)]):
            raise ForeignProtocolError("the other end is not a KungFu router. Check the port.")
        if len(self._record) < self._prelude.size:
            return None
        _, protocol, step, length = self._prelude.unpack_from(self._record)
        if protocol != PROTOCOL_VERSION:
            self._refuse_release(protocol, step, length)
            return None
        if length > _LONGEST_RECORD or step not in (self.step, REFUSAL):
            raise ForeignProtocolError("the other end sent a malformed handshake")
        if self.missing():
            return None
        record, self._record = self._record, b""
        return self._open(step, record[: self._prelude.size], record[self._prelude.size :])

    def _refuse_release(self, protocol: int, step: int, length: int) -> None:
        """Raises, but first reads a router's hello to its end. Every release signs it alike.

        That tells a member of the job from a stranger, so a group that waits for it fails at once.
        """
        error = ProtocolVersionError(
            f"the protocol version differs: {protocol} against {PROTOCOL_VERSION}. "
            "Install the same release of KungFu everywhere."
        )
        is_hello = step == self.step == HELLO and length <= _LONGEST_RECORD
        if is_hello and self._magic == _ROUTER_FORMAT.magic:
            if self.missing():
                return
            prelude, rest = self._record[: self._prelude.size], self._record[self._prelude.size :]
            if hmac.compare_digest(rest[:_TAG_LENGTH], self._sign(prelude, rest[_TAG_LENGTH:])):
                with suppress(ValueError, msgpack.UnpackException):
                    error.hello = msgpack.unpackb(rest[_TAG_LENGTH:])
        raise error

    def _open(self, step: int, prelude: bytes, rest: bytes) -> dict[str, Any]:
        if step == REFUSAL:
            if self.step == HELLO:
                raise ForeignProtocolError("the other end began with a refusal")
            reason = rest.decode(errors="replace")
            raise HandshakeError("".join(c if c.isprintable() else "?" for c in reason))
        tag, body = rest[:_TAG_LENGTH], rest[_TAG_LENGTH:]
        if not hmac.compare_digest(tag, self._sign(prelude, body)):
            raise HandshakeError(f"the job secret differs. {HOW_TO_SHARE}")
        try:
            fields: dict[str, Any] = msgpack.unpackb(body)
            expected = self._fields[step - HELLO]
            if all(isinstance(fields[key], types) for key, types in expected.items()):
                return fields
        except (ValueError, TypeError, KeyError, msgpack.UnpackException):
            pass
        raise ForeignProtocolError("the other end sent a malformed handshake")

    def _sign(self, prelude: bytes, body: bytes) -> bytes:
        self.step += 1
        # Not `hmac.digest`: it drops the GIL, and a daemon thread inside it can crash the exit.
        self._last_tag = hmac.new(self.secret, self._last_tag + prelude + body, "sha256").digest()
        return self._last_tag
