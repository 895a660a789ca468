"""A group that does not form names the rank that it waited for."""

import asyncio

import pytest

from kungfu.collective import CollectiveTimeoutError
from kungfu.collective.membership import Membership
from support.groups import group


async def test_a_subgroup_names_the_parents_rank_that_stops_while_memory_is_shared(monkeypatch):
    send_step = Membership.send_step

    def send_no_descriptors(membership, peer, value, descriptors=()):
        if not descriptors:
            send_step(membership, peer, value)

    async with group([0, 0, 0]) as comms:
        monkeypatch.setattr(Membership, "send_step", send_no_descriptors)
        _, first, second = (
            asyncio.create_task(comm.new_group([1, 2], timeout=seconds))
            for comm, seconds in zip(comms, [60, 1, 60], strict=True)
        )
        with pytest.raises(CollectiveTimeoutError) as caught:
            await first
        assert caught.value.ranks == (2,)
        await asyncio.gather(second, return_exceptions=True)
