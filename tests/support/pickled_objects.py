"""One of each of KungFu's own objects that a field can hold inside a pickle.

The first release of format N called `used_objects` to write checkpoint-version-N-pickled.kungfu.
"""

import torch

import kungfu as kf
import kungfu.horovod.torch as hvd
import kungfu.torch as kt
from kungfu import algorithms, collective, monitors, policies, transport
from kungfu.elastic import PerRank, Sampler, State, TaskQueue
from kungfu.python.elastic_state import ElasticContext, ElasticState
from kungfu.utils import EMA


def new_objects():
    noise = monitors.GradientNoiseScale(8)
    return [
        Sampler(10, global_batch=4),
        TaskQueue(["ab", "cde"]),
        PerRank(7, inherit=True),
        State(step=3, seed=PerRank(5)),
        kt.elastic.State(torch.nn.Linear(1, 1)),
        hvd.elastic.ObjectState(step=3),
        hvd.elastic.TorchState(step=3),
        hvd.elastic.ElasticSampler(range(5)),
        hvd.ProcessSet([0]),
        hvd.Compression.none(),
        hvd.Compression.fp16(),
        hvd.Compression.bf16(),
        hvd.Compression(),
        hvd.HostsUpdatedInterrupt(False),
        kt.ShardSampler(range(5)),
        kt.SyncBatchNorm(2),
        algorithms.AdaptiveSGD(5),
        algorithms.DecentralizedSGD(),
        algorithms.LocalSGD(),
        algorithms.PairAveraging(),
        algorithms.StochasticGradientPush(),
        algorithms.SynchronousAveraging(),
        algorithms.SynchronousSGD([noise]),
        noise,
        monitors.GradientVariance(),
        monitors.Throughput(),
        policies.NoiseScaleBatchSize(noise, most=64),
        policies.Policy(),
        policies.PolicyRunner([policies.Policy()], batch_size=8),
        policies.ScheduledSize("1:5"),
        policies.SwitchStrategy(),
        policies.ThroughputSize(4),
        EMA(0.5),
        ElasticContext(ElasticState(5)),
        kf.KungFuError("a"),
        kf.MismatchError("a"),
        kf.NotSavedError("a"),
        kf.PeerLostError("a"),
        kf.CollectiveTimeoutError("a"),
        collective.PlanError("a"),
        collective.Buffer(0),
        collective.Collective("all_reduce"),
        collective.Plan(1, (collective.Step(collective.Action.COPY, 0),)),
        collective.Tuning(),
        hvd.global_process_set,
        transport.TLS("a", "b", "c"),
        transport.HandshakeError("a"),
        transport.PeerGoneError("a"),
        transport.TransportTimeoutError("a"),
        transport.TransportError("a"),
        transport.Kind(1),
    ]


def used_objects():
    """The sampler and the queue are one step into their epochs, and the State has committed."""
    sampler, queue, _, state, *_ = objects = new_objects()
    next(sampler.steps(iter(sampler)))
    next(queue.steps(list))
    state.commit()
    return objects
