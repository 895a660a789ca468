"""The framing and matching of messages, in a mailbox that is fed by hand."""

import errno
import random
from collections import Counter, defaultdict
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kungfu.native import ffi, lib
from support.fuzz_mailbox import (
    ASK,
    CHUNK,
    CREDIT,
    DATA,
    GOODBYE,
    HEADER,
    LARGEST_EAGER,
    MESSAGE,
    OFFER,
    PING,
    PONG,
    PUSH,
    SKIP,
    WINDOW,
    WITHDRAW,
    Frame,
    Mailbox,
    data,
    message,
    parse,
)

WAITING, TRANSFERRED = lib.KF_WAITING, lib.KF_TRANSFERRED
UNTIL_TAKEN = lib.KF_IN_ORDER | lib.KF_UNTIL_TAKEN
NOISE = random.Random(0).randbytes(2 * CHUNK + 5)
EAGER, LARGE = NOISE[:LARGEST_EAGER], NOISE[: LARGEST_EAGER + 1]
OVERHEAD = 512  # the credit that a message costs, beside its key, note and payload

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=75)


@pytest.fixture
def mailbox():
    with Mailbox() as mailbox:
        yield mailbox


@pytest.fixture(params=["socket", "rings"])
def peer(mailbox, request):
    return mailbox.peer().connect(rings=request.param == "rings")


@pytest.fixture
def pair(mailbox):
    """Two mailboxes' views of each other."""
    with Mailbox() as other:
        yield mailbox.peer().connect(rings=True), other.peer().connect(rings=True)


def carry(source, target, most=1 << 40):
    target.feed(stream := source.read(most))
    return stream


def settle(a, b, most=1 << 40):
    while carry(a, b, most) + carry(b, a, most):
        pass


def states(*transfers):
    return [transfer.state for transfer in transfers]


def use_up_credit(peer):
    """Sends 16 messages with no key, which leave no credit."""
    return [peer.send(b"", EAGER[OVERHEAD:]) for _ in range(16)]


# Frames


@seeded
@given(
    st.lists(
        st.tuples(
            st.binary(max_size=8) | st.just(NOISE[:1024]),
            st.sampled_from([0, 1, 2000, 65536]),
            st.integers(0, 40_000),
        ),
        max_size=8,
    ),
    st.lists(st.integers(1, 20_000), min_size=1, max_size=8),
    st.booleans(),
)
def test_frames_parse_however_the_stream_is_cut(shapes, cuts, rings):
    frames = [message(key, NOISE[size : 2 * size], NOISE[:note]) for key, note, size in shapes]
    stream, position, turn = b"".join(map(bytes, frames)), 0, 0
    with Mailbox() as mailbox:
        peer = mailbox.peer().connect(rings=rings)
        while position < len(stream):
            # Tiny cuts throughout would take long and show nothing more.
            cut = cuts[turn % len(cuts)] if turn % 64 < 63 else 20_000
            peer.feed(stream[position : position + cut])
            position, turn = position + cut, turn + 1
        for frame in frames:
            receive = peer.receive(frame.key)
            assert (receive.arrival()[4], receive.take()) == (frame.note, frame.payload)


def test_a_small_message_goes_whole_and_a_large_one_in_chunks_that_others_pass(peer):
    sends = [peer.send(b"key", payload, note=b"note") for payload in (b"", EAGER, NOISE)]
    *small, offer = peer.frames()
    assert [frame._replace(ticket=0) for frame in (*small, offer)] == [
        message(b"key", b"", b"note"),
        message(b"key", EAGER, b"note"),
        Frame(OFFER, 0, len(NOISE), b"key", b"note"),
    ]
    assert states(*sends) == [TRANSFERRED, TRANSFERRED, WAITING]
    peer.feed(Frame(ASK, offer.ticket))
    sends.append(peer.send(b"other", b"passes"))
    frames = peer.frames()
    assert frames[-1].type == DATA and b"passes" in [frame.payload for frame in frames]
    chunks = [data(offer.ticket, NOISE[start : start + CHUNK]) for start in (0, CHUNK, 2 * CHUNK)]
    assert [frame for frame in frames if frame.type == DATA] == chunks
    assert states(*sends) == [TRANSFERRED] * 4


def test_only_a_pong_answers_a_ping_and_it_ends_no_send(peer):
    ping, send = peer.post(lib.KF_PINGS), peer.send(b"x", LARGE)
    asked, offer = peer.frames()
    assert asked.type == PING
    peer.feed(Frame(ASK, asked.ticket), Frame(SKIP, asked.ticket), Frame(PONG, offer.ticket))
    assert states(ping, send) == [WAITING, WAITING]
    peer.feed(Frame(PING, 77), Frame(PONG, asked.ticket))
    assert (ping.state, peer.frames()) == (TRANSFERRED, [Frame(PONG, 77)])


