"""Objects that `bind` makes fields of: FSDP2's and others, against one process."""

import gc
import itertools
import os
import re
import signal
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import kungfu as kf
import kungfu.torch as kt
from support.checkpointing import run_job
from support.disturbing import die_once, resize
from support.elastic import SETBACK, elastic_job
from support.forking import fork_job
from support.states import STORED, enter, roll_back, sync

X = torch.randn(12, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


class Model(nn.Module):
    """Has tied and frozen weights, a buffer, and sizes that no number of ranks divides."""

    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 5), nn.Linear(5, 5)
        self.inner = nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 5))
        self.head = nn.Linear(5, 1)
        self.last.weight = self.first.weight
        self.first.bias.requires_grad_(False)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return self.head(self.last(self.inner(self.first(x)))).square().mean() / self.calls


class RowScaledSGD(torch.optim.Optimizer):
    """Its state has another shape and dtype than its parameters."""

    def __init__(self, parameters, lr, foreach):
        super().__init__(parameters, {"lr": lr})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for p in (p for p in group["params"] if p.grad is not None and p.dim() == 2):
            rows = p.grad.square().sum(1, keepdim=True).float()
            self.state[p]["rows"] = rows = rows + self.state[p].get("rows", 1)
            p -= group["lr"] * p.grad / rows


def build(layout, seed=0, optimizer=torch.optim.AdamW):
    torch.manual_seed(seed)
    with torch.device("meta" if seed and layout == "fsdp" else "cpu"):
        model = Model().double()
    if layout == "ddp":
        model = DistributedDataParallel(model)
    elif layout != "plain":
        shape = (dist.get_world_size(),) if layout == "fsdp" else (2, 2)
        mesh = init_device_mesh("cpu", shape, mesh_dim_names=("a", "b")[: len(shape)])
        if layout == "tensor parallel":
            plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
            parallelize_module(model.inner, mesh["b"], plan)
            mesh = mesh["a"]
        fully_shard(model.inner, mesh=mesh)
        fully_shard(model, mesh=mesh)
        if model.calls.is_meta:
            model.to_empty(device="cpu")
    made = optimizer(model.parameters(), lr=0.05, foreach=False)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(made, 0.9)
    return {"model": model, "optimizer": made, "scheduler": scheduler}


def take_step(x, model, optimizer, scheduler):
    model(x).backward()
    optimizer.step()
    scheduler.step()
    optimizer.zero_grad()


def everything(model, optimizer, scheduler):
    tensors = list(model.state_dict().values())
    tensors += [x for entry in optimizer.state_dict()["state"].values() for x in entry.values()]
    whole = [x.full_tensor() if isinstance(x, DTensor) else x for x in tensors]
    return whole, scheduler.state_dict(), optimizer.param_groups[0]["lr"]


def alone(steps, **options):
    objects = build("plain", **options)
    for _ in range(steps):
        take_step(X, **objects)
    return everything(**objects)


def go_on(folder, layout, steps, **options):
    """Resumes from `folder`, with other first weights unless that is empty."""
    state = kt.elastic.State(step=0)
    state.checkpoint_to(folder, commits=1, keep=2)

    @kf.elastic.run
    def train(state):
        state.bind(**(objects := build(layout, seed=state.step, **options)))
        while state.step < steps:
            take_step(X, **objects)
            state.step += 1
            state.commit()
        kf.set_strategy("RING" if steps % 2 else "AUTO")
        assert state.model is objects["model"]
        deadline = time.monotonic() + 60  # It needs no further commit.
        while not Path(folder, f"commit-{steps:010}.kungfu").exists():
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return everything(**objects)

    assert_close(train(state), alone(steps, **options))


def join(folder):
    store = dist.FileStore(f"{folder}/store{kf.size()}", kf.size())
    dist.init_process_group("kungfu", store=store, rank=kf.rank(), world_size=kf.size())


def on_three(folder):
    join(folder)
    go_on(f"{folder}/a", "fsdp", 2)
    go_on(f"{folder}/rows", "fsdp", 1, optimizer=RowScaledSGD)
    go_on(f"{folder}/b", "ddp", 1)
    go_on(f"{folder}/b", "fsdp", 2)
    objects = build("ddp")
    take_step(X, **objects)
    (state := kf.elastic.State(**objects)).checkpoint_to(f"{folder}/c")
    enter(state).commit(checkpoint=True)
    dist.barrier()
    kf.elastic.State(**(objects := build("plain", seed=1))).load_checkpoint(f"{folder}/c")
    assert_close(everything(**objects), alone(1))


