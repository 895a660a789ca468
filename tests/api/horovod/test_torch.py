"""Horovod's calls, on four ranks. Its optimizer and join are tested with those of kungfu.torch."""

import copy
import inspect
import json
import time
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import kungfu as kf
import kungfu.horovod.torch as hvd
from support.checks import each_check, run_checks
from support.forking import fork_job
from support.training import Heads, adamw, assert_trained_alike, loss_of

SIZE = 4
EVEN, THREE = hvd.ProcessSet([2, 0]), hvd.ProcessSet([1, 2, 3])


@each_check(__file__)
def test_four_ranks(checks):
    fork_job(run_every_check, [0, 0, 0, 1], checks)


def run_every_check(checks):
    assert not hvd.is_initialized() and EVEN.size() is None
    hvd.init(process_sets=[EVEN, THREE])
    hvd.init(process_sets=[EVEN, THREE])
    assert hvd.is_initialized()
    run_checks(globals(), checks)
    hvd.start_timeline("last.json")
    hvd.barrier()
    is_writer = hvd.rank() == 0
    hvd.shutdown()
    assert not is_writer or traced("last.json") == ["barrier"]
    assert not hvd.is_initialized() and EVEN.process_set_id is None


def of(rank, *shape):
    generator = torch.Generator().manual_seed(rank)
    return torch.randn(shape or (5, 2), generator=generator, dtype=torch.float64)


def everyones(*shape):
    return torch.stack([of(rank, *shape) for rank in range(SIZE)])


def check_identity():
    place = hvd.local_rank(), hvd.local_size(), hvd.cross_rank(), hvd.cross_size()
    assert place == [(0, 3, 0, 2), (1, 3, 0, 1), (2, 3, 0, 1), (0, 1, 1, 2)][hvd.rank()]
    assert hvd.size() == SIZE and not hvd.is_homogeneous()
    assert not (hvd.mpi_enabled() or hvd.gloo_built())


def check_allreduce():
    stack = everyones() * 2
    for op, expected in {
        None: stack.mean(0),
        hvd.Sum: stack.sum(0),
        hvd.Min: stack.amin(0),
        hvd.Max: stack.amax(0),
        hvd.Product: stack.prod(0),
    }.items():
        options = {"op": op, "prescale_factor": 2, "postscale_factor": 0.25}
        x, *targets = (of(hvd.rank()) for _ in range(7))
        results = [
            hvd.allreduce(x, **options),
            hvd.synchronize(hvd.allreduce_async(x, **options)),
            *hvd.grouped_allreduce([x, x], **options),
            *hvd.synchronize(hvd.grouped_allreduce_async([x], **options)),
        ]
        in_place = [
            hvd.allreduce_(targets[0], **options),
            hvd.synchronize(hvd.allreduce_async_(targets[1], **options)),
            *hvd.grouped_allreduce_(targets[2:4], **options),
            *hvd.synchronize(hvd.grouped_allreduce_async_(targets[4:], **options)),
        ]
        assert_close(results + targets, [expected / 4] * 11)
        assert list(map(id, in_place)) == list(map(id, targets))
        assert torch.equal(x, of(hvd.rank()))
    transposed = of(hvd.rank()).T
    assert_close(hvd.allreduce_(transposed), everyones().mean(0).T)
    with pytest.deprecated_call() as warned:
        assert hvd.allreduce(torch.tensor(1.0), average=False) == SIZE
        assert hvd.allreduce_(tensor=torch.tensor(1.0), average=True) == 1
    assert [warning.filename for warning in warned] == [__file__] * 2


