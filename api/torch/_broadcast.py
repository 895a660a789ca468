"""Copies one rank's model, optimizer or other state to the rest. The root's is never changed."""

import io
import pickle
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

import torch

from kungfu import Group, MismatchError
from kungfu._torch_state import load_optimizer
from kungfu.torch._ledger import Ledger, ledger_of


def broadcast_parameters(state_dict: Any, root: int = 0, *, group: Group | None = None) -> None:
    """Overwrites a module's, a state dict's or an iterable's tensors with the root's, in place."""
    ledger, entries = ledger_of(group), _named_tensors(state_dict)
    listing = [f"{name} {tensor.dtype}{list(tensor.shape)}" for name, tensor in entries]
    if not ledger.run("consensus", "\n".join(listing)):
        raise _first_difference(ledger.run("all_gather_object", listing))
    for _, tensor in entries:
        # The root's own tensor is only read, so that a graph that has saved it stays valid.
        target = tensor.data.contiguous() if ledger.group.rank() == root else tensor.detach()
        ledger.run("broadcast", target, root=root, out=target)


def broadcast_optimizer_state(optimizer: Any, root: int = 0, *, group: Group | None = None) -> None:
    """Gives every rank the root's moments, step counts and options. It takes no step to do so."""
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise TypeError(f"optimizer must be a torch.optim.Optimizer, not {optimizer!r}")
    ledger = ledger_of(group)
    state = _roots_state(ledger, optimizer, root)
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
    state = _roots_state(ledger, thing, root)
    if ledger.group.rank() != root:
        thing.load_state_dict(state)


def check_stateful(thing: Any) -> None:
    if not (hasattr(thing, "state_dict") and hasattr(thing, "load_state_dict")):
        raise TypeError(f"a {type(thing).__name__} lacks state_dict() or load_state_dict()")


def _named_tensors(source: Any) -> list[tuple[str, Any]]:
    if isinstance(source, torch.nn.Module):
        source = source.state_dict()
    if isinstance(source, Mapping):
        # A module's extra state need not be a tensor, and cannot be changed in place.
        entries = [(str(name), x) for name, x in source.items() if torch.is_tensor(x)]
        return sorted(entries, key=lambda entry: entry[0])
    entries = []
    for index, entry in enumerate([source] if torch.is_tensor(source) else source):
        name, tensor = entry if isinstance(entry, tuple) and len(entry) == 2 else (index, entry)
        if not torch.is_tensor(tensor):
            raise TypeError(
                "pass a module, its state_dict(), or an iterable of tensors or of (name, tensor) "
                f"pairs. Entry {name} is a {type(tensor).__name__}."
            )
        entries.append((str(name), tensor))
    return entries


def _first_difference(listings: list[list[str]]) -> MismatchError:
    rank = next(rank for rank, listing in enumerate(listings) if listing != listings[0])
    pairs = zip_longest(listings[0], listings[rank], fillvalue="nothing")
    first, other = next(pair for pair in pairs if pair[0] != pair[1])
    return MismatchError(
        f"broadcast_parameters does not match across ranks: rank 0 passed {first} where "
        f"rank {rank} passed {other}.\nEvery rank must build the same model."
    )


def _roots_state(ledger: Ledger, thing: Any, root: int) -> Any:
    """Pickles only the structure. Tensors travel by themselves, where they lie."""
    if ledger.group.size() == 1:
        return ledger.run("broadcast_object", None, root=root)
    is_root, outline = ledger.group.rank() == root, io.BytesIO()
    tensors: list[Any] = []

    class Writer(pickle.Pickler):
        def persistent_id(self, x: Any) -> int | None:
            if not isinstance(x, torch.Tensor) or x.layout != torch.strided:
                return None
            tensors.append(x.data)
            return len(tensors) - 1

    class Reader(pickle.Unpickler):
        def persistent_load(self, index: int) -> Any:
            return tensors[index]

    if is_root:
        Writer(outline).dump(thing.state_dict())
    # Fused optimizers need their state laid out as the root's is.
    kinds = [
        (x.shape, x.dtype, x.device.type, torch.empty_like(x, device="meta").stride())
        for x in tensors
    ]
    pickled, kinds = ledger.run("broadcast_object", (outline.getvalue(), kinds), root=root)
    if not is_root:
        for shape, dtype, device, strides in kinds:
            where = device if torch.cuda.is_available() else "cpu"
            tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=where))
    for tensor in tensors:
        target = tensor.contiguous() if is_root else tensor
        ledger.run("broadcast", target, root=root, out=target)
    return None if is_root else Reader(io.BytesIO(pickled)).load()
