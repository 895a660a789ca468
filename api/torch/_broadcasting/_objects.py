"""Gives other ranks a copy of anything that holds tensors."""

import io
import pickle
from typing import Any

import torch

from kungfu._frameworks import _torch_tensors
from kungfu.torch._calls._tracker import CallTracker


class _StructurePickler(pickle.Pickler):
    """Pickles all but the tensors, which it collects, to be sent with no copy."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.places: dict[Any, int] = {}  # of each tensor

    def persistent_id(self, x: Any) -> Any:
        # A Parameter pickles itself, as a tensor and what makes it a Parameter.
        if not isinstance(x, torch.Tensor) or type(x) is torch.nn.Parameter:
            return None
        _torch_tensors.refuse_subclass(x, "a tensor in it")
        if not _torch_tensors.is_dense(x):
            return _torch_tensors.take_apart(x)
        return self.places.setdefault(x, len(self.places))


def send_from_root(tracker: CallTracker, get: Any, root: int, what: str) -> Any:
    """Gives the other ranks what `get()` returns on the root. If it cannot be sent, all raise."""
    if tracker.group.size() == 1:
        return tracker.run("broadcast_object", None, root=root)
    is_root, writer = tracker.group.rank() == root, _StructurePickler(outline := io.BytesIO())
    failure = None
    if is_root:
        try:
            writer.dump(get())
        except Exception as error:
            failure = error
    tensors = list(writer.places)
    kinds = [(x.shape, x.dtype, x.device.type, _torch_tensors.dense_strides(x)) for x in tensors]
    header = outline.getvalue(), kinds, failure and repr(failure)
    pickled, kinds, reason = tracker.run("broadcast_object", header, root=root, purpose=what)
    if reason:
        raise TypeError(f"Rank {root} cannot send {what}: {reason}") from failure
    if not is_root:
        tensors += [_torch_tensors.new_tensor(*kind) for kind in kinds]
    for tensor in tensors:
        target = for_sending(tensor) if is_root else tensor
        tracker.run("broadcast", target, root=root, out=target)

    class TensorUnpickler(pickle.Unpickler):
        def persistent_load(self, key: Any) -> Any:
            return tensors[key] if isinstance(key, int) else _torch_tensors.put_together(*key)

    return None if is_root else TensorUnpickler(io.BytesIO(pickled)).load()


def for_sending(tensor: Any) -> Any:
    """A contiguous form of the root's tensor, whose use spoils no graph that has saved it."""
    return tensor.data.resolve_conj().resolve_neg().contiguous()