def on_four(folder):
    join(folder)
    for steps, layout in enumerate(["hybrid", "tensor parallel", "fsdp"], 3):
        go_on(f"{folder}/a", layout, steps)
    go_on(f"{folder}/rows", "fsdp", 2, optimizer=RowScaledSGD)
    check_what_bind_keeps_and_refuses()
    check_mistakes()


def test_checkpoints_load_at_any_size_and_in_any_layout(tmp_path, caplog):
    fork_job(on_three, [0, 0, 1], str(tmp_path))
    fork_job(on_four, [0, 0, 1, 1], str(tmp_path))
    folder = tmp_path / "a"
    names = sorted(path.name.split(".") for path in folder.glob("*commit*"))
    assert [(int(x[0][-10:]), x[-1]) for x in names if "kungfu" in x] == [
        (4, "kungfu"),
        (5, "kungfu"),
    ]
    assert len(names) == 2 * (1 + 4)
    with pytest.raises(ValueError, match=r"call state\.bind\(model=\.\.\.\) after loading"):
        kf.elastic.State(model=Model()).load_checkpoint(folder)
    reader = kf.elastic.State()
    reader.load_checkpoint(folder)
    reader.bind(**(objects := build("plain", seed=1)))
    assert_close(everything(**objects), alone(5))

    newest = max(folder.glob("*.shard"))
    newest.rename(tmp_path / newest.name)
    with pytest.raises(FileNotFoundError, match="commit 5 lacks the shards of rank 3"):
        go_on(folder, "plain", 6)
    newest.write_bytes((tmp_path / newest.name).read_bytes()[:-1])
    go_on(folder, "plain", 6)
    assert f"{newest} is cut short" in caplog.text and "Resumed from" in caplog.text


def test_version_3_opens_for_ever():
    """Three ranks of the first release of that format wrote it. It must never be made anew."""
    state = kf.elastic.State(step=0)
    state.load_checkpoint(STORED / "checkpoint-version-3-sharded")
    state.bind(**(objects := build("plain", seed=1)))
    assert state.step == 2
    assert_close(everything(**objects), alone(2))


def check_mistakes():
    objects = build("fsdp")
    for field in ("model", "optimizer"):
        with pytest.raises(TypeError, match=r"state\.bind"):
            take_step(X, **objects)
            kf.elastic.State(**{field: objects[field]})
    state = kf.elastic.State(step=0)
    with pytest.raises(ValueError, match="'step' is an ordinary field"):
        state.bind(step=objects["model"])
    with pytest.raises(TypeError, match="rate is a float"):
        state.bind(rate=0.1)
    early = kf.elastic.State()
    early.bind(**objects)
    with pytest.raises(ValueError, match="belongs inside the training function"):
        kf.elastic.run(lambda state: None)(early)

    @kf.elastic.run
    def first(state):
        state.bind(**(objects := build("fsdp")))
        take_step(X, **objects)
        return weakref.ref(objects["model"])

    @kf.elastic.run
    def second(state, old):
        assert old() is None and state.model is None
        with pytest.raises(ValueError, match=r"state\.bind\(model=\.\.\.\) before commit"):
            state.commit()
        with torch.device("meta"):
            empty = fully_shard(Model())
        with pytest.raises(ValueError, match="to_empty"):
            state.bind(model=empty)
        objects = build("plain")
        objects["model"].head = nn.Linear(5, 2)
        with pytest.raises(ValueError, match=r"(?s)cannot fill model.*\[2, 5\].*\[1, 5\]"):
            state.bind(model=objects["model"])
        for name, x in (objects := build("fsdp", seed=1)).items():
            state.bind(**{name: x})
        assert_close(everything(**objects), alone(1))
        for set_to_none in (True, False):
            objects["model"](X).backward()
            state.commit()
            objects["optimizer"].zero_grad(set_to_none)
            take_step(X, **objects)
        objects["model"](X).backward()
        del state.scheduler
        state.commit()
        with pytest.raises(ValueError, match="gradients from before the last"):
            take_step(X, **objects)

    gc.disable()
    second(state, first(state))
    with torch.no_grad():
        state.model.first.bias += 1
    if kf.rank() == 0:
        with pytest.raises(ValueError, match="shards have changed"):
            first(state)


