"""The parts that do no I/O, fed by hand."""

import random
import struct

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kungfu.transport import HandshakeError, Kind, TransportError
from kungfu.transport.errors import ProtocolError
from kungfu.transport.protocol import (
    ForeignProtocolError,
    Handshake,
    Inbox,
    Mailbox,
    Message,
    Outbox,
    Receive,
    Send,
    frames,
)

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


class End:
    def __init__(self, kind=Kind.PEER_TO_PEER):
        self.kind, self.mailbox, self.outbox = kind, Mailbox(), Outbox()
        self.inbox = Inbox("peer", kind, self.mailbox, self.outbox)
        self.parser = frames.FrameParser(self.inbox.on_frame)

    def feed(self, data):
        while data:
            space = self.parser.space()
            count = min(len(space), len(data))
            space[:count], data = data[:count], data[count:]
            del space
            self.parser.fill(count)

    def write_to(self, other, most=1 << 30):
        piece = self.outbox.pending()
        if piece is not None:
            data = bytes(piece[:most])
            self.outbox.advance(len(data))
            other.feed(data)
        return piece is not None

    def send(self, name, payload):
        call = Send(name, memoryview(payload))
        self.outbox.submit(call)
        return call

    def receive(self, name, into=None):
        call = Receive(self.mailbox, (self.kind, name), into and memoryview(into))
        self.mailbox.post(call, "peer")
        return call


def settle(a, b, most=1 << 30):
    while a.write_to(b, most) | b.write_to(a, most):
        pass


@seeded
@given(
    st.lists(st.tuples(st.binary(max_size=1024), st.integers(0, 40_000)), max_size=8),
    st.lists(st.integers(1, 20_000), min_size=1, max_size=8),
)
def test_frames_parse_however_the_stream_is_cut(messages, cuts):
    payloads = [random.Random(size).randbytes(size) for _, size in messages]
    # Spelled out as docs/protocol.md has it, without the encoder.
    stream = b"".join(
        b"\x01" + len(name).to_bytes(2) + bytes(8) + size.to_bytes(8) + name + payload
        for (name, size), payload in zip(messages, payloads, strict=True)
    )
    end, position, turn = End(), 0, 0
    while position < len(stream):
        # Tiny cuts throughout would take long and show nothing more.
        cut = cuts[turn % len(cuts)] if turn % 64 < 63 else 5000
        end.feed(stream[position : position + cut])
        position, turn = position + cut, turn + 1
    assert [end.receive(name).message.take() for name, _ in messages] == payloads


@settings(seeded, max_examples=300)
@given(st.integers(0, 1 << 32))
def test_any_mix_of_cancellations_keeps_messages_whole_and_in_order(seed):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(frames, "LARGEST_EAGER_MESSAGE", 40)
        patch.setattr(frames, "CHUNK", 25)
        patch.setattr(frames, "CREDIT_WINDOW", 2000)
        patch.setattr(frames, "LARGEST_JOINED_PAYLOAD", 10)
        run_random_history(random.Random(seed))


def run_random_history(chance):
    a, b, names = End(), End(), [b"x", b"y"]
    sends, retracted, released = [], set(), []
    posted, got = {}, {name: [] for name in names}

    def collect(name):
        if name not in posted:
            posted[name] = b.receive(name, chance.choice([None, bytearray(120)]))
        elif posted[name].done:
            got[name].append(bytes(posted.pop(name).message.take()))

    for number in range(200):
        name, action = chance.choice(names), chance.random()
        if action < 0.15:
            payload = bytes([number]) + chance.randbytes(chance.randrange(100))
            buffer = bytearray(payload)
            sends.append((name, payload, buffer, a.send(name, buffer)))
        elif action < 0.2 and (waiting := [entry for entry in sends if not entry[3].done]):
            _, payload, buffer, call = chance.choice(waiting)
            call.retract()
            buffer[:] = b"!" * len(buffer)
            retracted.add(payload)
        elif action < 0.27 and name in posted:
            call = posted.pop(name)
            call.retract()
            if call.into is not None:
                call.into[:] = b"?" * 120
                released.append(call.into)
        elif action < 0.45:
            collect(name)
        else:
            writer, reader = chance.choice([(a, b), (a, b), (b, a)])
            writer.write_to(reader, chance.randint(1, 60))
    for _ in range(2 * len(sends) + 2):
        settle(a, b)
        for name in names:
            collect(name)

    for name in names:
        sent = [payload for other, payload, _, _ in sends if other == name]
        assert got[name] == [p for p in sent if p not in retracted or p in got[name]]
    assert all(call.done or payload in retracted for _, payload, _, call in sends)
    assert all(buffer == b"?" * 120 for buffer in released)


