"""Micro-batches and empty shares under each way to combine gradients, against one process."""

import copy
import gc
import os
from contextlib import nullcontext
from functools import partial
from itertools import chain
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch.utils.data import DataLoader, TensorDataset

import kungfu as kf
import kungfu.torch as kt
from kungfu.elastic import Sampler, State
from kungfu.elastic._data import plan_of
from support.checks import each_check, run_checks
from support.disturbing import die_once, launch
from support.forking import fork_job
from support.training import adamw, assert_trained_alike, sgd

PLAIN_CALL = nn.Module.__call__
_random = torch.Generator().manual_seed(0)
X, Y = torch.randn(2, 15, 4, generator=_random, dtype=torch.float64)
TOKENS = torch.randint(11, (8, 5), generator=_random)


@each_check(__file__)
def test_three_ranks(checks):
    fork_job(all_checks, [0, 0, 0], checks)


@pytest.mark.slow
def test_gpt2_which_refuses_no_rows():
    fork_job(train_gpt2, [0, 0, 0])


@pytest.mark.slow
def test_a_job_that_shrinks_inside_a_step_keeps_its_cap(tmp_path):
    launch(shrink, ["-np", "3", "-min-np", "1", "-replace=false"], str(tmp_path))
    assert (tmp_path / "passed").exists()


def join():
    torch.set_default_dtype(torch.float64)
    place = {"rank": kf.rank(), "world_size": kf.size()}
    dist.init_process_group("kungfu", f"file://{os.getcwd()}/torch", **place)


def all_checks(checks):
    join()
    run_checks(globals(), checks)


class Net(nn.Module):
    """It has a buffer, which DDP broadcasts in each forward pass."""

    def __init__(self, refuses=False):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList([nn.Linear(4, 2), nn.Linear(2, 4)])
        self.scale, self.refuses = nn.Parameter(torch.ones(4)), refuses
        self.register_buffer("shift", torch.ones(4))

    def forward(self, x):
        x = self.blocks[0](x).tanh()
        if self.refuses and not len(x):
            raise ValueError("no rows")
        return self.blocks[1](x) * self.scale + self.shift


def mean_loss(model, x, y):
    result = model(x)
    assert result.shape == y.shape
    return functional.mse_loss(result, y)


def with_optimizer(model):
    return model, kt.DistributedOptimizer(sgd(model.parameters()), bucket_bytes=64)


def with_ddp(model):
    return DistributedDataParallel(model, bucket_cap_mb=1e-4), sgd(model.parameters())


def with_fsdp(model):
    from torch.distributed.fsdp import fully_shard

    mesh = dist.init_device_mesh("cpu", (kf.size(),))
    blocks = next(part for part in model.modules() if isinstance(part, nn.ModuleList))
    for part in (*blocks, model):
        fully_shard(part, mesh=mesh)
    return model, sgd(model.parameters())


WRAPPERS = with_optimizer, with_ddp, with_fsdp


def train_alone(model, optimizer, data, batch, loss_of):
    for indices in chain(*[torch.arange(len(data)).split(batch)] * 2):
        optimizer.zero_grad()
        loss_of(model, *data[indices]).backward()
        optimizer.step()


def compare(plain, wrap, data, batch, cap, loss_of=mean_loss, *, syncs_once=False):
    alone = copy.deepcopy(plain)
    model, optimizer = wrap(plain)
    sampler = Sampler(data, global_batch=batch, micro_batch=cap, shuffle=False)
    loader = DataLoader(data, batch_sampler=sampler)
    while sampler.epoch < 2:
        for step in sampler.steps(loader):
            optimizer.zero_grad()
            for inputs in step if cap else [step]:
                with model.no_sync() if syncs_once and not sampler.is_last else nullcontext():
                    (loss_of(model, *inputs) * sampler.weight).backward()
            optimizer.step()
    train_alone(alone, sgd(alone.parameters()), data, batch, loss_of)
    whole = [p.full_tensor() if wrap is with_fsdp else p for p in plain.parameters()]
    assert_close(whole, list(alone.parameters()), rtol=1e-6, atol=1e-6)
    assert nn.Module.__call__ is PLAIN_CALL and not torch.overrides.has_torch_function([X])


