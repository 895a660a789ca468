"""Every field gets its saved value and nothing else changes, or the error names the field."""

import copy
import dataclasses
import gc
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import kungfu as kf
import kungfu.torch as kt
from kungfu.elastic import State, run
from support.checks import each_check, run_checks
from support.disturbing import die_once, launch, resize
from support.forking import fork_job
from support.states import (
    STORED,
    begin_membership,
    enter,
    roll_back,
)


@pytest.fixture
def resume(tmp_path):
    """Trains the first State with `train`, and resumes the second from its checkpoint."""
    numbers = iter(range(100))

    def resume(first, train, second, **options):
        writer, reader = tmp_path / f"written {next(numbers)}", tmp_path / f"read {next(numbers)}"
        first.checkpoint_to(writer, **options)
        train(enter(first))
        first.commit(checkpoint=True)
        reader.mkdir()
        for path in writer.glob("*.kungfu"):
            path.rename(reader / path.name)
        second.checkpoint_to(reader, **options)
        return enter(second)

    return resume


def tied_model():
    model = nn.Sequential(nn.Linear(100, 100, bias=False), nn.Linear(100, 100, bias=False))
    model[1].weight = model[0].weight
    return model


def test_tied_weights_and_views_are_stored_once(resume, tmp_path):
    def make():
        model = tied_model()
        return State(model=model, best=model.state_dict(), row=model[0].weight.detach()[3])

    first = make()
    second = resume(first, lambda state: state.row.fill_(7), make())
    (path,) = tmp_path.glob("*/*.kungfu")
    assert path.stat().st_size < 100 * 100 * 4 + 2000
    weight = second.model[0].weight
    assert weight is second.model[1].weight and torch.equal(weight, first.model[0].weight)
    assert second.best["1.weight"].data_ptr() == weight.data_ptr()
    assert second.row.data_ptr() == weight[3].data_ptr()
    untied = nn.Sequential(nn.Linear(100, 100, bias=False), nn.Linear(100, 100, bias=False))
    with pytest.raises(ValueError, match=r"'model'.*tied"):
        resume(State(model=tied_model()), repr, State(model=untied))


def shared_fields():
    model, data, flat = (
        nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1)),
        np.zeros((4, 2)),
        np.zeros(4),
    )
    model[1].weight = model[0].weight
    fields = {"best": model.state_dict(), "model": model, "centres": data[:2], "teacher": model}
    return State(**fields, again=[model], flat=flat, half=flat[:2]), data, flat


def train_shared_fields(state):
    """As the first release did, to write checkpoint-version-1-shared.kungfu."""
    nn.init.constant_(state.model[0].weight, 1)
    state.best, state.teacher = copy.deepcopy(state.model.state_dict()), copy.deepcopy(state.model)
    nn.init.constant_(state.model[0].weight, 2)
    state.centres = state.centres + 3
    state.flat += 4


@pytest.mark.parametrize("version", [1, 2])
def test_a_rebound_field_leaves_alone_what_it_began_as(version):
    """The files were written by the first release of each format, and must never be made anew."""
    state, data, flat = shared_fields()
    model = state.model
    state.load_checkpoint(STORED / f"checkpoint-version-{version}-shared.kungfu")
    assert state.model is model is state.again[0] and model[0].weight is model[1].weight
    assert [x.item() for x in (model[0].weight, state.best["1.weight"])] == [2, 1]
    assert state.teacher[0].weight.item() == 1
    assert state.best["0.bias"].data_ptr() != model[0].bias.data_ptr()
    assert (state.centres == 3).all() and not data.any()
    assert state.flat is flat and (flat == 4).all() and state.half.base is flat
    state.centres = state.centres + 1
    flat += 1
    state.commit()


def test_a_script_that_rebinds_its_own_name_too_resumes(resume):
    def make():
        names = {"weights": np.zeros(2), "layers": {"bias": torch.zeros(2)}}
        return State(**names), names

    def train(state):
        state.weights = before["weights"] = before["weights"] + 1
        state.layers = before["layers"] = {"bias": before["layers"]["bias"] + 2}

    (first, before), (second, after) = make(), make()
    resume(first, train, second)
    assert after["weights"].tolist() == [1, 1] and after["layers"]["bias"].tolist() == [2, 2]


