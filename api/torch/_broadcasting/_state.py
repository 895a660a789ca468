"""Copies one rank's model, optimizer or other state to the rest. The root's is never changed."""

import copy
from collections.abc import Mapping, MappingView
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from kungfu import Group, MismatchError
from kungfu._frameworks._torch_optimizers import check_optimizer, load_optimizer
from kungfu._frameworks._torch_private import is_module_state
from kungfu._frameworks._torch_tensors import is_dense, refuse_subclass
from kungfu.collective.arguments import check_rank
from kungfu.torch._broadcasting._objects import for_sending, send_from_root
from kungfu.torch._broadcasting._overwriting import overwrite
from kungfu.torch._calls._tracker import CallTracker, tracker_of
from kungfu.torch._checks._checksum import deep_checksum


class _StateEntry(NamedTuple):
    """One tensor or other value of a model."""

    name: str
    value: Any
    # Such as extra state, which only `load_state_dict` can put into a module.
    needs_loading: bool = False
    # A buffer that is not persistent, and so may be a cache of another size on each rank.
    is_optional: bool = False

    def spec(self) -> tuple[str, Any]:
        """What ranks compare: a description, and the shape or "" if it has none, as when lazy."""
        if self.needs_loading:
            return f"{self.name} state", ""
        x = self.value
        kind = f"{x.dtype}{'' if x.layout == torch.strided else f' {x.layout}'}"
        if is_lazy(x):
            return f"{self.name} {kind}", ""
        if x.is_nested:
            return f"{self.name} nested {kind}", ""
        return f"{self.name} {kind}", list(x.shape)


def broadcast_parameters(state_dict: Any, root: int = 0, *, group: Group | None = None) -> None:
    """Overwrites all that a module holds, or a state dict's or an iterable's tensors, in place."""
    tracker = tracker_of(group)
    root = check_rank(root, tracker.group.size(), "root")
    is_root, is_module = tracker.group.rank() == root, isinstance(state_dict, torch.nn.Module)
    entries = _agree_on_entries(tracker, state_dict, root)
    are_copies = isinstance(state_dict, Mapping | MappingView)
    missed = []

    def take(entry: _StateEntry, value: Any) -> None:
        if entry.needs_loading:
            has_it = is_module or deep_checksum(entry.value) == deep_checksum(value)
        else:
            may_rebind = not are_copies or isinstance(entry.value, torch.nn.Parameter)
            has_it = overwrite(entry.value, value, may_rebind=may_rebind)
        if not has_it:
            missed.append(entry.name)

    others = []
    for entry in entries:
        if entry.needs_loading or not is_dense(tensor := entry.value):
            others.append(entry)
        elif is_root or tensor.is_contiguous():
            target = for_sending(tensor) if is_root else tensor.detach()
            tracker.run("broadcast", target, root=root, out=target)
        else:
            take(entry, tracker.run("broadcast", tensor, root=root))
    if others:
        sent = send_from_root(tracker, lambda: [entry.value for entry in others], root, "the model")
        pairs = [] if is_root else list(zip(others, sent, strict=True))
        for entry, value in pairs:
            take(entry, value)
        if is_module and (loaded := {e.name: value for e, value in pairs if e.needs_loading}):
            _load_part(state_dict, loaded)
    if are_copies and not tracker.run("consensus", "\n".join(missed)):
        name = next(names[0] for names in tracker.run("all_gather_object", missed) if names)
        raise MismatchError(
            f"The ranks differ in {name}, which cannot be changed through a state dict.\n"
            "Pass the module itself to broadcast_parameters."
        )


def broadcast_optimizer_state(optimizer: Any, root: int = 0, *, group: Group | None = None) -> None:
    """Gives every rank the root's moments, step counts and options. It takes no step to do so."""
    check_optimizer(optimizer)
    broadcast_state(optimizer, root, group=group)


def broadcast_state(thing: Any, root: int = 0, *, group: Group | None = None) -> None:
    """Gives every rank the root's state of anything that has `state_dict` and `load_state_dict`."""
    check_stateful(thing)
    if isinstance(thing, torch.nn.Module):
        return broadcast_parameters(thing, root, group=group)
    tracker = tracker_of(group)
    what = f"the state of the {type(thing).__name__}"
    state = send_from_root(tracker, thing.state_dict, root, what)
    if tracker.group.rank() == root:
        return
    if isinstance(thing, torch.optim.Optimizer):
        load_optimizer(thing, state)
    else:
        thing.load_state_dict(state)


