"""Saved arrays, which other ranks pull with no call on the owner's side.

A saved value is never changed, only replaced, so a reply in flight stays whole. An owner answers
one question of a reader at a time. So however slow a reader is, it keeps at most one replaced value
alive. Each reply has a name of its own, and that of an interrupted request is turned away.
"""

import itertools
import math
import threading
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import msgpack

from kungfu.collective._errors import MismatchError
from kungfu.collective.p2p import _messages
from kungfu.collective.p2p._buffers import ReceiveBuffer, SendBuffer
from kungfu.collective.p2p._call import PeerCall, Steps
from kungfu.collective.p2p._notes import MISS
from kungfu.collective.p2p._open_calls import OpenCalls
from kungfu.collective.p2p._routes import QUESTION, REPLY, Route
from kungfu.native import WAITING, KungFuError, Transfer

Version = int | str | None

_KEPT_VERSIONS = 3
_MOST_NAMES_LISTED = 8


class NotSavedError(KungFuError, KeyError):
    """The owner holds no value of that name and version."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError's would put the message in quotes.


class SavedArrays:
    """Both sides of `save` and `request`: this rank's values, and its questions to others."""

    def __init__(self, calls: OpenCalls) -> None:
        self._calls, self._routes = calls, calls.routes
        # Oldest first, each after the number of the call that saved it.
        self._values: dict[str, dict[Version, tuple[int, SendBuffer]]] = {}
        self._numbers = itertools.count()
        self._unanswered: list[Transfer] = []  # the receives of interrupted requests
        # For writers. The loop reads without it, since a name's values are replaced as a whole.
        self._lock = threading.RLock()

    def clear(self) -> None:
        self._values.clear()
        self._unanswered.clear()

    def save(
        self, call: PeerCall[None], name: str, version: Version, source: SendBuffer
    ) -> Steps[None]:
        number, call.has_urgent_step = next(self._numbers), True
        yield from source.load()
        with self._lock:
            values = self._values.get(name, {}).copy()
            # A later call's array may have come sooner from its GPU.
            if version not in values or values[version][0] < number:
                values[version] = number, source
            for old in [key for key in values if key is not None][:-_KEPT_VERSIONS]:
                del values[old]
            self._values[name] = values

    def request(
        self, call: PeerCall[Any], name: str, version: Version, target: ReceiveBuffer
    ) -> Steps[Any]:
        number, rank = next(self._numbers), call.route.rank
        reply = _messages.post_receive(call, self._reply_route(call.route, number), target)
        asking = self._routes.rank.to_bytes(4) + msgpack.packb((number, name, version))
        route = self._routes.get(QUESTION, rank, "")
        question = call.post(route, _messages.UNATTENDED, asking, b"")
        try:
            misfit = yield from _messages.fill(call, reply, target)
        except BaseException:
            if question.sent:
                with self._lock:
                    waiting = (each for each in (*self._unanswered, reply) if each.state == WAITING)
                    self._unanswered = list(waiting)
            raise
        if misfit is not None and misfit.sort == MISS:
            raise NotSavedError(misfit.text)
        if misfit is not None:
            raise MismatchError(
                f"rank {rank} saved {misfit}, but out is {target.out}. "
                "Pass an out of that dtype and shape, or none."
            )
        target.take(reply)
        yield from target.store()
        return target.result()

    async def answer(self, rank: int, question: bytes) -> None:
        match msgpack.unpackb(question):
            case [int() as number, str() as name, int() | str() | None as version]:
                pass
            case _:
                raise KungFuError(f"rank {rank} sent a garbled request")
        values, miss = self._values.get(name, {}), b""
        if version in values:
            source = values[version][1]
        else:
            miss = self._explain_miss(name, version, values).encode()
            source = SendBuffer(b"", sort=MISS)
        route = self._reply_route(self._routes.get(REPLY, rank, ""), number)
        reply = PeerCall(
            self._calls, route._replace(recorder=(0, None)), math.inf, _messages.send, source, miss
        )
        with suppress(KungFuError):
            await reply.run_on_loop()

    def _reply_route(self, route: Route, number: int) -> Route:
        return route._replace(key=f"{self._routes.prefix}{REPLY.space}{number}".encode())

    def _explain_miss(self, name: str, version: Version, values: Collection[Version]) -> str:
        owner = f"rank {self._routes.rank}"
        if values:
            held = ", ".join(map(_spell, values))
            return (
                f"{owner} does not hold {_spell(version)} of {name!r}. It holds {held}. "
                f"Only the last {_KEPT_VERSIONS} versions are kept."
            )
        names = ", ".join(map(repr, list(self._values)[:_MOST_NAMES_LISTED]))
        if (unlisted := len(self._values) - _MOST_NAMES_LISTED) > 0:
            names += f" and {unlisted} more"
        return (
            f"{owner} has not saved {name!r}. It has saved {names or 'nothing'}. "
            "A request does not wait for a save: put a barrier between them."
        )


def _spell(version: Version) -> str:
    return "the unversioned value" if version is None else f"version {version!r}"
