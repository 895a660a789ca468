"""Gives other ranks a copy of anything that holds tensors, and writes values into a tensor."""

import io
import pickle
from typing import Any

import torch

from kungfu._frameworks._torch_tensors import is_dense, put_together, refuse_subclass, take_apart
from kungfu.torch._calls._tracker import Ledger
from kungfu.torch._checks._checksum import deep_checksum


class _Writer(pickle.Pickler):
    """Pickles only the structure. Tensors travel by themselves, where they lie."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Any] = []
        self._places: dict[int, int] = {}

    def persistent_id(self, x: Any) -> Any:
        # A Parameter pickles itself, as a tensor and what makes it a Parameter.
        if not isinstance(x, torch.Tensor) or type(x) is torch.nn.Parameter:
            return None
        refuse_subclass(x, "a tensor in it")
        if not is_dense(x):
            return take_apart(x)
        if id(x) not in self._places:
            self._places[id(x)] = len(self.tensors)
            self.tensors.append(x)
        return self._places[id(x)]


def roots_copy(ledger: Ledger, get: Any, root: int, what: str) -> Any:
    """What `get()` returns on the root, for the other ranks. If it cannot be sent, all raise."""
    if ledger.group.size() == 1:
        return ledger.run("broadcast_object", None, root=root)
    is_root, writer = ledger.group.rank() == root, _Writer(outline := io.BytesIO())
    failure = None
    if is_root:
        try:
            writer.dump(get())
        except Exception as error:
            failure = error
    tensors = writer.tensors
    # Fused optimizers need their state laid out as the root's is.
    kinds = [
        (x.shape, x.dtype, x.device.type, torch.empty_like(x, device="meta").stride())
        for x in tensors
    ]
    header = outline.getvalue(), kinds, failure and repr(failure)
    pickled, kinds, reason = ledger.run("broadcast_object", header, root=root, purpose=what)
    if reason:
        raise TypeError(f"Rank {root} cannot send {what}: {reason}") from failure
    if not is_root:
        for shape, dtype, device, strides in kinds:
            where = device if torch.cuda.is_available() else "cpu"
            tensors.append(torch.empty_strided(shape, strides, dtype=dtype, device=where))
    for tensor in tensors:
        target = for_sending(tensor) if is_root else tensor
        ledger.run("broadcast", target, root=root, out=target)

    class Reader(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            return tensors[key] if isinstance(key, int) else put_together(*key)

    return None if is_root else Reader(io.BytesIO(pickled)).load()


def for_sending(tensor: Any) -> Any:
    """The root's own tensor is only read, so that a graph that has saved it stays valid."""
    return tensor.data.resolve_conj().resolve_neg().contiguous()


def overwrite(own: Any, value: Any, *, may_rebind: bool = True) -> bool:
    """Gives `own` those values. Where its memory cannot hold them, it gets other memory.

    That would not reach the tensor that `own` was detached from. So without `may_rebind`, the
    result is False.
    """
    with torch.inference_mode(own.is_inference()), torch.no_grad():
        value = value.to(own.device)
        if is_dense(own):
            target, source = own.detach(), value
            for axis, (length, stride) in enumerate(zip(own.shape, own.stride(), strict=True)):
                if length and not stride:
                    target, source = target.narrow(axis, 0, 1), source.narrow(axis, 0, 1)
            target.copy_(source)
            if own.is_contiguous():
                return True
        elif not may_rebind:
            _write_parts(own, value)
        if deep_checksum(own) == deep_checksum(value):
            return True
        if may_rebind:
            _rebind(own, value)
        return may_rebind


def _write_parts(own: Any, value: Any) -> None:
    parts = [take_apart(tensor)[1] for tensor in (own, value)]
    own_form, form = ([getattr(part, "shape", part) for part in each] for each in parts)
    if own_form == form:
        for target, source in zip(*parts, strict=True):
            if isinstance(target, torch.Tensor):
                target.copy_(source)


def _rebind(own: Any, value: Any) -> None:
    if is_dense(own) or own.is_sparse or own.is_quantized:
        own.data = value
    else:  # Setting `data` of these fails, or does nothing.
        if isinstance(own, torch.nn.Parameter):
            value = torch.nn.Parameter(value, own.requires_grad)
        torch.utils.swap_tensors(own, value)