def check_stateful(thing: Any) -> None:
    if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
        raise TypeError(f"a {type(thing).__name__} lacks state_dict() or load_state_dict()")


def _load_part(module: Any, part: dict[str, Any]) -> None:
    # In a dict of the module's own making, which carries the versions of its layers.
    state = copy.copy(module.state_dict())
    state.clear()
    state.update(part)
    module.load_state_dict(state, strict=False)


def _agree_on_entries(tracker: CallTracker, source: Any, root: int) -> list[_StateEntry]:
    """Lists the entries to copy, and gives lazy tensors the root's shapes. Or all ranks raise."""
    entries, refusal = [], ""
    try:
        entries = _list_entries(source, is_root=tracker.group.rank() == root)
    except TypeError as error:
        refusal = str(error)
    required = [entry.spec() for entry in entries if not entry.is_optional]
    optional = [entry.spec() for entry in entries if entry.is_optional]
    reports = [(refusal, required, optional)] * (root + 1)
    if not tracker.run("consensus", repr(reports[0])):
        reports = tracker.run("all_gather_object", reports[0])
    for rank, (reason, _, _) in enumerate(reports):
        if reason:
            raise TypeError(f"broadcast_parameters on rank {rank}: {reason}.")
    roots = reports[root][1]
    for rank, (_, specs, _) in enumerate(reports):
        for (wanted, shape), spec in zip_longest(roots, specs, fillvalue=("nothing", "")):
            if spec not in ((wanted, shape), (wanted, "")):
                raise MismatchError(
                    f"broadcast_parameters does not match across ranks: rank {root} passed "
                    f"{wanted}{shape} where rank {rank} passed {spec[0]}{spec[1]}.\n"
                    "Every rank must build the same model."
                )
    for entry, (_, shape) in zip(entries, roots, strict=False):  # The optional ones come last.
        if is_lazy(entry.value):
            entry.value.materialize(tuple(shape))
    return [
        entry
        for entry in entries
        if not entry.is_optional or all(entry.spec() in specs for _, _, specs in reports)
    ]


def _list_entries(source: Any, *, is_root: bool) -> list[_StateEntry]:
    def check(name: str, x: Any) -> None:
        if isinstance(x, torch.Tensor) and (is_root or not is_lazy(x)):
            if x.is_meta:  # Asked first, since any use makes a watched gradient a plain tensor.
                raise TypeError(f"{name} is on the meta device. Give it memory, with to_empty()")
            refuse_subclass(x, name)

    if isinstance(source, torch.nn.Module):
        buffers = dict(source.named_buffers(remove_duplicate=False))
        held = dict(source.named_parameters(remove_duplicate=False)) | buffers
        for name, tensor in held.items():  # Before a sharded module gathers its state dict.
            check(name, tensor)
        state = source.state_dict()
        entries = [_StateEntry(n, held.get(n, state[n]), n not in held) for n in sorted(state)]
        entries += [
            _StateEntry(n, buffers[n], is_optional=True) for n in sorted(buffers.keys() - state)
        ]
    elif isinstance(source, Mapping):
        is_of_module, entries = is_module_state(source), []
        for name, x in sorted(((str(key), x) for key, x in source.items()), key=lambda e: e[0]):
            is_extra = name.endswith("_extra_state")
            if is_extra or is_of_module or torch.is_tensor(x):
                entries.append(_StateEntry(name, x, is_extra or not torch.is_tensor(x)))
    else:
        entries = []
        for index, entry in enumerate([source] if torch.is_tensor(source) else source):
            name, x = entry if isinstance(entry, tuple) and len(entry) == 2 else (index, entry)
            if not torch.is_tensor(x):
                raise TypeError(
                    "pass a module, its state_dict(), or an iterable of tensors or of (name, "
                    f"tensor) pairs. Entry {name} is a {type(x).__name__}"
                )
            entries.append(_StateEntry(str(name), x))
    for entry in entries:
        check(entry.name, entry.value)
    return entries
