"""Where a group's ranks are, and the fixed pattern in which hosts exchange ballots."""

from typing import NamedTuple

from kungfu.collective.arguments import check_rank
from kungfu.native import lib

__all__ = ["RankLayout"]

# Below this round trip, in seconds, staying in cache gains more than waiting for each hop costs.
_LONG_ROUND_TRIP = 1e-3


class Hop(NamedTuple):
    """One exchange of ballots with another host. The fields are those of a `kf_hop`."""

    peer: int
    send: int
    receive: int


class RankLayout:
    """Which ranks share a host and a board, and where this rank is among them.

    `boards` lists the ranks of each board, and `board` indexes this rank's. `members` are the ranks
    of that one, and `member` indexes this rank. A rank that shares no memory counts as a board.
    `round_trip` is the longest that any rank measured while joining, and the same on all.
    """

    def __init__(
        self,
        hosts: tuple[int, ...],
        rank: int,
        *,
        has_boards: bool,
        is_oversubscribed: bool,
        round_trip: float = 0,
    ) -> None:
        self.round_trip = round_trip
        self.is_distant = round_trip >= _LONG_ROUND_TRIP
        self.is_oversubscribed = is_oversubscribed
        self.hosts = hosts
        self.rank = rank
        self.size = len(hosts)
        boards: dict[int, list[int]] = {}
        for other, host in enumerate(hosts):
            boards.setdefault(host if has_boards else other, []).append(other)
        self.boards = list(boards.values())
        self.board = next(index for index, ranks in enumerate(self.boards) if rank in ranks)
        self.members = self.boards[self.board]
        self.member = self.members.index(rank)
        self.most_members = max(map(len, self.boards))

    def check_root(self, root: int) -> int:
        return check_rank(root, self.size, "root")

    def hops(self) -> list[Hop]:
        """Recursive doubling among each board's first rank.

        Beyond the largest power of two, ranks pair up first: the second of a pair hands its ballot
        to the first, and gets the result back. A wake-up tells it that a round has begun.
        """
        if self.member:
            return []
        leaders = [ranks[0] for ranks in self.boards]
        pairs = len(leaders) - (1 << len(leaders).bit_length() - 1)
        hops, after = [], []
        if self.board < 2 * pairs:
            partner = leaders[self.board ^ 1]
            if self.board % 2:
                return [
                    Hop(partner, lib.KF_SEND_BALLOT, lib.KF_RECEIVE_WAKE_UP),
                    Hop(partner, lib.KF_SEND_NOTHING, lib.KF_RECEIVE_RESULT),
                ]
            hops = [Hop(partner, lib.KF_SEND_WAKE_UP, lib.KF_MERGE_AFTER)]
            after = [Hop(partner, lib.KF_SEND_BALLOT, lib.KF_RECEIVE_NOTHING)]
        doubling = leaders[: 2 * pairs : 2] + leaders[2 * pairs :]
        place = doubling.index(self.rank)
        for bit in range(len(doubling).bit_length() - 1):
            merge = lib.KF_MERGE_BEFORE if place >> bit & 1 else lib.KF_MERGE_AFTER
            hops.append(Hop(doubling[place ^ 1 << bit], lib.KF_SEND_BALLOT, merge))
        return hops + after