def check_averages_of_integers_and_halves():
    whole = torch.tensor([hvd.rank(), -hvd.rank(), 2**60 + 1])
    assert hvd.allreduce(whole).tolist() == [1, -1, 2**60 + 1]
    assert hvd.allreduce(whole[:2], postscale_factor=2).tolist() == [3, -3]
    assert hvd.grouped_allreduce([whole[0], whole[0].float()]) == [1, 1.5]
    assert hvd.allreduce(torch.tensor(200, dtype=torch.uint8)) == 200
    extremes = torch.tensor([30000, 2**-24])
    assert torch.equal(hvd.allreduce(extremes.half()), extremes.half())
    assert torch.equal(hvd.allreduce(extremes, compression=hvd.Compression.fp16), extremes)
    weight = torch.nn.Parameter(torch.zeros(2))
    plain = torch.optim.SGD([weight], lr=1)
    optimizer = hvd.DistributedOptimizer(plain, compression=hvd.Compression.fp16)
    weight.backward(extremes)
    optimizer.step()
    assert torch.equal(weight, -extremes)


def check_handles_in_any_order():
    names = [f"tensor {(hvd.rank() + turn) % 4}" for turn in range(4)]
    handles = {
        name: hvd.allreduce_async(torch.tensor(float(name[-1])), name=name) for name in names
    }
    with pytest.raises(ValueError, match="still in flight"):
        hvd.allreduce_async(torch.ones(1), name=names[0])
    for name, handle in handles.items():
        while not hvd.poll(handle):
            time.sleep(0.001)
        assert hvd.synchronize(handle) == float(name[-1])
        assert hvd.synchronize(handle) is None