@seeded
@given(
    st.lists(
        st.builds(
            Frame,
            st.integers(0, 12),
            st.integers(0, 3),
            st.sampled_from([0, 1, 5, 1 << 19, 1 << 63]),
            payload=st.binary(max_size=6),
        )
    )
)
def test_nonsense_leaves_no_receive_with_part_of_a_message(nonsense):
    with Mailbox() as mailbox:
        peer = mailbox.peer().connect()
        receive = peer.receive(b"", mailbox.buffer(5))
        peer.feed(*(frame._replace(payload=frame.payload[: frame.size]) for frame in nonsense))
        peer.die()
        if receive.state == TRANSFERRED:
            _, _, size, received, _ = receive.arrival()
            assert size == received <= 5
        else:
            assert receive.state == lib.KF_TOO_LARGE or receive.arrival() is None


# A receive waits for the key "x".
ASKED, UNASKED, FULL = Frame(OFFER, 1, 5, b"x"), Frame(OFFER, 1, 5), message(b"", EAGER[OVERHEAD:])
VIOLATIONS = {
    "junk": ([b"\xff" * 64], "malformed"),
    "type 0": ([Frame(0)], "malformed"),
    "type 12": ([Frame(12)], "unknown type"),
    "long key": ([HEADER.pack(MESSAGE, 1025, 0, 0, 0)], "malformed"),
    "long note": ([HEADER.pack(MESSAGE, 0, 65537, 0, 0)], "malformed"),
    "huge": ([Frame(MESSAGE, size=1 << 40)], "too large"),
    "not eager": ([Frame(MESSAGE, size=len(LARGE))], "credit"),
    "no credit": ([*[FULL] * 16, message(b"", b"")], "credit"),
    "huge control": ([Frame(OFFER, 1, (1 << 20) + 1)], "too large"),
    "twice": ([UNASKED, UNASKED], "repeated"),
    "unasked": ([UNASKED, Frame(DATA, 1, 5)], "nobody asked"),
    "too much": ([ASKED, data(1, b"abc"), Frame(DATA, 1, 3)], "nobody asked"),
    "unknown": ([Frame(WITHDRAW, 9)], "never offered"),
    "push of nothing": ([Frame(PUSH, 1, 5)], "credit"),
    "push of more": ([ASKED, Frame(PUSH, 1, 6)], "credit"),
    "push after data": ([ASKED, data(1, b"a"), Frame(PUSH, 1, 5)], "credit"),
    "push with no credit": ([*[FULL] * 16, UNASKED, Frame(PUSH, 1, 5)], "credit"),
}


@pytest.mark.parametrize("name", VIOLATIONS)
def test_a_peer_is_held_to_the_rules(mailbox, name):
    (*allowed, last), rule = VIOLATIONS[name]
    peer = mailbox.peer(kind=lib.KF_CONTROL).connect()
    receive = peer.receive(b"x", mailbox.buffer(5))
    peer.feed(*allowed)
    assert not peer.state.has_ended
    peer.feed(last)
    assert peer.state.has_ended and rule in ffi.string(peer.state.violation).decode()
    assert (receive.state, receive.arrival()) == (WAITING, None)


# AddressSanitizer would report a smaller one, for which malloc is tried.
@pytest.mark.parametrize("size", [(1 << 63) + 7, (1 << 64) - 1])
def test_sizes_have_64_bits_and_an_offer_allocates_nothing(mailbox, size):
    peer = mailbox.peer().connect()
    peer.feed(Frame(OFFER, 1, size, b"x"))
    for into, state in [(mailbox.buffer(1), lib.KF_TOO_LARGE), (None, lib.KF_NO_MEMORY)]:
        receive = peer.receive(b"x", into)
        assert (receive.state, receive.arrival()[2]) == (state, size)
    assert peer.frames() == []


# Credit


def test_a_small_offer_is_pushed_as_far_as_credit_returns(peer):
    sends = [*use_up_credit(peer), *(peer.send(b"x", each) for each in (b"one", LARGE, b"two"))]
    *_, one, _, two = frames = peer.frames()
    assert [frame.type for frame in frames] == [MESSAGE] * 16 + [OFFER] * 3
    peer.feed(Frame(CREDIT, size=OVERHEAD + 3))
    assert peer.frames() == []
    peer.feed(Frame(CREDIT, size=1))
    assert peer.frames() == [data(one.ticket, b"one", PUSH)]
    # This ASK has crossed the PUSH.
    peer.feed(Frame(ASK, one.ticket), Frame(CREDIT, size=WINDOW))
    assert peer.frames() == [data(two.ticket, b"two", PUSH)]
    assert states(*sends[16:]) == [TRANSFERRED, WAITING, TRANSFERRED]