@dataclasses.dataclass
class Progress:
    seen: int = 0


def test_going_on_with_what_loading_had_to_replace_is_an_error(resume):
    def add(state):
        state.weights += 1

    for saved, own in [
        (np.zeros(3, "float32"), np.zeros(3)),
        (np.zeros(3), np.zeros(5)),
        (torch.zeros(3), torch.zeros(3).double()),
        (np.zeros(3), torch.zeros(3)),
        (np.ma.zeros(3), np.ma.zeros(3)),
        (0.0, np.zeros(3)),
    ]:
        state = resume(State(weights=saved), add, State(weights=own), allow_pickle=True)
        state.commit()
        own += 1
        with pytest.raises(ValueError, match=r"field 'weights'.*only through state\.weights"):
            state.commit()

    state = resume(
        State(parts={"old": np.ones(2)}), repr, State(parts={"new": (own := np.ones(2))})
    )
    own += 1
    with pytest.raises(ValueError, match="field 'parts'"):
        state.commit()

    state = resume(State(weights=np.zeros(3)), add, State(weights=(own := np.zeros(5))))
    add(state)
    state.commit()
    assert state.weights.tolist() == [2] * 3 and not own.any()

    own = Progress()
    resume(State(progress=Progress(5)), repr, State(progress=own), allow_pickle=True)
    assert own.seen == 5


class Holder(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        dense = torch.randn(4, 4).relu()
        scales, zeros = torch.rand(4) + 0.1, torch.zeros(4).long()
        with warnings.catch_warnings(action="ignore"):
            buffers = [
                *(dense.to_sparse(layout=x) for x in (torch.sparse_coo, torch.sparse_csr)),
                dense.to_sparse_bsc((2, 2)),
                dense.to_mkldnn(),
                torch.quantize_per_tensor(dense, float(scales[0]), seed, torch.quint8),
                torch.quantize_per_channel(dense, scales, zeros, 0, torch.qint8),
                torch.randn(1, 4).expand(4, 4),
                torch.randn(8, 8)[::2, ::2].t(),
                torch.randn(6).as_strided((3, 3), (1, 1)),
                torch.randn(2, dtype=torch.complex64).conj(),
                torch.randn(seed + 1),
            ]
            self.quantized = torch.ao.nn.quantized.Linear(4, 4)
        self.quantized.set_weight_bias(buffers[5], torch.randn(4))
        for number, buffer in enumerate(buffers):
            self.register_buffer(f"kept{number}", buffer)
        self.register_buffer("other", torch.randn(2), persistent=False)
        self.register_buffer("late", torch.ones(2) if seed == 0 else None)
        self.sparse = nn.Parameter(dense.to_sparse())
        self.expanded = nn.Parameter(torch.randn(1).expand(3))
        self.extra = {"seed": seed, "shape": dense.shape, "device": dense.device}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, extra):
        self.extra = extra

    def contents(self):
        tensors = [*self.buffers(), *self.parameters(), *self.quantized._weight_bias()]
        plain = [x.dequantize() if x.is_quantized else x.to_dense() for x in tensors]
        return [x.tolist() for x in plain], [x.layout for x in tensors], dict(self.extra)


def test_whatever_a_module_holds_is_committed_and_checkpointed(resume):
    expected = Holder(0).contents()
    model = resume(State(model=Holder(0)), repr, state := State(model=Holder(1))).model
    assert model.contents() == expected
    model.extra["seed"], model.kept1, model.late = 5, model.kept1 * 2, None
    model.kept0.mul_(3)
    model.other += 1
    model.added = nn.Linear(1, 1)
    roll_back(state)
    assert model.contents() == expected


def test_what_only_the_optimizer_has_is_kept_and_a_new_optimizer_is_refused(resume):
    def make():
        scale = nn.Parameter(torch.zeros(()))
        return State(optimizer=torch.optim.SGD([scale], 1)), scale

    def train(state):
        before.backward()
        state.optimizer.step()

    def replace(state):
        state.optimizer = torch.optim.Adam([before])

    (first, before), (second, after) = make(), make()
    resume(first, train, second)
    assert after.item() == -1
    with pytest.raises(ValueError, match=r"'optimizer'.*replaced it with a Adam"):
        resume(make()[0], replace, make()[0])


