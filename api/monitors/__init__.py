"""Measurements of a running job: its gradients, its throughput and its links."""

from kungfu.monitors._gradients import GradientNoiseScale, GradientVariance
from kungfu.monitors._network import egress_rates, minimum_spanning_tree, peer_latencies
from kungfu.monitors._throughput import Throughput

__all__ = [
    "GradientNoiseScale",
    "GradientVariance",
    "Throughput",
    "egress_rates",
    "minimum_spanning_tree",
    "peer_latencies",
]