@pytest.mark.parametrize("way", ["taken", "discarded", "pushed", "asked and pushed"])
def test_all_credit_returns_and_only_for_messages_that_were_claimed(peer, way):
    payload, returned = EAGER[OVERHEAD:], 0
    for ticket in range(20):
        if way == "asked and pushed":
            receive = peer.receive(b"")
        if "pushed" in way:
            peer.feed(Frame(OFFER, ticket, len(payload)), data(ticket, payload, PUSH))
        else:
            peer.feed(message(b"", payload))
        if way != "asked and pushed":
            assert peer.frames() == []
            receive = peer.receive(b"", options=lib.KF_DISPOSABLE)
        assert receive.retract() is None if way == "discarded" else receive.take() == payload
        returned += sum(frame.size for frame in peer.frames() if frame.type == CREDIT)
    assert returned == 20 * LARGEST_EAGER


def test_a_long_link_grants_more_credit_and_takes_larger_messages_unasked(mailbox):
    payload = NOISE[: 2 * LARGEST_EAGER - OVERHEAD]
    with Mailbox() as other:
        near, far = mailbox.peer().connect(), other.peer().connect(window=2 * WINDOW)
        other.run()
        settle(near, far)
        offered = near.send(b"", NOISE[: 2 * LARGEST_EAGER + 1])
        sends = [near.send(b"", payload) for _ in range(9)]
        small = [near.send(b"", NOISE[: LARGEST_EAGER - OVERHEAD]) for _ in range(17)]
        settle(near, far)
        assert states(offered, *sends) == [WAITING, *[TRANSFERRED] * 8, WAITING]
        assert states(*small) == [*[TRANSFERRED] * 16, WAITING], "as many as on a short link"
        receives = [far.receive(b"") for _ in range(10)]
        settle(near, far)
        assert [receive.take() for receive in receives[1:]] == [payload] * 9


# The options of a send


def test_a_retracted_send_ends_its_frame_from_a_copy_and_withdraws_the_rest(peer):
    send = peer.send(b"x", buffer := bytearray(NOISE))
    (offer,) = peer.frames()
    peer.feed(Frame(ASK, offer.ticket))
    send.retract()
    buffer[:] = bytes(len(buffer))
    assert peer.frames() == [data(offer.ticket, NOISE[:CHUNK]), Frame(WITHDRAW, offer.ticket)]


@pytest.mark.parametrize("ending", ["release", "retract"])
def test_a_held_send_keeps_back_the_later_ones_of_its_key(peer, ending):
    held = [peer.send(b"x", buffer := bytearray(1), lib.KF_HELD), peer.send(b"x", b"2")]
    held += [peer.send(b"x", b"3", lib.KF_HELD), peer.send(b"x", b"4", lib.KF_HELD)]
    held += [peer.send(b"y", b"y")]
    held[3].release()
    assert [frame.payload for frame in peer.frames()] == [b"y"]
    buffer[:] = b"1"
    getattr(held[0], ending)()
    assert [frame.payload for frame in peer.frames()] == [b"1", b"2"][ending == "retract" :]
    held[2].release()
    assert [frame.payload for frame in peer.frames()] == [b"3", b"4"]


def test_a_send_that_copies_never_reads_its_buffer_again(pair):
    a, b = pair
    sends = []
    # These end at once, stop in mid-frame, wait for the link, and wait for credit.
    for number in range(20):
        sends.append(a.send(b"x", buffer := bytearray(EAGER[number:]), lib.KF_COPIES))
        buffer[:] = bytes(len(buffer))
    receives = [b.receive(b"x") for _ in sends]
    settle(a, b)
    assert [receive.take() for receive in receives] == [EAGER[number:] for number in range(20)]


# The options of a receive


@pytest.mark.parametrize("options", [0, lib.KF_IN_ORDER, UNTIL_TAKEN])
def test_what_the_next_message_of_a_key_waits_for(peer, options):
    first, second = peer.receive(b"x", options=options), peer.receive(b"x")
    peer.feed(Frame(OFFER, 1, 3, b"x"), message(b"x", b"two"))
    assert second.state == (WAITING if options else TRANSFERRED)
    peer.feed(data(1, b"one"))
    assert second.state == (WAITING if options == UNTIL_TAKEN else TRANSFERRED)
    assert [first.take(), second.take()] == [b"one", b"two"]


