"""Stochastic Gradient Push, and D-PSGD as its symmetric case.

Each rank holds a numerator x and a weight w, which starts at 1. Its model is z = x / w, and z is
all that the caller sees. A step takes the optimizer's update at z and adds it to x. The rank then
keeps one of k + 1 equal shares of (x, w), sends one to each of k peers, and adds what it receives.
So gossip changes neither the sum of x nor that of w, if messages in transit are counted.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from kungfu._core import Flat, Group, calls_for, check_flat, core_of
from kungfu.algorithms._algorithm import Algorithm
from kungfu.algorithms._exchanges import Exchanges, GossipMessage
from kungfu.algorithms._graphs import check_graph, offsets_at
from kungfu.collective.arguments import check_count
from kungfu.collective.strategies import ranks_by_host

# Until the first share arrives, w halves at every step, and updates to z grow as much.
_MAX_OVERLAP = 8
_host_groups: WeakKeyDictionary[Group, Group] = WeakKeyDictionary()


class StochasticGradientPush(Algorithm):
    """Applies the local gradient, then mixes the model with those of `peers_per_step` peers.

    The peers change at every step. With `overlap=s`, a share is merged s steps after it was sent.
    With `within_hosts`, the ranks of a host add up their models, and the first gossips for all.
    """

    needs_weights_after = True
    _compared = "graph", "peers_per_step", "overlap", "within_hosts"
    _is_symmetric = False

    def __init__(
        self,
        graph: str = "n_peer_exponential",
        *,
        peers_per_step: int = 1,
        overlap: int = 0,
        within_hosts: bool = False,
        group: Group | None = None,
    ) -> None:
        super().__init__(group=group)
        self.graph = check_graph(graph)
        self.peers_per_step = peers_per_step
        self.overlap = check_count(
            int(overlap) if isinstance(overlap, bool) else overlap, "overlap", 0
        )
        if self.overlap > _MAX_OVERLAP:
            raise ValueError(f"overlap may be at most {_MAX_OVERLAP} steps, not {overlap}")
        self.within_hosts = bool(within_hosts)
        self.weight = 1.0
        self._exchanges = Exchanges()
        self._total: GossipMessage | None = None
        self._host: Group | None = None

    @property
    def peers_per_step(self) -> int:
        """How many peers get a share. All ranks may change it before the same step."""
        return self._peers_per_step

    @peers_per_step.setter
    def peers_per_step(self, count: int) -> None:
        self._peers_per_step = check_count(count, "peers_per_step")

    @property
    def needs_weights_before(self) -> bool:
        return self.weight != 1

    def average(self, weights: Flat) -> Flat:
        check_flat(weights, "weights", writable=False)
        group = self.calls_in(self.prepare(), "the mean")
        self._exchanges.wait()
        numerator, weight = weights * self.weight, self.weight
        for _, message in self._exchanges.arrived():
            numerator += message.numerator
            weight += message.weight
        group.all_reduce(numerator, out=numerator)
        numerator /= float(group.all_reduce(np.array([weight]))[0])
        return numerator

    def state_dict(self) -> dict[str, Any]:
        """Waits for the shares that are on their way to this rank, and includes them."""
        # A peer that has finished may have left already. Training on would still raise.
        self._exchanges.wait(unless_lost=True)
        shares = [
            {"due": due, "numerator": message.numerator.copy(), "weight": message.weight}
            for due, message in self._exchanges.arrived()
        ]
        return super().state_dict() | {"weight": self.weight, "shares": shares}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        self.weight, arrived = float(state["weight"]), []
        # Shares from another rank's state would count once for each rank of this host.
        is_leader = self._host is None or self._host.rank() == 0
        for share in state["shares"] if is_leader else ():
            message = GossipMessage(numerator := np.asarray(share["numerator"]))
            message.numerator[:], message.weight = numerator, share["weight"]
            arrived.append((int(share["due"]), message))
        self._exchanges.replace(arrived)

    def _start_in(self, group: Group) -> None:
        super()._start_in(group)
        self._name = f"kungfu/gossip/{self._identity.name(group)}"
        self._host, self._leaders = None, list(range(group.size()))
        hosts = ranks_by_host(core_of(group).layout.hosts)
        if self.within_hosts and len(hosts) < group.size():
            self._host = calls_for(_host_group(group, hosts), self._identity.name(group))
            self._leaders = [ranks[0] for ranks in hosts]
        self._restore_total_weight(self.calls_in(group, "the start"))

    def _restore_total_weight(self, group: Group) -> None:
        """Scales the weights to a total of n after a loss. Another would scale every update."""
        arrived = self._exchanges.arrived()
        self._exchanges.replace(arrived)
        own = self.weight + sum(message.weight for _, message in arrived)
        scale = group.size() / float(group.all_reduce(np.array([own]))[0])
        if not math.isclose(scale, 1):
            self.weight *= scale
            for _, message in arrived:
                message.numerator *= scale
                message.weight *= scale

    def _update_before(self, group: Group, weights: Flat) -> None:
        np.multiply(weights, self.weight - 1, out=self._scratch_like(weights))

    def _update_after(self, group: Group, weights: Flat) -> None:
        # Worked out apart from `weights`, which a failed exchange must leave a valid model.
        if self._total is None or not self._total.fits(weights):
            self._total = GossipMessage(weights)
        total, host = self._total, self._host
        total.weight = self.weight
        if self.needs_weights_before:  # x = w * z + update
            np.add(weights, self._scratch_like(weights), out=total.numerator)
        else:
            total.numerator[:] = weights
        self._exchanges.merge(self.step, total)
        if host is not None:
            host.all_reduce(total.numerator, out=total.numerator)
            total.weight = host.all_reduce(np.array([total.weight]))[0]
        if host is None or host.rank() == 0:
            self._gossip(group, total)
        if host is not None:
            host.broadcast(total.wire, out=total.wire)
        np.divide(total.numerator, total.weight, out=weights)
        self.weight = total.weight / (1 if host is None else host.size())

    def _gossip(self, group: Group, total: GossipMessage) -> None:
        leaders, n = self._leaders, len(self._leaders)
        offsets = offsets_at(
            self.graph, n, self.peers_per_step, self.step, symmetric=self._is_symmetric
        )
        if not offsets:
            return
        total.numerator /= len(offsets) + 1
        total.weight /= len(offsets) + 1
        share = self._exchanges.new_message(total.numerator)
        share.wire[:] = total.wire
        place = leaders.index(group.rank())
        targets = [leaders[(place + offset) % n] for offset in offsets]
        sources = [leaders[(place - offset) % n] for offset in offsets]
        self._exchanges.begin(group, self._name, share, targets, sources, self.step + self.overlap)
        self._exchanges.merge(self.step, total)

    def drop_exchanges(self) -> None:
        self.weight = 1.0
        self._exchanges.replace([])


class DecentralizedSGD(StochasticGradientPush):
    """D-PSGD: as Stochastic Gradient Push, but every link carries models both ways."""

    _is_symmetric = True

    def __init__(self, graph: str = "ring", **options: Any) -> None:
        super().__init__(graph, **options)


def _host_group(group: Group, hosts: Sequence[Sequence[int]]) -> Group:
    if group not in _host_groups:
        (_host_groups[group],) = filter(None, [group.new_group(ranks) for ranks in hosts])
    return _host_groups[group]
