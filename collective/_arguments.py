"""Checks of what users pass to a group, made on their own thread and before anything is sent."""

from collections.abc import Iterable, Sequence
from typing import Any

from kungfu.collective._p2p._arguments import check_name, check_rank, check_timeout
from kungfu.transport import join_address, split_address

__all__ = ["check_addresses", "check_name", "check_rank", "check_ranks", "check_timeout"]


def check_ranks(ranks: Iterable[Any], size: int) -> list[int]:
    if not isinstance(ranks, Iterable) or isinstance(ranks, str):
        raise TypeError(f"ranks must be a list of ranks, not {ranks!r}")
    members = [check_rank(rank, size, "an entry of ranks") for rank in ranks]
    if not members or len(set(members)) < len(members):
        raise ValueError(f"ranks must list one or more ranks, each once, but is {members}")
    return members


def check_addresses(addresses: Sequence[str], own: str) -> list[str]:
    if isinstance(addresses, str) or not isinstance(addresses, Iterable):
        raise TypeError(f"addresses must be a list of every rank's address, not {addresses!r}")
    listed = [join_address(*split_address(address)) for address in addresses]
    if len(set(listed)) < len(listed):
        raise ValueError(f"addresses must name each router once, but is {listed}")
    if own not in listed:
        raise ValueError(f"addresses must include this router's own, {own}, but is {listed}")
    return listed