@pytest.mark.parametrize("arrived", [0, 2, 3])
def test_a_retracted_receive_passes_on_its_message_with_the_bytes_so_far(peer, arrived):
    first = peer.receive(b"x", buffer := peer.mailbox.buffer(3), UNTIL_TAKEN)
    second = peer.receive(b"x", None, UNTIL_TAKEN)
    peer.feed(Frame(OFFER, 1, 3, b"x"), message(b"x", b"two"), data(1, b"one"[:arrived]))
    first.retract()
    buffer[:] = b"???"
    if arrived < 3:
        peer.feed(data(1, b"one"[arrived:]))
    assert (second.take(), peer.take_all(b"x"), buffer) == (b"one", [b"two"], b"???")
    assert peer.frames() == [Frame(ASK, 1)]


def test_a_withdrawal_puts_its_receive_back_in_its_old_place(peer):
    receives = [peer.receive(b"x", options=lib.KF_IN_ORDER) for _ in range(2)]
    peer.feed(Frame(OFFER, 1, 3, b"x"), data(1, b"a"), message(b"x", b"two"), Frame(WITHDRAW, 1))
    peer.feed(message(b"x", b"three"))
    assert [receive.take() for receive in receives] == [b"two", b"three"]


@pytest.mark.parametrize(("size", "note"), [(3, b"int"), (3, b"float32 and more"), (4, b"float")])
def test_a_wrong_note_leaves_the_buffer_alone_and_the_message_there(peer, size, note):
    wrong = peer.receive(b"x", buffer := peer.mailbox.buffer(size), note=note)
    # This one is withdrawn, so it is no mistake of the receiver's.
    peer.feed(Frame(OFFER, 1, 9, b"x"), Frame(WITHDRAW, 1), Frame(OFFER, 2, 3, b"x", b"float32"))
    assert (wrong.state, peer.frames()) == (WAITING, [Frame(ASK, 1), Frame(ASK, 2)])
    peer.feed(data(2, b"abc"))
    assert (wrong.state, wrong.arrival()[4], buffer) == (lib.KF_WRONG_NOTE, b"float32", bytes(size))
    right = peer.receive(b"x", buffer[:3], note=b"float")
    assert (right.take(), buffer[:3]) == (3, b"abc")


@pytest.mark.parametrize("is_supplied", [False, True])
@pytest.mark.parametrize("following", [b"small", LARGE[::-1]], ids=["small", "large"])
def test_a_buffer_is_only_for_the_message_that_it_was_asked_for(peer, is_supplied, following):
    receive = peer.receive(b"x", options=lib.KF_ASKS_BUFFER)
    assert receive.watch() == WAITING
    assert peer.feed(Frame(OFFER, 1, len(LARGE), b"x")) == [receive]
    assert (receive.state, peer.frames()) == (lib.KF_NEEDS_BUFFER, [])
    stale, buffer = receive.arrival()[0], peer.mailbox.buffer(len(LARGE))
    assert not receive.supply(stale, buffer[1:])
    if is_supplied:
        assert receive.supply(stale, buffer)
        assert (receive.state, peer.frames()) == (WAITING, [Frame(ASK, 1)])
        peer.feed(data(1, bytes(9)))
    peer.feed(Frame(WITHDRAW, 1))
    assert (receive.state, receive.arrival()) == (WAITING, None)
    peer.feed(Frame(OFFER, 2, len(following), b"x"))
    assert not receive.supply(stale, buffer)
    if following != b"small":
        assert receive.state == lib.KF_NEEDS_BUFFER
        assert receive.supply(receive.arrival()[0], len(following))
    assert peer.frames() == [Frame(ASK, 2)]
    peer.feed(data(2, following))
    assert (receive.take(), buffer) == (following, bytes(len(LARGE)))


