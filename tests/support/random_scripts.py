"""Seeded training scripts whose fields are shared, rebound, frozen and grown at random."""

import copy
import random
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn

STEPS = 24


class Net(nn.Module):
    def __init__(self, is_tied):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3)
        if is_tied:
            self.last.weight = self.first.weight
        self.temperature = 1.0
        self.register_buffer("queue", torch.zeros(1))
        self.register_buffer("offset", torch.zeros(3), persistent=False)
        self.register_buffer("links", torch.eye(3).to_sparse())

    def forward(self, x):
        x = self.norm(self.first(x)) @ self.links.to_dense() + self.offset + self.queue.mean()
        return self.last(x.tanh()) / self.temperature


class Script:
    """`fields` are for a State. What a step does depends only on the seed and the step's number.

    A rank other than 0 starts with other values, as one that forgot to seed would.
    """

    def __init__(self, seed, rank=0):
        self.seed, choice = seed, random.Random(seed).choice
        torch.manual_seed(rank)
        numbers = np.random.default_rng(rank)
        # No step changes these.
        self.data, self.rows = np.arange(24.0).reshape(8, 3) / 24, torch.eye(4, 3)
        self.anchor, self.defaults = np.ones(3), {"rate": 1.0}
        # Steps reach these by the script's own names.
        self.flat, self.log, self.stats = numbers.random(6), [], SimpleNamespace(count=0)
        self.model = model = Net(choice([False, True]))
        self.scale = nn.Parameter(torch.rand(()))
        kind = choice([torch.optim.AdamW, lambda x, lr: torch.optim.SGD(x, lr, momentum=0.9)])
        self.optimizer = kind([*model.first.parameters(), self.scale], lr=0.1)
        self.group, self.sets_to_none = self.optimizer.param_groups[0], choice([False, True])
        fields = {
            "step": 0,
            "model": model,
            "optimizer": self.optimizer,
            "head": self.flat[:4],
            "tail": self.flat[4:],
            "log": self.log,
            "stats": self.stats,
            "centres": self.data[:2],
            "picked": self.rows[:2],
            "moving": self.anchor,
            "options": self.defaults,
            "best": choice([model.state_dict(), copy.deepcopy(model.state_dict()), None]),
            "teacher": choice([model, copy.deepcopy(model)]),
            "pool": {"a": numbers.random(4), "b": torch.rand(4), "c": None},
            "history": [np.zeros(2)],
            "earlier": None,
        }
        if choice([False, True]):
            fields["flat"] = self.flat
        names = list(fields)
        random.Random(seed).shuffle(names)
        self.fields = {name: fields[name] for name in names}

    def step(self, state):
        draw = random.Random(f"{self.seed} {state.step}")
        for change in draw.sample(_CHANGES, 4):
            change(self, state, draw)
        self.optimizer.zero_grad(set_to_none=self.sets_to_none)
        (self.model(self.rows).square().mean() * self.scale.exp()).backward()
        self.optimizer.step()
        self.flat += state.centres.sum() + state.moving.sum() * state.options["rate"]
        self.stats.count += 1
        self.log.append(float(state.tail[0]))
        state.step += 1

    def contents(self, state):
        """All that a step can read, as plain values."""
        own = [self.data, self.rows, self.anchor, self.defaults, self.flat, self.log, self.stats]
        fields = {name: getattr(state, name) for name in sorted(self.fields)}
        return _plain([*own, self.model, self.scale, self.group["lr"], fields])


def undisturbed(seed):
    """The contents after each step, with no State at all."""
    script = Script(seed)
    state = SimpleNamespace(**script.fields)
    contents = [script.contents(state)]
    for _ in range(STEPS):
        script.step(state)
        contents.append(script.contents(state))
    return contents


def _plain(x):
    if isinstance(x, nn.Module):
        flags = [m.training for m in x.modules()], [p.requires_grad for p in x.parameters()]
        return _plain([x.state_dict(), x.offset, x.temperature, flags])
    if isinstance(x, torch.optim.Optimizer):
        state = x.state_dict()
        return _plain([sorted(state["state"].items()), state["param_groups"]])
    if isinstance(x, torch.Tensor | np.ndarray):
        return str(x.dtype), (x.to_dense() if torch.is_tensor(x) else x).tolist()
    if isinstance(x, dict | SimpleNamespace):
        return {key: _plain(y) for key, y in (x if isinstance(x, dict) else vars(x)).items()}
    return list(map(_plain, x)) if isinstance(x, list | tuple) else x


def _rebind(script, state, draw):
    start = draw.randrange(6)
    state.centres = draw.choice([state.centres + 1, script.data[start : start + 2]])


def _rebind_others(script, state, draw):
    state.picked, state.moving = state.picked * 2, state.moving / 2
    state.options = {"rate": draw.random()}


def _keep_best(script, state, draw):
    state.best = draw.choice([copy.deepcopy, lambda x: x])(script.model.state_dict())


def _keep_teacher(script, state, draw):
    state.teacher = copy.deepcopy(script.model)


def _share(script, state, draw):
    pool = state.pool
    target, source = draw.sample(sorted(pool), 2)
    if (x := pool[source]) is not None:
        other = x.numpy() if torch.is_tensor(x) else torch.from_numpy(x)
        pool[target] = draw.choice([x, x[:], x[len(x) // 2 :], other, x + 1])


def _write(script, state, draw):
    if (x := state.pool[draw.choice(sorted(state.pool))]) is not None:
        x += draw.random()


def _grow(script, state, draw):
    state.history.append(np.concatenate([state.history[-1], [draw.random()]]))
    state.history[0] += 1
    state.pool[f"new {draw.randrange(2)}"] = np.ones(2)


def _share_list(script, state, draw):
    state.earlier = draw.choice([state.history, list(state.history), script.log])


def _freeze(script, state, draw):
    draw.choice([script.model.first, script.model.norm]).requires_grad_(draw.random() < 0.5)


def _add_group(script, state, draw):
    if len(script.optimizer.param_groups) == 1:
        more = [*script.model.norm.parameters(), script.model.last.bias]
        script.optimizer.add_param_group({"params": more, "lr": 0.05})
    script.group["lr"] *= 0.9


def _set_up(script, state, draw):
    script.model.norm.train(draw.random() < 0.5)
    script.model.temperature = draw.choice([1.0, 2.0])


def _change_buffers(script, state, draw):
    model = script.model
    model.queue = torch.cat([model.queue, torch.full([1], draw.random())])
    model.offset += 0.1
    model.links = (model.links.to_dense() + torch.eye(3).roll(draw.randrange(3), 0)).to_sparse()


def _rebind_weights(script, state, draw):
    script.model.first.weight.data = script.model.first.weight.data * 0.9


_CHANGES = [
    _rebind,
    _rebind_others,
    _keep_best,
    _keep_teacher,
    _share,
    _share,
    _write,
    _write,
    _grow,
    _share_list,
    _freeze,
    _add_group,
    _set_up,
    _change_buffers,
    _rebind_weights,
]
