"""Copies one rank's model, optimizer or other state to the rest. The root's is never changed."""

from collections import OrderedDict
from collections.abc import Mapping, MappingView
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch.nn.parameter import is_lazy

from kungfu import Group, MismatchError
from kungfu._frameworks._torch_optimizers import load_optimizer
from kungfu._frameworks._torch_tensors import is_dense, refuse_subclass
from kungfu.collective.arguments import check_rank
from kungfu.torch._broadcasting._objects import for_sending, overwrite, roots_copy
from kungfu.torch._calls._tracker import Ledger, ledger_of
from kungfu.torch._checks._checksum import deep_checksum


class _Entry(NamedTuple):
    name: str
    value: Any
    # Such as extra state, which only `load_state_dict` can put into a module.
    needs_loading: bool = False
    # A buffer that is not persistent, and so may be a cache of another size on each rank.
    is_optional: bool = False


class _Form(NamedTuple):
    """What ranks compare of an entry. A lazy tensor has no shape."""

    name: str
    kind: str
    shape: list[int] | None = None

    def __str__(self) -> str:
        return f"{self.name} {self.kind}{'' if self.shape is None else self.shape}"


def broadcast_parameters(state_dict: Any, root: int = 0, *, group: Group | None = None) -> None:
    """Overwrites all that a module holds, or a state dict's or an iterable's tensors, in place."""
    ledger = ledger_of(group)
    root = check_rank(root, ledger.group.size(), "root")
    is_root, is_module = ledger.group.rank() == root, isinstance(state_dict, torch.nn.Module)
    entries = _agree_on_entries(ledger, state_dict, root)
    are_copies = isinstance(state_dict, Mapping | MappingView)
    missed = []

    def take(entry: _Entry, value: Any) -> None:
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
            ledger.run("broadcast", target, root=root, out=target)
        else:
            take(entry, ledger.run("broadcast", tensor, root=root))
    if others:
        sent = roots_copy(ledger, lambda: [entry.value for entry in others], root, "the model")
        pairs = [] if is_root else list(zip(others, sent, strict=True))
        for entry, value in pairs:
            take(entry, value)
        loaded: Any = OrderedDict((e.name, value) for e, value in pairs if e.needs_loading)
        if is_module and loaded:
            loaded._metadata = getattr(state_dict.state_dict(), "_metadata", None)
            state_dict.load_state_dict(loaded, strict=False)
    if are_copies and not ledger.run("consensus", "\n".join(missed)):
        name = next(names[0] for names in ledger.run("all_gather_object", missed) if names)
        raise MismatchError(
            f"The ranks differ in {name}, which cannot be changed through a state dict.\n"
            "Pass the module itself to broadcast_parameters."
        )


def broadcast_optimizer_state(optimizer: Any, root: int = 0, *, group: Group | None = None) -> None:
    """Gives every rank the root's moments, step counts and options. It takes no step to do so."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {optimizer!r}")
    ledger = ledger_of(group)
    state = roots_copy(ledger, optimizer.state_dict, root, _state_of(optimizer))
    if ledger.group.rank() != root:
        load_optimizer(optimizer, state)


def broadcast_state(thing: Any, root: int = 0, *, group: Group | None = None) -> None:
    """For anything with `state_dict` and `load_state_dict`, such as a scheduler or a GradScaler."""
    check_stateful(thing)
    if isinstance(thing, torch.nn.Module):
        return broadcast_parameters(thing, root, group=group)
    if isinstance(thing, torch.optim.Optimizer):
        return broadcast_optimizer_state(thing, root, group=group)
    ledger = ledger_of(group)
    state = roots_copy(ledger, thing.state_dict, root, _state_of(thing))
    if ledger.group.rank() != root:
        thing.load_state_dict(state)


def check_stateful(thing: Any) -> None:
    if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
        raise TypeError(f"a {type(thing).__name__} lacks state_dict() or load_state_dict()")


def _state_of(thing: Any) -> str:
    return f"the state of the {type(thing).__name__}"


def _agree_on_entries(ledger: Ledger, source: Any, root: int) -> list[_Entry]:
    """What all ranks have, with lazy tensors given the root's shapes. Else all of them raise."""
    entries, refusal = [], ""
    try:
        entries = _list_entries(source, is_root=ledger.group.rank() == root)
    except TypeError as error:
        refusal = str(error)
    required = [_form_of(entry) for entry in entries if not entry.is_optional]
    optional = [_form_of(entry) for entry in entries if entry.is_optional]
    reports = [(refusal, required, optional)] * (root + 1)
    if not ledger.run("consensus", repr(reports[0])):
        reports = ledger.run("all_gather_object", reports[0])
    for rank, (reason, _, _) in enumerate(reports):
        if reason:
            raise TypeError(f"broadcast_parameters on rank {rank}: {reason}.")
    roots = reports[root][1]
    for rank, (_, forms, _) in enumerate(reports):
        for wanted, form in zip_longest(roots, forms, fillvalue="nothing"):
            if form != wanted and not (wanted != "nothing" and form == _Form(*wanted[:2])):
                raise MismatchError(
                    f"broadcast_parameters does not match across ranks: rank {root} passed "
                    f"{wanted} where rank {rank} passed {form}.\n"
                    "Every rank must build the same model."
                )
    for entry, form in zip(entries, roots, strict=False):  # The optional ones come last.
        if is_lazy(entry.value):
            entry.value.materialize(tuple(form.shape or ()))
    return [
        entry
        for entry in entries
        if not entry.is_optional or all(_form_of(entry) in forms for _, _, forms in reports)
    ]


def _form_of(entry: _Entry) -> _Form:
    name, x = entry[:2]
    if entry.needs_loading:
        return _Form(name, "state")
    kind = f"{x.dtype}{'' if x.layout == torch.strided else f' {x.layout}'}"
    if is_lazy(x):
        return _Form(name, kind)
    return _Form(name, f"nested {kind}") if x.is_nested else _Form(name, kind, list(x.shape))


def _list_entries(source: Any, *, is_root: bool) -> list[_Entry]:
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
        entries = [_Entry(n, held.get(n, state[n]), n not in held) for n in sorted(state)]
        entries += [_Entry(n, buffers[n], is_optional=True) for n in sorted(buffers.keys() - state)]
    elif isinstance(source, Mapping):
        is_of_module, entries = hasattr(source, "_metadata"), []
        for name, x in sorted(((str(key), x) for key, x in source.items()), key=lambda e: e[0]):
            is_extra = name.endswith("_extra_state")
            if is_extra or is_of_module or torch.is_tensor(x):
                entries.append(_Entry(name, x, is_extra or not torch.is_tensor(x)))
    else:
        entries = []
        for index, entry in enumerate([source] if torch.is_tensor(source) else source):
            name, x = entry if isinstance(entry, tuple) and len(entry) == 2 else (index, entry)
            if not torch.is_tensor(x):
                raise TypeError(
                    "pass a module, its state_dict(), or an iterable of tensors or of (name, "
                    f"tensor) pairs. Entry {name} is a {type(x).__name__}"
                )
            entries.append(_Entry(str(name), x))
    for entry in entries:
        check(entry.name, entry.value)
    return entries