@pytest.mark.parametrize("payload", [b"small", NOISE], ids=["small", "large"])
@pytest.mark.parametrize("carried", [0, 28, 1000, 1 << 40])
def test_a_disposable_receive_takes_its_message_with_it(pair, payload, carried):
    a, b = pair
    receive = b.receive(b"x", buffer := b.mailbox.buffer(len(payload)), lib.KF_DISPOSABLE)
    sends = [a.send(b"x", payload)]
    for _ in range(2):
        carry(a, b, carried // 2)
        carry(b, a)
    receive.retract()
    buffer[:] = bytes(len(buffer))
    sends.append(a.send(b"x", b"next"))
    settle(a, b)
    assert states(*sends, receive) == [TRANSFERRED, TRANSFERRED, lib.KF_RETRACTED]
    assert (b.take_all(b"x"), buffer) == ([b"next"], bytes(len(buffer)))
    assert not lib.kf_peer_look(b.native).held_bytes


def test_a_skipped_offer_ends_well_and_sends_no_payload(peer):
    (receive := peer.receive(b"x", options=lib.KF_DISPOSABLE)).retract()
    peer.feed(Frame(OFFER, 7, len(LARGE), b"x"))
    assert (receive.state, peer.frames()) == (lib.KF_RETRACTED, [Frame(SKIP, 7)])
    send = peer.send(b"x", LARGE)
    (offer,) = peer.frames()
    peer.feed(Frame(SKIP, offer.ticket))
    assert (send.state, peer.frames()) == (TRANSFERRED, [Frame(WITHDRAW, offer.ticket)])


# Several peers


def test_receives_from_any_peer_go_by_arrival_and_take_turns_with_named_ones(mailbox):
    peers = {number: mailbox.peer(number).connect() for number in (1, 2, 3)}
    for count, number in enumerate([2, 3, 2, 1]):
        peers[number].feed(message(b"y", b"other key"), message(b"x", bytes([count])))
    probe = mailbox.any.post(lib.KF_PROBES, b"x")
    assert (probe.state, probe.arrival()[1]) == (TRANSFERRED, 2)
    assert mailbox.any.take_all(b"x") == [b"\0", b"\1", b"\2", b"\3"]
    assert mailbox.any.post(lib.KF_PROBES, b"x").state == lib.KF_NO_MESSAGE

    receives = [each.receive(b"x") for each in (peers[1], mailbox.any, peers[2], mailbox.any)]
    for count, number in enumerate([2, 2, 1, 3]):
        peers[number].feed(message(b"x", bytes([count])))
    got = [(receive.take()[0], receive.sender) for receive in receives]
    assert got == [(2, 1), (0, 2), (1, 2), (3, 3)]


def test_a_receive_from_any_peer_outlives_a_sender_that_dies_in_mid_message(mailbox):
    dying, living = mailbox.peer(1).connect(), mailbox.peer(2).connect()
    receive = mailbox.any.receive(b"x", buffer := mailbox.buffer(4), lib.KF_IN_ORDER)
    dying.feed(bytes(message(b"x", b"dead"))[:-1])
    living.feed(message(b"x", b"live"))
    assert receive.state == WAITING
    dying.die()
    assert (receive.take(), receive.sender, buffer) == (4, 2, b"live")


def test_an_alias_hands_over_its_transfers_in_order(mailbox):
    alias, real = mailbox.peer(1), mailbox.peer(2).connect()
    real.feed(message(b"in", b"early"))
    sends = [alias.send(b"x", b"1", lib.KF_HELD), alias.send(b"x", b"2"), alias.send(b"y", b"y")]
    receives = [alias.receive(b"in"), alias.receive(b"in")]
    assert mailbox.notices() == [(1, 1 << lib.KF_PEER_TO_PEER | 1 << lib.KF_WATCH)]
    lib.kf_peer_merge(alias.native, real.native)
    sends.append(alias.send(b"x", b"3"))
    sends[0].release()
    real.feed(message(b"in", b"late"))
    assert [frame.payload for frame in real.frames()] == [b"y", b"1", b"2", b"3"]
    assert [(each.take(), each.sender) for each in receives] == [(b"early", 2), (b"late", 2)]
    assert not lib.kf_peer_look(alias.native).has_transfers


def test_a_refusal_ends_only_the_transfers_that_needed_that_dial(mailbox):
    peer = mailbox.peer()
    transfers = [peer.send(b"x", b"refused"), peer.receive(b"x")]
    peer.kind = lib.KF_CONTROL
    transfers.append(peer.send(b"x", b"spared"))
    lib.kf_peer_refuse(peer.native, lib.KF_PEER_TO_PEER)
    assert states(*transfers) == [lib.KF_REFUSED, lib.KF_REFUSED, WAITING]
    assert [frame.payload for frame in peer.connect().frames()] == [b"spared"]


# Endings


def test_a_later_message_never_passes_for_one_that_its_senders_death_cut_off(pair):
    a, b = pair
    messages = [(b"x", b"first"), (b"x", NOISE), (b"x", b"third"), (b"y", b"y")]
    sends = [a.send(key, payload) for key, payload in messages]
    settle(a, b, most=1)
    assert states(*sends) == [TRANSFERRED, WAITING, TRANSFERRED, TRANSFERRED]
    b.die()
    assert (b.take_all(b"x"), b.take_all(b"y")) == ([b"first"], [b"y"])


@pytest.mark.parametrize("rings", [False, True])
def test_a_death_at_any_byte_leaves_whole_messages_only(rings):
    frames = [message(b"x", b"one", b"n"), Frame(OFFER, 1, 3, b"x"), data(1, b"t"), data(1, b"wo")]
    stream = b"".join(map(bytes, frames))
    for cut in range(len(stream) + 1):
        with Mailbox() as mailbox:
            peer = mailbox.peer().connect(rings=rings)
            receives = [peer.receive(b"x", mailbox.buffer(3)) for _ in range(2)]
            send = peer.send(b"x", LARGE)
            peer.feed(stream[:cut])
            peer.die()
            assert (peer.state.read_error, mailbox.notices()) == (errno.EPIPE, [(1, 0)])
            lib.kf_peer_set_state(peer.native, lib.KF_GONE)
            whole = (cut >= len(bytes(frames[0]))) + (cut == len(stream))
            assert states(*receives, send) == [TRANSFERRED] * whole + [lib.KF_PEER_GONE] * (
                3 - whole
            )


def test_a_gone_peers_messages_still_reach_the_receives_behind_one_not_yet_taken(peer):
    receives = [peer.receive(b"x", options=UNTIL_TAKEN) for _ in range(3)]
    peer.feed(message(b"x", b"one"), message(b"x", b"two"), Frame(GOODBYE))
    assert peer.state.heard_goodbye and not peer.state.violation
    lib.kf_peer_set_state(peer.native, lib.KF_GONE)
    assert [receive.take() for receive in receives[:2]] == [b"one", b"two"]
    assert states(receives[2], peer.send(b"x", b"")) == [lib.KF_PEER_GONE] * 2


@pytest.mark.parametrize("says_goodbye", [False, True])
def test_a_peer_with_a_full_backlog_leaves_the_messages_whose_sends_ended(pair, says_goodbye):
    a, b = pair
    sends = [a.send(b"x", number.to_bytes(4)) for number in range(24_000)]
    settle(a, b)
    if says_goodbye:
        lib.kf_channel_leave(a.channel)
        settle(a, b)
        assert a.state.said_goodbye and b.state.heard_goodbye
    b.die()
    received = [int.from_bytes(payload) for payload in b.take_all(b"x")]
    assert received == [number for number, send in enumerate(sends) if send.state == TRANSFERRED]
    assert len(received) == WINDOW // (OVERHEAD + 1 + 4)


def test_closing_ends_everything_that_is_open():
    with Mailbox() as mailbox:
        peer, undialled = mailbox.peer(1).connect(), mailbox.peer(2)
        arrived = [peer.receive(key, options=UNTIL_TAKEN) for key in (b"taken", b"dropped")]
        at_once = [
            peer.receive(b"half", mailbox.buffer(4)),
            peer.receive(b"large", options=lib.KF_ASKS_BUFFER),
            peer.receive(b"taken"),
            peer.receive(b"abandoned", options=lib.KF_DISPOSABLE),
            mailbox.any.receive(b"never"),
            peer.send(b"held", b"", lib.KF_HELD),
            peer.send(b"held", b"behind", lib.KF_COPIES),
            peer.post(lib.KF_PINGS),
            undialled.send(b"x", b""),
        ]
        at_once[3].retract()
        # One is offered, one is in mid-frame, and one has not begun.
        flushed = [peer.send(b"x", payload, lib.KF_COPIES) for payload in (LARGE, EAGER, b"")]
        peer.feed(*(message(key, key) for key in (b"taken", b"taken", b"dropped", b"unclaimed")))
        peer.feed(Frame(OFFER, 1, len(LARGE), b"large"), bytes(message(b"half", b"half"))[:-2])
        watched = {each for each in at_once if each.watch() == WAITING}
        lib.kf_mailbox_begin_closing(mailbox.native)
        assert set(mailbox.run()) == watched
        assert states(*at_once, *flushed) == [lib.KF_CLOSED] * len(at_once) + [WAITING] * 3
        lib.kf_mailbox_close(mailbox.native)
        assert states(*flushed, peer.send(b"x", b""), peer.receive(b"x")) == [lib.KF_CLOSED] * 5
    # A transfer may outlive all else.
    assert arrived[0].take() == b"taken"


# Many at once. A scan for each would run into the timeout.


@pytest.mark.parametrize("first", ["sends", "receives"])
def test_100_000_waiting_transfers_are_matched_in_reverse(pair, first):
    a, b = pair
    keys = [number.to_bytes(4) for number in range(100_000)]
    if first == "sends":
        sends = [a.send(key, key[::-1]) for key in keys]
        settle(a, b)
    receives = [b.receive(key) for key in reversed(keys)]
    if first == "receives":
        sends = [a.send(key, key[::-1]) for key in keys]
    settle(a, b)
    assert [receive.take()[::-1] for receive in receives] == keys[::-1]
    assert set(states(*sends)) == {TRANSFERRED}


def test_100_000_sends_of_one_key_wait_and_arrive_in_order(pair):
    a, b = pair
    payloads = [number.to_bytes(4) for number in range(100_000)]
    sends = [a.send(b"x", payload) for payload in payloads]
    settle(a, b)
    receives = [b.receive(b"x") for _ in sends]
    settle(a, b)
    assert [receive.take() for receive in receives] == payloads


@pytest.mark.timeout(45)
def test_100_000_receives_give_back_their_messages_oldest_first(mailbox):
    peer = mailbox.peer().connect(rings=True)
    payloads = [number.to_bytes(4) for number in range(100_001)]
    receives = [peer.receive(b"x") for _ in payloads[1:]]
    peer.feed(*(message(b"x", payload) for payload in payloads))
    for receive in receives:
        receive.retract()
    assert peer.take_all(b"x") == payloads


@pytest.mark.timeout(45)
def test_100_000_offers_give_back_their_receives_oldest_first(mailbox):
    peer = mailbox.peer().connect(rings=True)
    payloads = [number.to_bytes(4) for number in range(100_001)]
    receives = [peer.receive(b"x") for _ in payloads]
    peer.feed(*(Frame(OFFER, ticket, 4, b"x") for ticket in range(100_000)))
    peer.feed(*(Frame(WITHDRAW, ticket) for ticket in range(100_000)))
    peer.feed(*(message(b"x", payload) for payload in payloads))
    assert [receive.take() for receive in receives] == payloads


# Random histories


class History:
    """Two senders and a receiver, whose calls and bytes take random turns.

    The model: of one sender and key, every send that was not retracted is taken once, whole and in
    order. Only a disposable receive may lose a message, and then just one.
    """

    # By key: the options of its receives, and how many may be open without upsetting the order.
    KEYS = ((b"plain", 0, 1), (b"ordered", UNTIL_TAKEN, 3), (b"disposable", lib.KF_DISPOSABLE, 1))

    def __init__(self, stack, chance):
        self.chance, self.receiver = chance, stack.enter_context(Mailbox())
        self.pairs = {
            number: (
                stack.enter_context(Mailbox()).peer().connect(rings=chance.random() < 0.3),
                self.receiver.peer(number).connect(),
            )
            for number in (1, 2)
        }
        self.sends, self.receives, self.disposals, self.released = [], [], [], []
        self.got, self.written = defaultdict(list), defaultdict(list)
        self.ballast = use_up_credit(self.pairs[1][0]) if chance.random() < 0.5 else []
        settle(*self.pairs[1])

    def send(self):
        choose, number = self.chance.choice, len(self.sends)
        size = choose([0, 1, 20, 20, 600, 600, 5000, 70_000, len(EAGER), len(LARGE), CHUNK + 9])
        send = SimpleNamespace(number=number, sender=choose([1, 1, 2]), key=choose(self.KEYS)[0])
        send.payload, options = NOISE[number:][:size], choose([0, 0, lib.KF_HELD, lib.KF_COPIES])
        send.buffer = bytearray(size if options == lib.KF_HELD else send.payload)
        peer, send.is_held = self.pairs[send.sender][0], options == lib.KF_HELD
        send.transfer = peer.send(send.key, send.buffer, options, b"note %d" % number)
        if options == lib.KF_COPIES:
            send.buffer[:] = bytes(size)
        self.sends.append(send)

    def release_sends(self):
        for send in self.sends:
            if send.is_held and send.transfer.state == WAITING:
                send.buffer[:], send.is_held = send.payload, False
                send.transfer.release()

    def retract_send(self):
        if waiting := [send for send in self.sends if send.transfer.state == WAITING]:
            (send := self.chance.choice(waiting)).transfer.retract()
            send.buffer[:] = bytes(len(send.buffer))

    def receive(self):
        choose = self.chance.choice
        key, options, most = choose(self.KEYS)
        if sum(receive.key == key for receive in self.receives) < most:
            peer = choose(
                [self.receiver.any, self.receiver.any, *(b for _, b in self.pairs.values())]
            )
            size = choose([None, None, None, 20, 5000, len(LARGE)])
            buffer = size and self.receiver.buffer(size)
            note = choose([b"", b"", b"note", b"wrong"]) if size else b""
            transfer = peer.receive(key, buffer, options | choose([0, lib.KF_ASKS_BUFFER]), note)
            self.receives.append(SimpleNamespace(key=key, buffer=buffer, transfer=transfer))

    def end_receive(self, receive, *, is_taken=False):
        self.receives.remove(receive)
        if not is_taken:
            receive.transfer.retract()
            if receive.key == b"disposable":
                self.disposals.append(receive.transfer)
        if receive.buffer is not None:
            receive.buffer[:] = bytes(len(receive.buffer))
            self.released.append(receive.buffer)

    def retract_receive(self):
        if self.receives:
            self.end_receive(self.chance.choice(self.receives))

    def collect(self):
        for receive in list(self.receives):
            transfer = receive.transfer
            if transfer.state == lib.KF_NEEDS_BUFFER:
                number, _, size, _, _ = transfer.arrival()
                receive.buffer = self.receiver.buffer(size)
                assert transfer.supply(number, receive.buffer)
            elif transfer.state == TRANSFERRED:
                self.take(receive.key, transfer, receive.buffer)
                self.end_receive(receive, is_taken=True)
            elif transfer.state != WAITING:
                assert transfer.state in (lib.KF_WRONG_NOTE, lib.KF_TOO_LARGE)
                self.end_receive(receive)

    def take(self, key, transfer, buffer=None):
        send, taken = self.sends[int(transfer.arrival()[4].split()[1])], transfer.take()
        assert (bytes(buffer[:taken]) if isinstance(taken, int) else taken) == send.payload
        self.got[transfer.sender, key].append(send.number)

    def return_credit(self):
        for _ in range(2):
            self.pairs[1][1].receive(b"").take()

    def carry(self):
        source, target = self.chance.sample(self.pairs[self.chance.choice([1, 1, 2])], 2)
        self.written[source].append(carry(source, target, int(2 ** self.chance.uniform(2, 22))))

    def settle(self):
        """All at once, since one sender's withdrawal may make a receive ask the other."""
        ways = [way for a, b in self.pairs.values() for way in [(a, b), (b, a)]]
        while any(streams := [carry(*way) for way in ways]):
            for (source, _), stream in zip(ways, streams, strict=True):
                self.written[source].append(stream)

    def run(self):
        """Returns the types of the frames that passed."""
        weights = {self.send: 12, self.release_sends: 4, self.retract_send: 3, self.receive: 15}
        weights |= {
            self.retract_receive: 5,
            self.collect: 12,
            self.return_credit: 1,
            self.carry: 48,
        }
        for action in self.chance.choices(list(weights), list(weights.values()), k=200):
            action()
        while self.receives:
            self.retract_receive()
        self.release_sends()
        for key, _, _ in self.KEYS:
            while True:
                transfer = self.receiver.any.receive(key)
                self.settle()
                if transfer.state == WAITING:
                    break
                self.take(key, transfer)
        self.check()
        return [frame.type for each in self.written.values() for frame in parse(b"".join(each))]

    def check(self):
        lost = []
        for send in self.sends:
            assert send.transfer.state in (TRANSFERRED, lib.KF_RETRACTED)
            got = self.got[send.sender, send.key]
            if send.transfer.state == TRANSFERRED and send.number not in got:
                lost.append(send.key)
        assert set(lost) <= {b"disposable"}
        assert len(lost) <= sum(transfer.state != WAITING for transfer in self.disposals)
        for (sender, key), got in self.got.items():
            sent = [send.number for send in self.sends if (send.sender, send.key) == (sender, key)]
            assert got == [number for number in sent if number in got]
        assert all(bytes(buffer) == bytes(len(buffer)) for buffer in self.released)
        self.pairs[1][1].take_all(b"")
        assert not any(lib.kf_peer_look(b.native).held_bytes for _, b in self.pairs.values())


def test_any_mix_of_cancellations_keeps_messages_whole_and_in_order():
    types = Counter()
    for seed in range(40):
        print("seed", seed)
        with ExitStack() as stack:
            types.update(History(stack, random.Random(seed)).run())
    assert set(types) == {MESSAGE, OFFER, ASK, DATA, WITHDRAW, CREDIT, PUSH, SKIP}