def test_only_settings_that_training_changed_come_back(resume, tmp_path):
    def make(rate):
        return nn.Sequential(nn.Linear(1, 1), nn.Dropout(rate), nn.Dropout(rate)).eval()

    def train(state):
        state.model.train()
        state.model[1].p = 0.9

    model = resume(State(model=make(0.1)), train, State(model=make(0.2))).model
    assert (model.training, model[1].p, model[2].p) == (True, 0.9, 0.2)
    State(model=(model := make(0.2))).load_checkpoint(next(tmp_path.glob("*/*.kungfu")))
    assert not any(layer.training for layer in model.modules())


class Caching(nn.Module):
    def __init__(self):
        super().__init__()
        self.length, self.table, self.rate = 0, torch.zeros(1), 1.0

    def forward(self, x):
        if len(x) > self.length:
            self.length, self.table = len(x), torch.arange(len(x))
        self.rate /= 2
        return x * self.table * self.rate


class Counting(nn.Linear):
    def __init__(self):
        super().__init__(3, 3)
        self.calls, self.mask, self.output = 0, torch.ones(3), None

    def forward(self, x):
        self.calls, self.output = self.calls + 1, super().forward(x)
        return x * self.mask * self.calls


def test_a_count_comes_back_unless_it_may_describe_a_cache(resume):
    alone, first, second = (nn.Sequential(Caching(), Counting()) for _ in range(3))
    alone(x := torch.ones(3))
    resume(State(model=first), lambda _: first(x), State(model=second))
    assert second(x).tolist() == alone(x).tolist() == [0, 0.5, 1]


def test_a_new_dtype_comes_back_and_a_new_layer_is_refused(resume):
    def make():
        model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1), nn.ReLU())
        return State(optimizer=torch.optim.Adam(model.parameters()), model=model)

    def train(state):
        state.model(torch.tensor([[1.0], [3.0]], dtype=torch.float64))[1].backward()
        state.optimizer.step()
        state.optimizer.zero_grad(set_to_none=False)
        return state.model.state_dict()

    resumed = resume(first := make(), lambda state: (state.model.double(), train(state)), make())
    torch.testing.assert_close(train(resumed), train(first), rtol=0, atol=0)
    for change, error in [
        (lambda state: state.model.add_module("2", nn.GELU()), "'2' a GELU"),
        (lambda state: state.model.append(nn.Tanh()), "Sequential of 4"),
    ]:
        with pytest.raises(ValueError, match=f"field 'model'.*{error}"):
            resume(make(), change, make())


def test_a_sparse_gradient_stays_sparse(resume):
    def make():
        torch.manual_seed(0)
        model = nn.Embedding(3, 2, sparse=True)
        return State(model=model, optimizer=torch.optim.SparseAdam(model.parameters()))

    def train(state):
        state.optimizer.zero_grad(set_to_none=False)
        state.model(torch.tensor([1])).square().sum().backward()
        state.optimizer.step()
        return state.model.weight

    resumed = resume(first := make(), train, make())
    assert torch.equal(train(resumed), train(first))


@each_check(__file__)
def test_on_two_ranks(checks):
    fork_job(all_checks, [0, 0], checks)


def all_checks(checks):
    run_checks(globals(), checks)


def check_whatever_a_module_holds_is_handed_over():
    assert enter(State(model=Holder(kf.rank()))).model.contents() == Holder(0).contents()


def check_names_taken_after_load_checkpoint():
    state, data, _ = shared_fields()
    state.load_checkpoint(STORED / "checkpoint-version-2-shared.kungfu")
    centres = state.centres
    assert enter(state).centres is centres and not data.any()


def check_views_of_each_ranks_own_data():
    for data in (np.full((4, 2), kf.rank() + 1.0), torch.full((4, 2), kf.rank() + 1.0)):
        state = enter(State(centres=data[:2]))
        assert (state.centres == 1).all() and (data == kf.rank() + 1).all()
        state.centres = state.centres + 1
        state.commit()
        state = enter(State(centres=data[:2]))
        state.centres += 1
        if kf.rank() == 1:
            with pytest.raises(ValueError, match=r"'centres'.*part of a larger array"):
                state.commit()


