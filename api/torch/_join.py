"""Uneven inputs: a rank that has run out of batches stands in for itself until all have."""

import math
import queue
import time
from contextlib import suppress
from typing import Any

import torch

from kungfu import CollectiveTimeoutError, Group, Handle, MismatchError
from kungfu._core import core_of
from kungfu._frameworks._torch_optimizers import reducers
from kungfu.collective.engine import Task
from kungfu.collective.operations import EngineRequest, Operation, Signature
from kungfu.native.formatting import name_ranks
from kungfu.torch._batch_norm import running_statistics
from kungfu.torch._broadcasting._state import (
    broadcast_optimizer_state,
    broadcast_parameters,
    broadcast_state,
    check_stateful,
)
from kungfu.torch._calls._tracker import Call, Ledger, ledger_of, resolve_group

# With no call in flight, only asking reveals that a rank has gone.
_PING_SECONDS = 0.25


def join(*stateful: Any, group: Group | None = None) -> int:
    """Every rank calls this when its batches run out. Returns a rank that ran out last.

    Meanwhile it adds zeros to the others' sums and averages, whose divisor stays the group's size.
    At the end all ranks take that last rank's parameters and optimizer state, and its state of each
    of `stateful`: pass the model, for its buffers, and any scheduler or GradScaler.
    """
    for thing in stateful:
        check_stateful(thing)
    ledger = ledger_of(group)
    if ledger.group.size() == 1:
        return 0
    # By label, which is the same on every rank.
    optimizers = {
        reducer.label: optimizer
        for optimizer, reducer in reducers.items()
        if resolve_group(reducer.group) is ledger.group
    }
    votes = {label: reducers[optimizer].abstention() for label, optimizer in optimizers.items()}
    ledger.announce_joining()
    missed = _stand_in(ledger, votes)
    ledger.finish_joining()
    for optimizer in optimizers.values():
        reducers[optimizer].finish_early_calls()

    reports = ledger.group.all_gather_object((missed, list(optimizers)), name="join")
    last = min(range(len(reports)), key=lambda rank: (reports[rank][0], -rank))
    if any(count for count, _ in reports):
        for label in sorted(set(optimizers).intersection(*(labels for _, labels in reports))):
            optimizer = optimizers[label]
            reducers[optimizer].reset()
            parameters = reducers[optimizer].drift.in_order(optimizer)
            broadcast_parameters(parameters + running_statistics(parameters), last, group=group)
            if optimizer._state_is_shared:
                broadcast_optimizer_state(optimizer, last, group=group)
    for thing in stateful:
        broadcast_state(thing, last, group=group)
    return last


def _stand_in(ledger: Ledger, votes: dict[str, Any]) -> int:
    """Matches the others' calls until all have joined. Returns how many it had to match."""
    group, missed = ledger.group, 0
    working = set(range(group.size())) - {group.rank()}
    running: list[tuple[Call, Handle[Any]]] = []
    last_heard = time.monotonic()
    while working:
        for entry in [entry for entry in running if entry[1].done()]:
            running.remove(entry)
            _finish(entry[1])
        try:
            rank, call = ledger.inbox.get(timeout=_PING_SECONDS)
        except queue.Empty:
            _check_on(group, working, time.monotonic() - last_heard)
            continue
        last_heard = time.monotonic()
        if call is None:
            working.discard(rank)
        elif ledger.claim(call):
            if call.name is not None:
                earlier = [handle for other, handle in running if other.name == call.name]
                for handle in (*earlier, *ledger.open_handles(call.name)):
                    _finish(handle)
            running.append((call, _match(ledger, call, votes.pop(call.purpose, None))))
            # An early bucket is no sign of a step: its backward pass may yet be discarded.
            missed += call.tag != "bucket"
    for _, handle in running:
        _finish(handle)
    return missed


def _check_on(group: Group, working: set[int], silence: float) -> None:
    if silence > core_of(group).engine.timeout:
        raise CollectiveTimeoutError(
            f"join timed out after {core_of(group).engine.timeout:g} s without a call from "
            f"{name_ranks(working)}. If ranks are only slow, raise KUNGFU_TIMEOUT.",
            working,
        )
    group.ping(min(working))


def _finish(handle: Handle[Any]) -> None:
    with suppress(MismatchError):  # It is for the ranks that made the call to handle.
        handle.wait()


def _match(ledger: Ledger, call: Call, vote: Any) -> Handle[Any]:
    if not call.has_stand_in:
        return Task(core_of(ledger.group).engine, _refuse(call)).run_in_background()
    if call.method == "barrier":
        return ledger.group.barrier_async(name=call.name)
    tensors = []
    for dtype_name, shape in call.arrays:
        dtype = getattr(torch, dtype_name.removeprefix("torch."))
        shape = [0, *shape[1:]] if call.method == "all_gather" else shape
        tensors.append(torch.full(shape, _neutral(call.options.get("op"), dtype), dtype=dtype))
    x = tensors if call.method in ("grouped_all_reduce", "adasum") else tensors[0]
    start = ledger.function(call, background=True)
    handle: Handle[Any] = start(x if vote is None else vote, name=call.name, **call.options)
    return handle


def _refuse(call: Call) -> Operation[None]:
    """Matches no other call, so those that need this rank raise at once."""
    yield EngineRequest(Signature("join"), name=call.name)


def _neutral(op: str | None, dtype: Any) -> Any:
    if op not in ("min", "max"):
        return int(op == "prod")
    if dtype == torch.bool:
        return op == "min"
    if dtype.is_floating_point or dtype.is_complex:
        return math.inf if op == "min" else -math.inf
    return torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min