@seeded
@given(
    st.lists(
        st.tuples(
            st.integers(0, 10),
            st.integers(0, 3),
            st.sampled_from([0, 1, 5, 1 << 19, 1 << 63]),
            st.binary(max_size=6),
        )
    )
)
def test_nonsense_raises_only_protocol_errors(nonsense):
    end = End()
    receive = end.receive(b"", into=bytearray(5))
    try:
        for frame, ticket, size, extra in nonsense:
            end.feed(frames.encode(frame, ticket, size) + extra[:size])
    except ProtocolError:
        pass
    end.inbox.end()
    assert receive.message is None or receive.message.complete


@pytest.mark.parametrize(
    "stream",
    [
        b"\xff" * 64,
        frames.encode(frames.MESSAGE, size=1 << 40),
        (frames.encode(frames.MESSAGE, size=1 << 18) + bytes(1 << 18)) * 16,
        frames.encode(frames.OFFER, 1, 1 << 21),
        frames.encode(frames.OFFER, 1, 5) * 2,
        frames.encode(frames.OFFER, 1, 5) + frames.encode(frames.DATA, 1, 5),
        frames.encode(frames.WITHDRAW, 9),
    ],
    ids=["junk", "huge", "no credit", "huge control", "twice", "unasked", "unknown"],
)
def test_a_peer_is_held_to_the_rules(stream):
    with pytest.raises(ProtocolError):
        End(Kind.CONTROL).feed(memoryview(stream))


def test_sizes_have_64_bits_and_an_offer_allocates_nothing():
    end = End()
    end.feed(frames.encode(frames.OFFER, 1, (1 << 62) + 7, b"x"))
    assert f"has {(1 << 62) + 7} bytes" in str(end.receive(b"x", bytearray(1)).error)
    assert isinstance(end.receive(b"x").error, MemoryError)


def test_a_later_message_never_passes_for_one_that_its_senders_death_cut_off():
    a, b = End(), End()
    for name, payload in [(b"x", b"first"), (b"x", bytes(1 << 20)), (b"x", b"third"), (b"y", b"y")]:
        a.send(name, payload)
    settle(a, b, most=1)
    b.inbox.end()
    assert b.receive(b"x").message.take() == b"first"
    assert not b.receive(b"x").done
    assert b.receive(b"y").message.take() == b"y"


def test_too_many_waiting_sends_are_refused_and_the_rest_arrive():
    a, b = End(), End()
    sends = [a.send(b"x", number.to_bytes(4)) for number in range(frames.MOST_WAITING_SENDS + 1)]
    assert isinstance(sends.pop().error, TransportError)
    settle(a, b)
    receives = [b.receive(b"x") for _ in sends]
    settle(a, b)
    assert [int.from_bytes(call.message.take()) for call in receives] == list(range(len(sends)))


@pytest.mark.parametrize("says_goodbye", [False, True])
def test_a_peer_with_a_full_backlog_goes_without_a_scan_for_each_offer(says_goodbye, monkeypatch):
    a, b, sends = End(), End(), []
    for number in range(24_000):
        sends.append(a.send(b"x", number.to_bytes(4)))
        settle(a, b)
    monkeypatch.setattr(Message, "__eq__", lambda *_: pytest.fail("the queue was scanned"))
    if says_goodbye:
        a.outbox.leave()
        settle(a, b)
    b.inbox.end()
    received = []
    while (call := b.receive(b"x")).done:
        received.append(int.from_bytes(call.message.take()))
    assert received == [number for number, send in enumerate(sends) if send.done]
    assert len(received) == frames.CREDIT_WINDOW // frames.credit_cost(b"x", 4)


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
    oversized = struct.pack("!6sHBH", b"KungFu", 3, 1, 65535)
    for record in (b"G", oversized, Handshake(b"").write(nonce=1), Handshake(b"").refuse("no")):
        with pytest.raises(ForeignProtocolError):
            read(Handshake(b""), record)


def test_a_refusal_cannot_steer_the_terminal():
    dialler = Handshake(b"")
    dialler.write(**HELLO)
    with pytest.raises(HandshakeError, match=r"^no\?\[2J\?$"):
        read(dialler, Handshake(b"").refuse("no\x1b[2J\n"))
