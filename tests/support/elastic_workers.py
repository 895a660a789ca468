"""The programs of support.elastic's jobs. They import little, since each test starts many."""

import hashlib
import json
import os
import sys
import time
from functools import partial

import numpy as np

import kungfu as kf
from kungfu import python as classic
from kungfu.python.elastic_state import ElasticContext, ElasticState

SAMPLES, FEATURES, BATCH = 101, 8, 12
_PRIME = 2**61 - 1
_data = np.sin(np.arange(SAMPLES * (FEATURES + 1)) ** 2).reshape(SAMPLES, -1)
X, Y = _data[:, :-1], _data[:, -1]
# The gradient of further weights, which only drift, and so never forget a lost step.
DRIFT = np.arange(1, 4) / 1000


def own_id():
    return int(os.environ["KUNGFU_WORKER_ID"].partition("/")[2])


def version():
    return kf._core.session_of(kf._core.join_world()).job.version


def report(event, **facts):
    line = {"event": event, "worker": own_id(), "time": time.monotonic(), **facts}
    with open(f"{FOLDER}/reports", "ab", buffering=0) as reports:
        reports.write(json.dumps(line).encode() + b"\n")


def exists(name):
    return os.path.exists(f"{FOLDER}/{name}")


def place():
    return {"version": version(), "rank": kf.rank(), "size": kf.size()}


def digest(weights):
    return hashlib.sha256(weights.tobytes()).hexdigest()[:16]


def gradient_and_mark(weights, indices):
    """The mark is exact. Training forgets an old mistake, but the trail of marks does not."""
    x, y = X[indices], Y[indices]
    gradient = x.T @ (x @ weights[:FEATURES] - y), len(indices) * DRIFT
    return np.concatenate([*gradient, [mark_of(indices)]])


def mark_of(indices):
    return sum(index**3 + 1 for index in indices)


def take_step(state, total, samples):
    state.momentum = 0.9 * state.momentum + total[:-1] / samples
    state.weights -= 0.01 * state.momentum
    count_step(state, total[-1])


def count_step(state, mark):
    state.trail = (state.trail * 1000003 + int(mark)) % _PRIME
    state.step += 1


def new_state(is_founder=True):
    # A joiner's own values would show in every check, if they got into the job.
    return kf.elastic.State(
        step=0 if is_founder else 10**6,
        weights=np.full(FEATURES + len(DRIFT), 0.5 if is_founder else np.nan),
        momentum=np.zeros(FEATURES + len(DRIFT)),
        trail=0,
        sampler=kf.elastic.Sampler(SAMPLES, global_batch=BATCH, seed=0 if is_founder else 1),
    )


def replay(steps):
    """In one process, with no commit and no collective."""
    state = new_state()
    while state.step < steps:
        for indices in state.sampler.steps():
            take_step(state, gradient_and_mark(state.weights, indices), len(indices))
            if state.step == steps:
                break
    return state.weights.tolist(), state.trail


def _step(state, indices):
    own = np.append(gradient_and_mark(state.weights, indices), exists("stop"))
    total = kf.all_reduce(own)
    take_step(state, total[:-1], state.sampler.total)
    return total[-1]


def _loop(state, step=_step, get_weights=lambda state: state.weights):
    report("entered", **place(), step=state.step, digest=digest(get_weights(state)))
    first = state.step
    while True:
        for indices in state.sampler.steps():
            if step(state, indices):
                return get_weights(state)
            # Here a loss leaves half a step to roll back.
            time.sleep(0.02)
            kf.barrier()
            state.commit()
            if state.step == first + 1:
                report("stepped", **place(), step=state.step)
            if exists("verbose"):
                report("committed", **place(), step=state.step)


def train(checkpoints=False):
    state = new_state(is_founder=os.environ["KUNGFU_INIT_CLUSTER_VERSION"] == "0")
    if checkpoints:
        state.checkpoint_to(f"{FOLDER}/checkpoints")
    _run(_loop, state)