def check_what_bind_keeps_and_refuses():
    def make(seed=0):
        torch.manual_seed(seed)
        model = nn.Linear(2, 2)
        model.register_buffer("table", torch.zeros(2), persistent=False)
        return model

    @kf.elastic.run
    def warm_up(state, model):
        state.bind(model=model, again=model, optimizer=torch.optim.SGD(model.parameters(), 1))
        state.bind(rates=torch.optim.lr_scheduler.LambdaLR(state.optimizer, lambda n: n / 8))
        found = state.optimizer.param_groups[0]["lr"], model.table[0].item(), model.bias.grad
        model(torch.ones(2)).sum().backward()
        state.optimizer.step()
        state.rates.step()
        state.optimizer.param_groups[0]["lr"] *= 2
        model.table += 1
        state.commit()
        return found

    state, kept = kf.elastic.State(), make()
    models = fully_shard(make()), fully_shard(make()), kept, kept
    for n, model in enumerate(models):
        assert warm_up(state, model) == (n / 4, n, None)
        state.commit()
    evaluate, held = kf.elastic.run(lambda state: state.bind(**build("fsdp"))), []
    evaluate(state := kf.elastic.State())
    for _ in range(3):
        evaluate(state)
        held.append(len(state._bound.store.held))
    assert held == [2] * 3
    with pytest.raises(kf.MismatchError, match="bound objects of rank 1 differ"):
        warm_up(kf.elastic.State(), make(kf.rank()))
    with pytest.raises(TypeError, match="not of FullyShardedDataParallel"):
        warm_up(kf.elastic.State(), FullyShardedDataParallel(make(), device_id=torch.device("cpu")))

    @kf.elastic.run
    def lose_before_a_commit(state):
        state.bind(model=kept)
        roll_back(state)
        sync(state, 0)
        with pytest.raises(ValueError, match="made for an earlier membership"):
            state.bind(model=DistributedDataParallel(kept))

    lose_before_a_commit(kf.elastic.State())


def train_through_changes(folder):
    gc.freeze()
    dist.init_process_group("kungfu")
    state = kf.elastic.State(step=0, own=kf.elastic.PerRank(0, inherit=True))
    barrier = kf.Group.barrier
    state.checkpoint_to(Path(folder, "saved"))
    barriers = itertools.count()

    def die_in_commit(group):
        """At its second barrier, its shard has reached its backup."""
        if next(barriers):
            die_once(folder, "in a commit", 0)
        barrier(group)

    @kf.elastic.run
    def train(state):
        kf.Group.barrier = barrier
        state.bind(**(objects := build("fsdp", seed=state.step)))
        if kf.rank() == 0:
            print(f"size {kf.size()} at step {state.step}", flush=True)
        with pytest.raises(TypeError, match="wrap that inside the training function"):
            kf.elastic.State(model=build("ddp")["model"])
        assert hasattr(state, "added") == (state.step > 4) and state.own == state.step
        while state.step < 7:
            take_step(X.chunk(kf.size())[kf.rank()], **objects)
            state.step = state.own = state.step + 1
            if state.step == 5:
                state.added = np.zeros(1)
            kf.Group.barrier = die_in_commit if state.step == 2 else barrier
            state.commit(checkpoint=state.step == 4)
            if state.step == 3:
                resize(4, state.commit)
            if state.step == 5 and kf.size() == 4:
                lose_two_hosts()
            if state.step == 6:
                resize(1, state.commit)
        return everything(**objects)

    if result := train(state):
        assert_close(result, alone(7))
        print("equal")


def lose_two_hosts():
    """Each host has one rank, and the next has its backup. They stop first, to go at once."""
    pids = kf.all_gather(np.array(os.getpid())).tolist()
    kf.barrier()
    if kf.rank() == 0:
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids[1:3]:
                os.kill(pid, number)
    kf.barrier()


@pytest.mark.slow
def test_training_through_losses_and_resizes_equals_one_process(tmp_path):
    hosts = ",".join(f"127.0.0.{host}:1" for host in range(1, 5))
    output = run_job(0, train_through_changes, f"-np 3 -min-np 1 -H {hosts}", tmp_path)
    stages = [tuple(map(int, x)) for x in re.findall(r"size (\d) at step (\d)", output)]
    assert stages == [(3, 0), (2, 1), (4, 3), (2, 4), (1, 6)] and "equal" in output, output
    assert output.count("goes back to its newest checkpoint") == 1 and "Traceback" not in output


@pytest.mark.slow
def test_a_job_below_its_least_size_keeps_the_shards_of_those_who_leave(tmp_path):
    flags = "-np", 1, "-min-np", 3, "-max-np", 3
    with elastic_job(tmp_path, "train_with_torch", True) as job:
        job.launch(1, "-np", 3, "-H", "127.0.0.1:1", *flags[2:])
        job.until(job.registry.read, "job")
        for host in (2, 3):
            job.launch(host, *flags)
        job.training(3)
        for host in (2, 3):
            job.launchers[host].terminate()
            assert job.launchers[host].wait(60) == 0, job.output
        job.launch(4, "-np", 2, *flags[2:])
        job.finish(1, 4)
        job.check_weights(3)
        assert SETBACK not in job.output
