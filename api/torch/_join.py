"""Uneven inputs: a rank that has run out of batches matches the others' calls until all have."""

import math
import queue
import time
from contextlib import suppress
from typing import Any

import torch

from kungfu import CollectiveTimeoutError, Group, Handle, MismatchError
from kungfu._core import core_of, resolve_group
from kungfu._frameworks._torch_optimizers import reducers
from kungfu.collective.engine import Task
from kungfu.collective.operations import EngineRequest, Operation, Signature
from kungfu.native.formatting import name_ranks
from kungfu.torch._batch_norm import running_statistics
from kungfu.torch._broadcasting import _state
from kungfu.torch._calls._tracker import JOIN_CALL, CallRecord, CallTracker, tracker_of

# With no call in flight, only asking reveals that a rank has gone.
_PING_SECONDS = 0.25


def join(*stateful: Any, group: Group | None = None) -> int:
    """Waits until every rank has run out of batches. Returns a rank that ran out last.

    Meanwhile it adds zeros to the others' sums and averages, whose divisor stays the group's size.
    At the end all ranks take that last rank's parameters and optimizer state, and its state of each
    of `stateful`: pass the model, for its buffers, and any scheduler or GradScaler.
    """
    for thing in stateful:
        _state.check_stateful(thing)
    tracker = tracker_of(group)
    if tracker.group.size() == 1:
        return 0
    # By label, which is the same on every rank.
    optimizers = {
        reducer.label: optimizer
        for optimizer, reducer in reducers.items()
        if resolve_group(reducer.group) is tracker.group
    }
    reports = {label: reducers[x].report_after_joining() for label, x in optimizers.items()}
    tracker.announce_joining()
    missed = _match_calls(tracker, reports)
    tracker.finish_joining()
    for optimizer in optimizers.values():
        reducers[optimizer].finish_early_calls()

    outcomes = tracker.group.all_gather_object((missed, list(optimizers)), name="join")
    last = min(range(len(outcomes)), key=lambda rank: (outcomes[rank][0], -rank))
    if any(count for count, _ in outcomes):
        for label in sorted(set(optimizers).intersection(*(labels for _, labels in outcomes))):
            optimizer = optimizers[label]
            reducers[optimizer].reset()
            parameters = reducers[optimizer].drift.ordered_parameters(optimizer)
            tensors = parameters + running_statistics(parameters)
            _state.broadcast_parameters(tensors, last, group=group)
            if optimizer.has_shared_state:
                _state.broadcast_optimizer_state(optimizer, last, group=group)
    for thing in stateful:
        _state.broadcast_state(thing, last, group=group)
    return last


def _match_calls(tracker: CallTracker, reports: dict[str, Any]) -> int:
    """Matches the others' calls until all have joined. Returns how many it had to match."""
    group, missed = tracker.group, 0
    working = set(range(group.size())) - {group.rank()}
    running: list[tuple[CallRecord, Handle[Any]]] = []
    last_heard = time.monotonic()
    while working:
        for entry in [entry for entry in running if entry[1].done()]:
            running.remove(entry)
            _finish(entry[1])
        try:
            rank, call = tracker.inbox.get(timeout=_PING_SECONDS)
        except queue.Empty:
            _check_alive(group, working, time.monotonic() - last_heard)
            continue
        last_heard = time.monotonic()
        if call is None:
            working.discard(rank)
        elif tracker.claim(call):
            if call.name is not None:
                earlier = [handle for other, handle in running if other.name == call.name]
                for handle in (*earlier, *tracker.open_handles(call.name)):
                    _finish(handle)
            running.append((call, _match(tracker, call, reports.pop(call.purpose, None))))
            # An early bucket is no sign of a step: its backward pass may yet be discarded.
            missed += call.tag != "bucket"
    for _, handle in running:
        _finish(handle)
    return missed


def _check_alive(group: Group, working: set[int], silence: float) -> None:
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


def _match(tracker: CallTracker, call: CallRecord, report: Any) -> Any:
    """Starts this rank's side of a call, with data that does not change its result."""
    if not call.allows_joined_ranks:
        return Task(core_of(tracker.group).engine, _refuse(call)).run_in_background()
    if call.method == "barrier":
        return tracker.group.barrier_async(name=call.name)
    tensors = []
    for dtype_name, shape in call.arrays:
        dtype = getattr(torch, dtype_name.removeprefix("torch."))
        shape = [0, *shape[1:]] if call.method == "all_gather" else shape
        tensors.append(torch.full(shape, _neutral(call.options.get("op"), dtype), dtype=dtype))
    x = tensors if call.method in ("grouped_all_reduce", "adasum") else tensors[0]
    return tracker.make(call, x if report is None else report, background=True, **call.options)


def _refuse(call: CallRecord) -> Operation[None]:
    """A call that matches no other, so those that need this rank raise at once."""
    yield EngineRequest(Signature(JOIN_CALL), name=call.name)


def _neutral(op: str | None, dtype: Any) -> Any:
    if op not in ("min", "max"):
        return int(op == "prod")
    if dtype == torch.bool:
        return op == "min"
    if dtype.is_floating_point or dtype.is_complex:
        return math.inf if op == "min" else -math.inf
    return torch.iinfo(dtype).max if op == "min" else torch.iinfo(dtype).min