def train_with_torch(is_sharded):
    """The same training, by DDP or FSDP2."""
    import torch
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard

    class Model(torch.nn.Module):
        def __init__(self, first):
            super().__init__()
            self.fitted, self.drifting = map(
                torch.nn.Parameter, torch.tensor(first).split(FEATURES)
            )

        def forward(self, x, y):
            drift = self.drifting @ torch.tensor(DRIFT)
            return ((x @ self.fitted - y).square() / 2 + drift).mean()

    def build():
        model = fully_shard(Model(first)) if is_sharded else Model(first)
        return {"model": model, "optimizer": torch.optim.SGD(model.parameters(), 0.01, 0.9)}

    def step(model, state, indices):
        state.optimizer.zero_grad()
        (
            model(torch.tensor(X[indices]), torch.tensor(Y[indices])) * state.sampler.weight
        ).backward()
        state.optimizer.step()
        mark, stops = kf.all_reduce(np.array([mark_of(indices), exists("stop")]))
        count_step(state, mark)
        return stops

    def get_weights(state):
        whole = [p.full_tensor() if is_sharded else p for p in state.model.parameters()]
        return torch.cat(whole).detach().numpy()

    def loop(state):
        if is_sharded:
            state.bind(**build())
        model = (
            state.model if is_sharded else torch.nn.parallel.DistributedDataParallel(state.model)
        )
        return _loop(state, partial(step, model), get_weights)

    dist.init_process_group("kungfu")
    plain = new_state(is_founder=os.environ["KUNGFU_INIT_CLUSTER_VERSION"] == "0")
    first = plain.weights
    fields = {} if is_sharded else build()
    state = kf.elastic.State(step=plain.step, trail=0, sampler=plain.sampler, **fields)
    if is_sharded:
        state.checkpoint_to(f"{FOLDER}/checkpoints", commits=20)
    _run(loop, state)


def _run(loop, state):
    try:
        weights = kf.elastic.run(loop)(state)
    except kf.KungFuError as error:
        report("error", text=str(error))
        raise
    if kf.elastic.detached():
        report("detached", rank=kf.rank(), local_rank=kf.local_rank(), step=state.step)
        kf.barrier()
        report("outlived its barrier")
    facts = {"digest": digest(weights), "weights": weights.tolist(), "trail": state.trail}
    report("finished", step=state.step, **facts)


def lose_one_during_a_recovery():
    """Worker 1 is still in its step when the others have heard of worker 2's end."""

    @kf.elastic.run
    def loop(state):
        state.commit()
        kf.barrier()
        deadline = time.monotonic() + 60
        while own_id() == 1 and not exists("stop") and time.monotonic() < deadline:
            time.sleep(0.01)
        if own_id():
            os._exit(1)
        kf.barrier()

    state = new_state()
    state.checkpoint_to(f"{FOLDER}/checkpoints")
    loop(state)


def follow_schedule(sizes):
    """As a script for KungFu would: it has no State, and takes its own from rank 0."""
    elastic, total, uid = ElasticState(max_progress=len(sizes)), np.zeros(1), classic.uid()
    while not elastic.stopped():
        with ElasticContext(elastic) as must_sync:
            if must_sync:
                kf.broadcast(total, out=total)
            step = elastic._progress
            total += kf.all_reduce(np.array([10.0**step]))
            if classic.current_rank() == 0 and step + 1 < len(sizes):
                classic.propose_new_size(sizes[step + 1])
    assert classic.uid() == uid
    report("ended", reason=elastic.stop_reason(), total=total[0], uid=uid)


def resize_directly():
    if os.environ["KUNGFU_INIT_CLUSTER_VERSION"] == "0":
        assert classic.resize() == (False, False)
        try:
            classic.resize(99)
        except ValueError as error:
            report("refused", text=str(error))
        report("resized", answer=classic.resize(1), rank=classic.current_rank())


def lose_one_in_the_last_resize():
    # Once rank 0's barrier has returned, the loss can only land in `resize`.
    kf.barrier()
    deadline = time.monotonic() + 60
    while own_id() == 1:
        if exists("stop") or time.monotonic() > deadline:
            os._exit(1)
        time.sleep(0.01)
    report("resizing")
    report("resized", answer=classic.resize(1), size=kf.size())


def reload_on_schedule(sizes):
    elastic = ElasticState(max_progress=len(sizes), full_reload=True)
    first = step = classic.init_progress()
    while not elastic.stopped():
        with ElasticContext(elastic):
            assert kf.all_reduce(np.ones(1)) == sizes[step]
            step += 1
            if kf.rank() == 0 and step < len(sizes):
                classic.propose_new_size(sizes[step])
    report("ended", reason=elastic.stop_reason(), steps=[first, step])


if __name__ == "__main__":
    FOLDER = sys.argv[1]
    report("started", pid=os.getpid())
    globals()[sys.argv[2]](*json.loads(sys.argv[3]))
