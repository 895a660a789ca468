"""Routes: all that a group works out once for the calls of one verb, name and rank.

A message's key is 16 hex digits of a hash of the group's label, its verb's `space`, and its name.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

from kungfu.collective.arguments import check_name, check_rank
from kungfu.collective.p2p._notes import DTYPE_NOTES, spell_end
from kungfu.native import address_of, journal_label, lib
from kungfu.transport.routing import Members, PeerTable

# A script may use each name only once.
_ROUTES_KEPT = 2048
_SEND = lib.KF_PEER_TO_PEER | lib.KF_SENDS
# One message of a name is matched at a time. So a receive that is cancelled, or whose `out` is
# wrong, leaves its message to the next.
_RECEIVE = lib.KF_PEER_TO_PEER | lib.KF_RECEIVES | lib.KF_IN_ORDER


class Verb:
    """A kind of call. `space` keeps its names apart from those of others on the wire."""

    def __init__(self, label: str, role: str, mode: int, space: str, hint: str) -> None:
        self.label, self.role, self.mode, self.space, self.hint = label, role, mode, space, hint


_NOT_RECEIVING = "Does that rank receive with this name?"
_NOT_SENDING = "Does that rank send with this name?"
_NOT_ANSWERING = "Is that rank frozen, or holding the GIL?"
SEND = Verb("send{name} to {rank}", "dst", _SEND, "m", _NOT_RECEIVING)
RECV = Verb("recv{name} from {rank}", "src", _RECEIVE, "m", _NOT_SENDING)
RECV_ANY = Verb("recv{name} from any rank", "", _RECEIVE, "m", "Does any rank send with this name?")
PROBE = Verb("probe{name} from {rank}", "src", lib.KF_PEER_TO_PEER | lib.KF_PROBES, "m", "")
PROBE_ANY = Verb("probe{name} from any rank", "", PROBE.mode, "m", "")
_QUEUE_FULL = "The queue is full. Does that rank get from it?"
_QUEUE_EMPTY = "Does that rank put to this queue?"
PUT = Verb("put on queue {label} to {rank}", "dst", _SEND, "q", _QUEUE_FULL)
GET = Verb("get on queue {label} from {rank}", "src", _RECEIVE, "q", _QUEUE_EMPTY)
SAVE = Verb("save {label} on {rank}", "rank", 0, "", "Is a kernel stuck on the array's stream?")
REQUEST = Verb(
    "request {label} from {rank}", "rank", _RECEIVE | lib.KF_DISPOSABLE, "", _NOT_ANSWERING
)
REPLY = Verb("the reply to {rank}", "rank", _SEND, "!", "")
QUESTION = Verb("", "rank", lib.KF_CONTROL | lib.KF_SENDS, "?", "")
PING = Verb("ping to {rank}", "rank", lib.KF_CONTROL | lib.KF_PINGS, "", _NOT_ANSWERING)
_NO_HANDLER = "Has that rank a handler for this name?"
CONTROL = Verb("send_control {label} to {rank}", "dst", QUESTION.mode, "c", _NO_HANDLER)


@cache
def exchange_with(src: int | None) -> Verb:
    """The sending half of a `sendrecv`."""
    hint = "Do those ranks send and receive with this name?"
    return Verb(f"sendrecv{{name}} to {{rank}} and from rank {src}", "dst", _SEND, "m", hint)


class Route(NamedTuple):
    """C reads the fields up to `take_over` by position, to repeat a blocking call."""

    peer: int  # the address of a `kf_peer`
    mode: int
    key: bytes
    note_end: bytes
    dtype_notes: dict[Any, bytes]
    recorder: tuple[int, object]
    journal_label: bytes
    yields: bool  # whether a waiter must leave its core to others
    take_over: Callable[..., Any]  # gets a call that is slow or has failed
    peer_owner: object
    rank: int | None  # None for any
    label: str
    hint: str


class Routes:
    """Makes and caches a group's routes, for any thread."""

    def __init__(
        self,
        peers: PeerTable,
        addresses: Sequence[str],
        rank: int,
        label: str,
        recorder: Any,
        yields: bool,
        take_over: Callable[..., Any],
    ) -> None:
        self.peers, self.members, self.rank = peers, Members(peers, addresses), rank
        self.size = len(addresses)
        # Of fixed length, so that no choice of names can make two groups collide.
        self.prefix = hashlib.blake2b(label.encode(), digest_size=8).hexdigest()
        self.note_ends = spell_end(False, rank), spell_end(True, rank)
        self._recorder = address_of(recorder) if recorder else 0, recorder
        self._yields, self._take_over = yields, take_over
        # By verb, name and rank. C looks in the tables for SEND and RECV.
        self.tables: dict[Verb, dict[Any, dict[Any, Route]]] = {SEND: {}, RECV: {}}
        self._count = 0
        self.is_closed = False

    def get(self, verb: Verb, rank: Any, name: Any) -> Route:
        """Checks `rank` and `name`. Only the name of a queue may be an integer."""
        # A float or a bool would pass for the integer that it equals.
        if type(rank) is int and type(name) is str:
            try:
                return self.tables[verb][name][rank]
            except KeyError:
                pass
        rank = check_rank(rank, self.size, verb.role) if verb.role else 0
        name = name if verb.space == "q" else check_name(name)
        if route := self.tables.setdefault(verb, {}).get(name, {}).get(rank):
            return route
        route = self._make(verb, rank, name)
        # A send to oneself is queued, which C does not do.
        if verb is not SEND or rank != self.rank:
            self._count += 1
            self.tables[verb].setdefault(name, {})[rank] = route
            # Afterwards, since another thread may be closing. C does not ask.
            if self._count > _ROUTES_KEPT or self.is_closed:
                self.clear()
        return route

    def clear(self) -> None:
        self._count = 0
        for table in tuple(self.tables.values()):
            table.clear()

    def _make(self, verb: Verb, rank: int, name: int | str) -> Route:
        quoted = repr(name)
        label = verb.label.format(name=name and f" {quoted}", label=quoted, rank=f"rank {rank}")
        peer = self.members.get(rank) if verb.role else None
        space = verb.space if isinstance(name, str) else "n"
        return Route(
            peer.handle if peer else self.peers.mailbox.any_peer,
            verb.mode,
            f"{self.prefix}{space}{name}".encode(),
            self.note_ends[0] if verb.mode & lib.KF_SENDS else b"",
            DTYPE_NOTES,
            self._recorder,
            journal_label(label),
            # The answers to these need other threads to run.
            self._yields or verb in (REQUEST, PING),
            self._take_over,
            peer,
            rank if peer else None,
            label,
            verb.hint,
        )
