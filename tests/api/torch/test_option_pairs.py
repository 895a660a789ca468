"""Each two options of each optimizer, with sparse gradients, against one process."""

import copy
from functools import partial

import torch
from torch import nn

import kungfu as kf
import kungfu.horovod.torch as hvd
import kungfu.torch as kt
from kungfu.torch import optimizers
from support.checks import each_check, run_checks
from support.forking import fork_job
from support.pairs import in_pairs, naming
from support.training import weights

STEPS = 4
PLAIN = {
    "momentum": lambda model: torch.optim.SGD(model.parameters(), 0.1, momentum=0.5),
    "Adagrad": lambda model: torch.optim.Adagrad(model.parameters(), 0.1, eps=0.1),
    "SparseAdam": lambda model: torch.optim.SparseAdam(list(model[0].parameters()), 0.1, eps=0.1),
}
LOOP = {
    "plain": list(PLAIN),
    "passes": [1, 2],
    "call": ["step", "synchronize", "closure", "scaler"],
}
COMBINE = {
    "avg": torch.mean,
    "sum": torch.sum,
    "min": torch.amin,
    "max": torch.amax,
    "prod": torch.prod,
}


@each_check(__file__)
def test_three_ranks(checks):
    fork_job(run_every_check, [0, 0, 1], checks)


def run_every_check(checks):
    run_checks(globals(), checks)


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Embedding(9, 3, sparse=True), nn.Linear(3, 2)).double()


def backward(model, rank, step, passes, scale=lambda loss: loss):
    for number in range(passes):
        words = torch.tensor([rank, step + number, step + number, 7])
        scale(model(words).sin().mean() * (rank + 1)).backward()


def train(wrap, plain, passes, call):
    model = new_model()
    optimizer = wrap(PLAIN[plain](model), model.named_parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=4, enabled=call == "scaler")
    for step in range(STEPS):
        model.zero_grad()
        closure = partial(backward, model, kf.rank(), step, passes, scaler.scale)
        if call == "closure":
            optimizer.step(closure)
            continue
        closure()
        if call == "synchronize":
            optimizer.synchronize()
        scaler.step(optimizer)
        scaler.update()
    return model


def in_one_process(ranks, plain, passes, op="avg", before=None, after=None):
    """Steps a model for each rank. `op` combines their gradients, and the hooks their weights."""
    models = [new_model() for _ in ranks]
    steppers = [PLAIN[plain](model) for model in models]
    for step in range(STEPS):
        for rank, model in zip(ranks, models, strict=True):
            model.zero_grad()
            backward(model, rank, step, passes)
        for copies in zip(*(model.parameters() for model in models), strict=True):
            if op:
                total = COMBINE[op](torch.stack([x.grad.to_dense() for x in copies]), 0)
                for x in copies:
                    x.grad = total.to_sparse(1) if x.grad.is_sparse else total.clone()
        mix(models, before and before(step))
        for stepper in steppers:
            stepper.step()
        mix(models, after and after(step))
    return models[ranks.index(kf.rank())]


@torch.no_grad()
def mix(models, matrix):
    if matrix is not None:
        for copies in zip(*(model.parameters() for model in models), strict=True):
            for x, new in zip(copies, torch.tensordot(matrix, torch.stack(copies), 1), strict=True):
                x.copy_(new)


def assert_alike(model, reference, tolerance=1e-9):
    torch.testing.assert_close(weights(model), weights(reference), rtol=0, atol=tolerance)


class Doubling(hvd.Compressor):
    compress = staticmethod(lambda tensor: (tensor * 2, None))
    decompress = staticmethod(lambda tensor, _: tensor / 2)


def check_the_synchronous_optimizer():
    pair = hvd.add_process_set([0, 2])
    group = kf.new_group([0, 2])

    def is_valid(front, op, predivide, compression, call, bucket_bytes, **_):
        if op == "prod" and (call == "scaler" or compression is Doubling):
            return False  # A product does not commute with scaling.
        if front is hvd and bucket_bytes == 8:
            return False
        return predivide == 1 or op == "avg" or (op == "sum" and front is kt)

    for case in in_pairs(
        is_valid,
        front=[kt, hvd],
        op=list(COMBINE),
        compression=[None, "fp16", Doubling],
        predivide=[1, 3],
        sparse_as_dense=[False, True],
        bucket_bytes=[8, 1000],
        has_group=[False, True],
        **LOOP,
    ):
        options = copy.copy(case)
        front, has_group = options.pop("front"), options.pop("has_group")
        plain, passes, call = map(options.pop, LOOP)
        if front is kt:
            options["group"] = group if has_group else None
        else:
            options = {
                "op": [hvd.Average, hvd.Sum, hvd.Min, hvd.Max, hvd.Product][
                    list(COMBINE).index(case["op"])
                ],
                "compression": {None: hvd.Compression.none, "fp16": hvd.Compression.fp16}.get(
                    case["compression"], Doubling
                ),
                "gradient_predivide_factor": case["predivide"],
                "sparse_as_dense": case["sparse_as_dense"],
                "process_set": pair if has_group else hvd.global_process_set,
            }
        wrap = partial(front.DistributedOptimizer, backward_passes_per_step=passes, **options)
        ranks = ([1] if kf.rank() == 1 else [0, 2]) if has_group else [0, 1, 2]
        with naming(case):
            expected = in_one_process(ranks, plain, passes, case["op"])
            tolerance = 1e-2 if case["compression"] == "fp16" else 1e-9
            assert_alike(train(wrap, plain, passes, call), expected, tolerance)


def check_the_other_optimizers():
    eye = torch.eye(3, dtype=torch.float64)
    mean = torch.ones_like(eye) / 3
    rules = [
        ("MonitorGradientVariance", {"monitor_interval": 2}, {}),
        ("MonitorGradientNoiseScale", {"device_batch_size": 4}, {}),
        ("AdaptiveSGD", {"change_step": 0}, {}),
        ("SynchronousAveraging", {"alpha": 0.5}, {"before": lambda _: (eye + mean) / 2}),
        ("LocalSGD", {"period": 2}, {"after": lambda step: mean if step % 2 else eye}),
        ("DecentralizedSGD", {}, {"after": lambda _: mean}),
        ("PairAveraging", {"choose_peer": lambda _: None}, {"after": lambda _: eye}),
        (
            "StochasticGradientPush",
            {"graph": "ring"},
            {"after": lambda _: (eye + eye.roll(1, 0)) / 2},
        ),
    ]
    for case in in_pairs(rule=rules, **LOOP):
        (name, options, hooks), plain, passes, call = case.values()
        wrap = partial(getattr(optimizers, f"{name}Optimizer"), **options)
        with naming(case):
            expected = in_one_process([0, 1, 2], plain, passes, None if hooks else "avg", **hooks)
            assert_alike(train(wrap, plain, passes, call), expected)