def check_training_equals_one_process():
    """A step of 7 takes up to 3 passes. An epoch's last has 1 sample, so two ranks have none."""
    data = TensorDataset(X, Y)
    for cap, refuses in [(None, True), (2, False), (1, False), (1, True)]:
        for wrap in WRAPPERS:
            compare(Net(refuses), wrap, data, 7, cap)
        compare(Net(refuses), with_ddp, data, 7, cap, syncs_once=True)


def train_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    def own_loss(model, tokens):
        return model(input_ids=tokens, labels=tokens).loss

    def loss_of_logits(model, tokens):
        logits = model(tokens, attention_mask=torch.ones_like(tokens)).logits
        assert logits.shape == (len(tokens), 5, 11)
        return functional.cross_entropy(logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())

    join()
    sizes = {"vocab_size": 11, "n_positions": 5, "n_embd": 8, "n_layer": 2, "n_head": 2}
    config = GPT2Config(**sizes, resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    for wrap in WRAPPERS:
        for cap, loss_of in [(None, own_loss), (1, own_loss), (2, loss_of_logits)]:
            torch.manual_seed(0)
            compare(GPT2LMHeadModel(config), wrap, TensorDataset(TOKENS), 7, cap, loss_of)


def shrink(folder):
    gc.freeze()
    torch.set_default_dtype(torch.float64)
    model, alone, data, counts = Net(), Net(), TensorDataset(X, Y), set()
    sampler = Sampler(data, global_batch=5, micro_batch=1, shuffle=False)

    @kf.elastic.run
    def train(state):
        while sampler.epoch < 2:
            for micro_batches in sampler.steps(DataLoader(data, batch_sampler=sampler)):
                state.optimizer.zero_grad()
                for count, (x, y) in enumerate(micro_batches, 1):
                    assert len(x) <= 1
                    if sampler.position == 15 and count == 2:
                        die_once(folder, f"in epoch {sampler.epoch}", kf.size() - 1 or None)
                    (mean_loss(model, x, y) * sampler.weight).backward()
                state.optimizer.step()
                counts.add(count)
                state.commit()

    train(kt.elastic.State(model, kt.DistributedOptimizer(adamw(model.parameters())), s=sampler))
    train_alone(alone, adamw(alone.parameters()), data, 5, mean_loss)
    assert_trained_alike(model, alone)
    assert counts == {2, 3, 5}
    Path(folder, "passed").touch()


def check_micro_batches_are_few_and_even_and_hold_the_same_samples():
    for options in ({"global_batch": 13}, {"global_batch": 2}, {"local_batch": 5}):
        for cap in (1, 2, 4, 100):
            whole, cut = Sampler(17, **options), Sampler(17, micro_batch=cap, **options)
            assert len(cut) == len(whole)
            for share, micro_batches in zip(whole.steps(), cut.steps(), strict=True):
                seen = [(x, cut.indices, cut.weight, cut.is_last) for x in micro_batches]
                parts, indices, weights, are_last = map(list, zip(*seen, strict=True))
                assert parts == indices and list(chain(*parts)) == share == cut.indices
                assert weights == [len(part) * 3 / cut.total for part in parts]
                assert are_last == [False] * (len(parts) - 1) + [True]
                ranks = kf.all_gather_object(list(map(len, parts)))
                sizes, count = list(chain(*ranks)), len(parts)
                assert len(sizes) == 3 * count and (count - 1) * cap * 3 < cut.total
                assert max(sizes) <= min(cap, min(sizes) + 1)
    with pytest.raises(kf.MismatchError, match="micro_batch: rank 0 has 1"):
        next(Sampler(4, global_batch=4, micro_batch=1 + kf.rank()).steps())


def check_a_forgotten_weight_is_refused():
    def train(model, optimizer, length, cap, factor_of=lambda x: 1):
        for step in Sampler(length, global_batch=12, micro_batch=cap).steps():
            for indices in step if cap else [step]:
                (mean_loss(model, X[indices], Y[indices]) * factor_of(indices)).backward()
            optimizer.step()

    for wrap in WRAPPERS:
        run = partial(train, *wrap(Net()))
        for length, cap, cause in [
            (4, None, "1 to 2 samples"),
            (9, 2, "1 to 2 samples"),
            (4, 1, "0 to 1 samples"),
            (12, 2, "counted in full"),
        ]:
            with pytest.raises(ValueError, match=rf"{cause}.*Multiply the loss by sampler\.weight"):
                run(length, cap)
            run(length, cap, len)
        run(12, 1, len)
        run(12, 2, lambda x: 1 / 2)
    # Nothing combines this model's gradients, so the script may weight them later.
    train(model := Net(), sgd(model.parameters()), 4, None)


def check_the_backend_s_collectives_are_a_step_s_work():
    @kf.elastic.run
    def train(state):
        for _ in state.sampler.steps():
            state.commit()
            dist.all_reduce(torch.ones(1))

    state = State(sampler=Sampler(9, global_batch=3))
    state.checkpoint_to("early")
    with pytest.raises(ValueError, match="end of the loop's body"):
        train(state)


def counting_sampler(cap=2):
    return Sampler(12, global_batch=4, micro_batch=cap, shuffle=False)


def test_unread_micro_batches_are_refused_and_their_step_is_not_done():
    state = State(sampler=(sampler := counting_sampler()))
    with pytest.raises(ValueError, match=r"commit\(\) comes with 1 of the step's micro-batches"):
        for micro_batches in sampler.steps():
            for _ in micro_batches:
                state.commit()
    with pytest.raises(ValueError, match="next step with 2 of the step's micro-batches"):
        list(sampler.steps())
    assert sampler.position == 0
    with pytest.raises(ValueError, match="step has ended"):
        next(micro_batches)
    with pytest.raises(ValueError, match="do not read those ahead"):
        for micro_batches in sampler.steps():
            [sampler.weight for _ in list(micro_batches)]


@pytest.mark.parametrize("step", [0, 1])
@pytest.mark.parametrize("read", [0, 1, 2])
def test_break_gives_back_only_a_step_with_unread_micro_batches(step, read):
    state = State(sampler=(sampler := counting_sampler()))
    for number, micro_batches in enumerate(sampler.steps()):
        for _ in zip(range(read if number == step else 2), micro_batches, strict=False):
            assert sampler.weight == 0.5
        if number == step:
            break
    state.commit()
    resumed = counting_sampler(3)
    resumed.load_state_dict(sampler.state_dict())
    assert next(next(resumed.steps()))[0] == 4 * (step + (read == 2))


def test_the_loader_loads_one_micro_batch_at_a_time():
    sampler, loaded = counting_sampler(), []
    loader = DataLoader(
        range(12), batch_sampler=sampler, collate_fn=lambda x: loaded.append(x) or x
    )
    assert len(loader) == 3
    for micro_batches in sampler.steps(loader):
        for batch in micro_batches:
            assert batch == loaded[-1] == sampler.indices and len(batch) == 2
    assert len(loaded) == 6
    for change, error in [(lambda x: x[::2], "one batch for each"), (lambda x: x * 2, "more")]:
        sampler = counting_sampler()
        with pytest.raises(ValueError, match=error):
            list(chain.from_iterable(sampler.steps(change(list(sampler)))))


def test_a_cap_that_cannot_be_kept_is_refused():
    with pytest.raises(ValueError, match="micro_batch"):
        counting_sampler(0)
    with pytest.raises(ValueError, match="cannot have a micro_batch"):
        plan_of(counting_sampler())