def check_shards_are_refused():
    from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

    class Shard(nn.Parameter):
        pass

    dist.init_process_group("gloo", f"file://{Path.cwd()}/gloo", rank=kf.rank(), world_size=2)
    sharded, custom = fully_shard(nn.Linear(2, 4)), nn.Linear(1, 1)
    custom.bias = Shard(custom.bias)
    cpu = torch.device("cpu")
    wrapped = FullyShardedDataParallel(nn.Linear(2, 4), device_id=cpu, use_orig_params=True)
    for name, value in [
        ("FSDPLinear", sharded),
        ("FullyShardedDataParallel", nn.Sequential(wrapped)),
        ("FSDP", torch.optim.SGD(wrapped.parameters())),
        ("DTensor", torch.optim.SGD(sharded.parameters())),
        ("DTensor", {"weights": [sharded.weight]}),
        ("DTensor", SimpleNamespace(weight=sharded.weight)),
        ("Shard", custom),
    ]:
        with pytest.raises(TypeError, match=f"field 'part'.*{name}"):
            kt.elastic.State(part=value)
    dist.destroy_process_group()


def test_a_step_on_gradients_from_before_a_commit_is_refused():
    def accumulate(state, update, is_disturbed):
        model(torch.ones(1)).backward()
        state.commit()
        if is_disturbed:
            roll_back(state)
            begin_membership(state)
        model(torch.ones(1)).backward()
        update()

    for is_disturbed in (False, True):
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters())
        with pytest.raises(ValueError, match="commit only after the optimizer's step"):
            accumulate(enter(State(model=model)), optimizer.step, is_disturbed)
    fork_job(update_by_hand, [0])


def update_by_hand():
    state = enter(State(model=(model := nn.Linear(1, 1))))

    def train(passes):
        for number in range(1, 5):
            model(torch.ones(1)).backward()
            if number % passes == 0:
                with torch.no_grad():
                    model.bias -= model.bias.grad
                    model.weight -= model.weight.grad
                model.zero_grad()
            state.commit()

    train(1)
    with pytest.raises(ValueError, match="commit only after the optimizer's step"):
        train(2)


@pytest.mark.slow
def test_a_gan_whose_set_up_changes_survives_a_kill_and_a_join(tmp_path):
    launch(train_a_gan, ["-np", "2", "-min-np", "1"], str(tmp_path))
    assert len(list(tmp_path.glob("passed *"))) == 2


def make_gan():
    torch.manual_seed(0)
    generator, critic = nn.Linear(2, 2).double(), nn.Linear(2, 1).double()
    optimizers = [torch.optim.Adam([x.weight], 0.1) for x in (generator, critic)]
    return {"generator": generator, "critic": critic, "optimizers": optimizers}


def step_gan(step, x, generator, critic, optimizers):
    """Each pass leaves gradients in the other model, which no step uses."""
    if step in (2, 5):
        optimizers[step % 2].add_param_group({"params": [(generator, critic)[step % 2].bias]})
    for optimizer, sign in zip(optimizers, (1, -1), strict=True):
        optimizer.zero_grad()
        (sign * critic(generator(x)).tanh().mean()).backward()
        optimizer.step()


def train_a_gan(folder):
    gc.freeze()
    parts, alone = make_gan(), make_gan()
    data = torch.linspace(-1, 2, 8, dtype=torch.float64).view(4, 2)
    for optimizer in parts["optimizers"]:
        kt.DistributedOptimizer(optimizer)
    state = kt.elastic.State(**parts, step=0)

    @run
    def train(state):
        while state.step < 8:
            step_gan(state.step, data[kf.rank() :: kf.size()], **parts)
            if state.step == 2:
                die_once(folder, "after add_param_group", 1)
            kf.barrier()
            state.step += 1
            state.commit()
            if state.step == 4:
                resize(2, state.commit)

    train(state)
    for step in range(8):
        step_gan(step, data, **alone)
    for name in ("generator", "critic"):
        torch.testing.assert_close(parts[name].state_dict(), alone[name].state_dict())
    Path(folder, f"passed {kf.rank()}").touch()
