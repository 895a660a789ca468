"""Two workers' clients of one record, in real stores."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import pytest

from kungfu.cluster import RendezvousError
from kungfu.cluster.environment import Settings
from kungfu.cluster.membership import (
    Committed,
    HostOffer,
    JobPolicy,
    MemberClient,
    Offer,
    RecordStore,
)
from kungfu.transport.timers import Deadline

pytestmark = pytest.mark.parametrize("place", ["tcp", "file"], indirect=True)


@pytest.fixture
def members(place):
    with place.open() as store, ExitStack() as stack:
        token = RecordStore(store).open(JobPolicy(), 2, Offer("A", [HostOffer("a", 2)])).token
        settings = Settings.from_environ({})
        made = (
            MemberClient(place.job(n, 2), settings, f"{token}/{n}", lambda _: None) for n in (0, 1)
        )
        yield [stack.enter_context(closing(member)) for member in made]


def test_each_exchange_gives_only_its_own_addresses(members):
    def exchange(member, version, attempt):
        record = member.apply(Committed(version - 1))
        return member.exchange(record, attempt, f"{version}.{attempt}:{member.id}", 30)

    with ThreadPoolExecutor(2) as pool:
        # A worker whose session failed to form repeats the same attempt.
        for version, attempt in [(0, 0), (0, 0), (0, 1), (1, 0)]:
            found = list(pool.map(exchange, members, [version] * 2, [attempt] * 2))
            assert found == [[f"{version}.{attempt}:{n}" for n in (0, 1)]] * 2


def test_an_exchange_ends_with_its_version(members):
    first, second = members
    with ThreadPoolExecutor(1) as pool:
        exchange = pool.submit(first.exchange, first.record, 0, "a:1", 30)
        second.apply(Committed(0))
        with pytest.raises(RendezvousError, match="Version 0 ended before it had formed"):
            exchange.result(60)


def test_a_member_hears_of_a_new_version_but_does_not_count_on_it(members):
    first, second = members
    second.await_version_after(0)
    assert second.record.version == 0
    first.apply(Committed(0))
    deadline = Deadline(30)
    while second.wait().version == 0:
        assert deadline.time_left
    assert second.record == first.record
