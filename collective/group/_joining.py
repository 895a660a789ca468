"""Forms a group: connects its ranks, checks that they agree, and gets each host its board."""

import asyncio
import logging
import operator
import os
import secrets
from functools import cache
from pathlib import Path
from typing import NamedTuple

from kungfu.collective._errors import CollectiveTimeoutError, MismatchError, PeerLostError
from kungfu.collective.layout import RankLayout
from kungfu.collective.membership import Board, Cause, Membership, share_board
from kungfu.collective.operations import hash_text
from kungfu.collective.strategies import StrategyChoice, Tuning, number_hosts
from kungfu.native import Arena, Journal, lib
from kungfu.native.cgroups import cpu_quota
from kungfu.native.limits import explain_shortage
from kungfu.transport import Router, host_of

logger = logging.getLogger("kungfu")

# How long a rank that fails to join spends on telling the others.
_GOODBYE_SECONDS = 1.0

# For each machine, its ranks and its usable cores. A CPU quota counts as a machine of its own.
_CpuUsage = dict[str, list[list[int]]]
_QUOTA = "quota "


class GroupOptions(NamedTuple):
    strategy: StrategyChoice
    tuning: Tuning | None
    arena: Arena | None
    timeout: float
    join_timeout: float
    stall_warning: float
    journal: Journal | None = None
    owns_routers: bool = False  # A rank that leaves the group closes its router too.


class JoinResult(NamedTuple):
    membership: Membership
    layout: RankLayout
    board: Board
    # The group's name, made unique so that nothing of an earlier group of that name gets in.
    label: str


async def join(
    router: Router, addresses: list[str], name: str, choice: str, options: GroupOptions
) -> JoinResult:
    """Forms the group, or releases all it took. Ranks must agree on the strategy `choice`."""
    arena, timeout, stall_warning = options.arena, options.join_timeout, options.stall_warning
    rank = addresses.index(router.address)
    membership, board = Membership(router, addresses, rank, name), Board()
    hosts, own_host = number_hosts(map(host_of, addresses)), host_of(router.address)
    members = [other for other, host in enumerate(hosts) if host == hosts[rank]]
    warning = asyncio.get_running_loop().call_later(
        stall_warning or timeout + 1,
        lambda: logger.warning("On rank %d: %s", rank, membership.describe_join(stall_warning)),
    )
    try:
        try:
            async with asyncio.timeout(timeout) as deadline:
                # The transport's own deadline comes first, since its error has the cause.
                await membership.join(timeout * 0.95)
                label = f"{name[:64]}/{await _check_agreement(membership, name, addresses, choice)}"
                if len(members) > 1:
                    # Only now, since ranks with different addresses would wait for each other.
                    local = members[1:] if rank == members[0] else members[:1]
                    await membership.connect(local, timeout * 0.95)
                    await share_board(board, membership, members, arena)
                is_ready = len(members) == 1 or board.mapping is not None
                own = [is_ready, _own_usage(rank, own_host), membership.round_trip]
                merges = operator.and_, _merge_usage, max
                has_boards, usage, round_trip = await membership.combine(own, *merges)
        except TimeoutError:
            if not deadline.expired():
                raise
            message = membership.describe_join(timeout)
            raise CollectiveTimeoutError(message, membership.waiting_for) from None
        finally:
            warning.cancel()
    except BaseException as error:
        await give_up_joining(membership, board, error)
        raise
    if not has_boards:
        if board.failure is not None and router.shared_memory:
            logger.warning(
                "rank %d cannot use shared memory, so the group %r uses slower sockets: %s",
                *(rank, name, board.failure),
            )
        board.stop_sharing()
    crowded = [
        place for place, (ranks, cpus) in usage.items() if rank in ranks and len(ranks) > len(cpus)
    ]
    if any(place.startswith(_QUOTA) for place in crowded):
        lib.kf_spin_briefly()
    layout = RankLayout(
        hosts, rank, has_boards=has_boards, is_oversubscribed=bool(crowded), round_trip=round_trip
    )
    return JoinResult(membership, layout, board, label)


async def give_up_joining(membership: Membership, board: Board, error: BaseException) -> None:
    # Ranks that disagree all find out by themselves, and a lost rank is already known.
    if not isinstance(error, MismatchError | PeerLostError):
        reason = explain_shortage(error) or str(error) or "it was cancelled."
        membership.announce(Cause("failed", membership.rank, text=f"could not join: {reason}"))
    board.close()
    await membership.leave(0, _GOODBYE_SECONDS, is_victim=True)


def _own_usage(rank: int, host: str) -> _CpuUsage:
    """This rank's part in finding out whether a machine's ranks outnumber their cores.

    Neither hosts nor one rank's affinity can tell: a machine may hold several hosts, and a rank
    that is pinned to one core may have it to itself.
    """
    machine, quotas = _machine_and_quotas(host)
    cores = {machine: sorted(os.sched_getaffinity(0))} | quotas
    return {place: [[rank], cpus] for place, cpus in cores.items()}


@cache
def _machine_and_quotas(host: str) -> tuple[str, dict[str, list[int]]]:
    """Read once, since finding the control group takes as long as a handshake."""
    try:
        machine = Path("/proc/sys/kernel/random/boot_id").read_text()[:13]
    except OSError:
        machine = host
    if (quota := cpu_quota()) and quota.cpus < (os.cpu_count() or 1):
        return machine, {f"{_QUOTA}{machine}/{quota.group}": list(range(int(quota.cpus)))}
    return machine, {}


def _merge_usage(ours: _CpuUsage, theirs: _CpuUsage) -> _CpuUsage:
    merged = ours | theirs
    for machine in ours.keys() & theirs.keys():
        pairs = zip(ours[machine], theirs[machine], strict=True)
        merged[machine] = [list({*first, *second}) for first, second in pairs]
    return merged


async def _check_agreement(
    membership: Membership, name: str, addresses: list[str], choice: str
) -> str:
    """Checks that all ranks passed the same addresses and strategy. Returns a shared random id."""
    terms = [f"{hash_text(repr(addresses)):x}", hash_text(choice), choice[:100], membership.rank]
    own = [terms, terms, secrets.token_hex(6)]
    least, greatest, word = await membership.combine(own, min, max, max)
    first, second = sorted([least, greatest], key=lambda side: side[-1])
    if first[0] != second[0]:
        raise MismatchError(
            f"The group {name!r} does not match across ranks: rank {first[-1]} and rank "
            f"{second[-1]} passed different addresses.\nEvery rank must pass the same list."
        )
    if first[1] != second[1]:
        raise MismatchError(
            f"The group {name!r} does not match across ranks: rank {first[-1]} has the strategy "
            f"{first[2]}, rank {second[-1]} has {second[2]}.\n"
            "Every rank must use the same strategy and tuning."
        )
    return str(word)