def check_moving():
    rank = hvd.rank()
    rows = [of(other, other, 2) for other in range(SIZE)]
    assert_close(hvd.allgather(rows[rank]), torch.cat(rows))
    assert_close(hvd.synchronize(hvd.allgather_async(torch.tensor(rank), "n")), torch.arange(4))
    both = hvd.grouped_allgather([rows[rank], torch.tensor([rank > 1])], name="both")
    assert_close(both, [torch.cat(rows), torch.arange(4) > 1])
    x = of(rank)
    assert_close([hvd.broadcast(x, 3), x], [of(3), of(rank)])
    assert_close(hvd.synchronize(hvd.broadcast_async(x, root_rank=2)), of(2))
    assert hvd.broadcast_(x, 1) is x and torch.equal(x, of(1))
    assert hvd.broadcast_object({"from": rank}, root_rank=2) == {"from": 2}
    assert hvd.allgather_object("x" * rank) == ["", "x", "xx", "xxx"]

    # Each rank sends `rank` rows to everyone, and then `r` rows to rank r.
    assert hvd.alltoall(torch.full((SIZE * rank,), rank)).tolist() == [1, 2, 2, 3, 3, 3]
    for splits in ([0, 1, 2, 3], torch.arange(4, dtype=torch.int32)):
        output, received = hvd.alltoall(torch.full((6,), rank), splits, name="exchange")
        assert torch.equal(output, torch.arange(4).repeat_interleave(rank))
        assert_close(received, torch.full((4,), rank, dtype=torch.int32))

    own = everyones().sum(0).tensor_split(SIZE)[rank]
    assert_close(hvd.reducescatter(of(rank)), own / SIZE)
    handle = hvd.reducescatter_async(of(rank), op=hvd.Sum, prescale_factor=2, postscale_factor=3)
    assert_close(hvd.synchronize(handle), own * 6)
    parts = hvd.grouped_reducescatter([of(rank), torch.arange(4) * rank])
    assert_close(parts, [own / SIZE, torch.tensor([6 * rank // 4])])

    sparse = torch.eye(SIZE)[rank].add(torch.eye(SIZE)[0]).to_sparse()
    total = hvd.sparse_allreduce_async(sparse, "sparse", hvd.Average)()
    assert total.is_sparse and total.to_dense().tolist() == [1.25, 0.25, 0.25, 0.25]


def check_horovods_gradients():
    rank = hvd.rank()

    def gradient(call, *shape):
        x = of(rank, *shape).requires_grad_()
        (y := call(x)).backward(of(rank, *y.shape))
        return x.grad

    mean, mine = everyones().mean(0), everyones().argmax(0) == rank
    assert_close(gradient(lambda x: hvd.allreduce(x, prescale_factor=3)), mean * 3)
    assert_close(gradient(lambda x: hvd.grouped_allreduce([x, x], op=hvd.Sum)[1]), mean * SIZE)
    assert_close(gradient(lambda x: hvd.allreduce(x, op=hvd.Max)), mean * SIZE * mine)
    assert_close(gradient(lambda x: hvd.broadcast(x, 2)), mean * (rank == 2))
    expected = everyones(6, 2).mean(0).split([0, 1, 2, 3])[rank]
    assert_close(gradient(hvd.allgather, rank, 2), expected)
    assert_close(gradient(hvd.alltoall, 4, 2), everyones(4, 2)[:, rank])
    assert_close(gradient(hvd.reducescatter, 4, 2), everyones(1, 2)[:, 0])
    assert_close(gradient(lambda x: hvd.reducescatter(x, op=hvd.Sum), 4), everyones(1)[:, 0] * 4)


def adasum(vectors):
    """By the definition, pair by pair."""

    def pair(a, b=None):
        if b is None:
            return a
        dot = (a * b).sum()
        return sum(x * (1 - dot / x.square().sum() / 2) if x.any() else x for x in (a, b))

    while len(vectors) > 1:
        vectors = [pair(*vectors[start : start + 2]) for start in range(0, len(vectors), 2)]
    return vectors[0]


def check_adasum():
    rank = hvd.rank()
    tensors = [of(rank), of(9, 3), torch.eye(SIZE)[rank], torch.zeros(2), of(rank, 1) * (rank > 1)]
    partly_zero = adasum([of(other, 1) * (other > 1) for other in range(SIZE)])
    expected = [adasum(list(everyones())), of(9, 3), torch.ones(SIZE), torch.zeros(2), partly_zero]
    assert_close(hvd.grouped_allreduce(tensors, op=hvd.Adasum), expected)
    order = [0, 1] if rank % 2 else [1, 0]
    for handle in [hvd.allreduce_async_(tensors[i], name=str(i), op=hvd.Adasum) for i in order]:
        hvd.synchronize(handle)
    assert_close(tensors[:2], expected[:2])
    assert kf.consensus(tensors[0])
    if THREE.included():
        result = hvd.allreduce(of(rank), op=hvd.Adasum, process_set=THREE)
        assert_close(result, adasum(list(everyones()[1:])))

    model, replicas = Heads(), [Heads() for _ in range(SIZE)]
    optimizer = hvd.DistributedOptimizer(adamw(model.parameters()), op=hvd.Adasum)
    plain = [adamw(replica.parameters()) for replica in replicas]
    for step in range(3):
        start = copy.deepcopy(replicas[0].state_dict())
        players = [(rank, model, optimizer), *zip(range(SIZE), replicas, plain, strict=True)]
        for its_rank, its_model, its_optimizer in players:
            its_optimizer.zero_grad()
            loss_of(its_model, its_rank, step, "AB"[its_rank % 2]).backward()
            its_optimizer.step()
        states = [replica.state_dict() for replica in replicas]
        merged = {key: x + adasum([state[key] - x for state in states]) for key, x in start.items()}
        for replica in replicas:
            replica.load_state_dict(merged)
    assert_trained_alike(model, replicas[0])


def check_adasum_when_one_rank_overflows():
    """That rank adds no change, as if it had no gradients, and misses no call."""

    def train(scaled, fused=False, unscales=False):
        model, scaler = Heads(torch.float32), torch.amp.GradScaler("cpu", enabled=scaled)
        plain = torch.optim.SGD(model.parameters(), lr=0.1, fused=fused)
        optimizer = hvd.DistributedOptimizer(plain, op=hvd.Adasum)
        for step in range(3):
            optimizer.zero_grad()
            loss = scaler.scale(loss_of(model, hvd.rank(), step))
            if hvd.rank() != step:
                loss.backward()
            elif scaled:
                (loss * torch.inf).backward()
            if unscales:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        return model

    expected = train(scaled=False)
    for options in ({}, {"unscales": True}, {"fused": True}):
        assert_trained_alike(train(scaled=True, **options), expected, 1e-6)


def check_process_sets():
    rank, x = hvd.rank(), torch.tensor([float(hvd.rank())])
    assert (EVEN.ranks, EVEN.size(), EVEN.included()) == ([0, 2], 2, rank % 2 == 0)
    assert hvd.global_process_set.ranks == [0, 1, 2, 3] and hvd.global_process_set.rank() == rank
    odd = hvd.add_process_set([1, 3])
    own, other = (odd, EVEN) if rank % 2 else (EVEN, odd)
    assert own.rank() == rank // 2 and odd.process_set_id == 3
    assert hvd.allreduce(x, process_set=own) == 1 + rank % 2
    assert hvd.allgather(x, process_set=own).tolist() == own.ranks
    assert hvd.broadcast(x, own.ranks[1], process_set=own) == own.ranks[1]
    assert hvd.broadcast_object(rank, own.ranks[1], process_set=own) == own.ranks[1]
    hvd.barrier(process_set=own)
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1), process_set=own)
    weight.backward(x)
    optimizer.step()
    assert weight == -1 - rank % 2
    with pytest.raises(ValueError, match="not in the group"):
        hvd.allreduce(x, process_set=other)
    with pytest.raises(ValueError, match="root_rank is rank"):
        hvd.broadcast(x, other.ranks[0], process_set=own)
    with pytest.raises(ValueError, match="exists already"):
        hvd.add_process_set([3, 1])
    assert hvd.remove_process_set(odd)
    assert not hvd.remove_process_set(odd) and not hvd.remove_process_set(hvd.global_process_set)
    with pytest.raises(ValueError, match="not registered"):
        hvd.allreduce(x, process_set=odd)


def check_attributes():
    optimizer = hvd.DistributedOptimizer(adamw(Heads().parameters()), op=hvd.Sum)
    assert (optimizer.backward_passes_per_step, optimizer.op) == (1, hvd.Sum)
    assert (optimizer.gradient_predivide_factor, optimizer.sparse_as_dense) == (1, False)
    assert optimizer.process_set is hvd.global_process_set
    optimizer.backward_passes_per_step += 2
    assert optimizer.backward_passes_per_step == 3
    optimizer.set_backward_passes_per_step(1)
    assert optimizer.backward_passes_per_step == 1

    sampler = hvd.elastic.ElasticSampler(range(11), shuffle=False, seed=-1)
    sampler.record_batch(0, 1)
    assert (sampler.num_samples, sampler.total_size, sampler.processed_num) == (3, 12, 4)
    sampler.reset()
    assert sampler.remaining_indices == list(range(4, 11))
    assert list(sampler) == sampler.indices == [[4, 8], [5, 9], [6, 10], [7, 4]][hvd.rank()]

    state, resets = hvd.elastic.ObjectState(step=0), []
    state.register_reset_callbacks([lambda: resets.append(1)])
    state.on_reset()
    assert resets == [1]


def traced(path):
    events = json.loads(Path(path).read_text())["traceEvents"]
    return [event["name"] for event in events if event["ph"] == "X"]


def check_timeline():
    x, names = torch.ones(1), [f"call {number}" for number in range(200)]
    hvd.stop_timeline()
    hvd.start_timeline("first.json", mark_cycles=True)
    for handle in [hvd.allreduce_async(x, name=name) for name in names]:
        hvd.synchronize(handle)
    if hvd.rank() == 0:
        hvd.start_timeline(Path("second.json"))
    pair = hvd.add_process_set([0, 3])
    if pair.included():
        hvd.allreduce(x, name="in a new set", process_set=pair)
    hvd.remove_process_set(pair)
    hvd.stop_timeline()
    hvd.allreduce(x, name="too late")
    if hvd.rank() == 0:
        assert sorted(traced("first.json")) == sorted(f"all_reduce {name}" for name in names)
        assert [x for x in traced("second.json") if " " in x] == ["all_reduce in a new set"]
        with pytest.raises(FileNotFoundError):
            hvd.start_timeline("missing/trace.json")


def check_errors():
    x, a, b = torch.ones(3), torch.nn.Parameter(torch.ones(1)), torch.nn.Parameter(torch.ones(1))

    def wrap(*args, **options):
        return hvd.DistributedOptimizer(torch.optim.SGD([a, b]), *args, **options)

    with pytest.raises(hvd.HorovodInternalError, match=r'"loss" does not match'):
        hvd.allreduce(torch.ones(1 + hvd.rank()), name="loss")
    for kind, text, call in [
        (ValueError, "not both", lambda: hvd.allreduce(x, average=True, op=hvd.Sum)),
        (ValueError, "op must be", lambda: hvd.allreduce(x, op="sum")),
        (TypeError, "expected a torch.Tensor", lambda: hvd.allreduce(1.0)),
        (TypeError, "floating-point", lambda: hvd.allreduce(x.int(), op=hvd.Adasum)),
        (ValueError, "equally among 4", lambda: hvd.alltoall(x)),
        (ValueError, "splits must give", lambda: hvd.alltoall(x, [1, 1, 1, 1])),
        (ValueError, "layout", lambda: hvd.allreduce(x.to_sparse())),
        (ValueError, "layout", lambda: hvd.broadcast(x.to_sparse(), 0)),
        (ValueError, "state dict or a list", lambda: hvd.broadcast_parameters(None, 0)),
        (ValueError, "list of ranks", lambda: hvd.init(object())),
        (ValueError, "'w' is repeated", lambda: wrap([("w", a), ("w", b)])),
        (ValueError, "1 of the .* not named", lambda: wrap(iter([("a", a)]))),
        (ValueError, "not named", lambda: wrap([], op=hvd.Adasum)),
        (ValueError, "only once", lambda: wrap(groups=[[a], [a, b]])),
        (ValueError, "hold parameters", lambda: wrap(groups=[["a"]])),
        (ValueError, "positive", lambda: wrap(backward_passes_per_step=0)),
        (AssertionError, "cannot skip", lambda: wrap(op=hvd.Adasum).skip_synchronize()),
        (hvd.HorovodInternalError, "scalar", lambda: hvd.reducescatter(x[0])),
        (hvd.HorovodInternalError, "Average or", lambda: hvd.reducescatter(x, op=hvd.Max)),
        (NotImplementedError, "process sets", lambda: hvd.init([0, 1])),
    ]:
        with pytest.raises(kind, match=text):
            call()
    assert hvd.allreduce(x, name="loss").tolist() == [1, 1, 1]


SCALES = "prescale_factor postscale_factor"


@pytest.mark.parametrize(
    ("names", "parameters"),
    [
        ("allreduce", f"tensor average name compression op {SCALES} process_set"),
        (
            "allreduce_ allreduce_async allreduce_async_",
            f"tensor average name op {SCALES} process_set",
        ),
        ("grouped_allreduce", f"tensors average name compression op {SCALES} process_set"),
        (
            "grouped_allreduce_ grouped_allreduce_async grouped_allreduce_async_",
            f"tensors average name op {SCALES} process_set",
        ),
        ("allgather allgather_async", "tensor name process_set"),
        (
            "broadcast broadcast_ broadcast_async broadcast_async_",
            "tensor root_rank name process_set",
        ),
        ("alltoall alltoall_async", "tensor splits name process_set"),
        ("reducescatter", f"tensor name compression op process_set {SCALES}"),
        ("reducescatter_async", f"tensor name op process_set {SCALES}"),
        ("broadcast_object", "obj root_rank name process_set"),
        ("broadcast_parameters", "params root_rank"),
        ("broadcast_optimizer_state", "optimizer root_rank model"),
        (
            "DistributedOptimizer",
            "optimizer named_parameters compression backward_passes_per_step op "
            "gradient_predivide_factor num_groups groups sparse_as_dense process_set",
        ),
    ],
)
def test_parameters_have_horovods_names_and_order(names, parameters):
    for name in names.split():
        assert list(inspect.signature(getattr(hvd, name)).parameters) == parameters.split()
