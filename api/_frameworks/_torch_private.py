"""Every use of PyTorch's private interfaces, but for `_torch_distributed`'s. Both import torch.

A version that lacks something with no substitute is refused with an error that names it. Something
that only makes training faster has a slower fallback.
"""

import logging
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache
from operator import attrgetter
from typing import Any

import torch

from kungfu._frameworks._probe import require_names, version_error

TESTED = "2.13"
_NAMES = {
    "torch.Tensor": ["_indices", "_values", "_version"],
    "torch.nn.modules.batchnorm": ["_BatchNorm"],
}
require_names(torch, TESTED, _NAMES)

BatchNormBase = torch.nn.modules.batchnorm._BatchNorm
# How often a tensor has been written in place. Writes through `.data` and NumPy are not counted.
version_of = attrgetter("_version")
# Unlike the public methods, these take a sparse tensor that is not coalesced.
sparse_indices, sparse_values = torch.Tensor._indices, torch.Tensor._values


def make_quantized(form: str, parts: list[Any]) -> Any:
    """A "per_tensor" or "per_channel" tensor. Probed only here, since few scripts have one."""
    require_names(torch, TESTED, {"torch": [name := f"_make_{form}_quantized_tensor"]})
    return getattr(torch, name)(*parts)


def is_fsdp_shard(tensor: Any) -> bool:
    """Whether FSDP has sharded it. With `use_orig_params`, its class does not show that."""
    return bool(getattr(tensor, "_fsdp_flattened", False))


def is_module_state(mapping: Any) -> bool:
    """Whether a module's `state_dict()` made it."""
    return hasattr(mapping, "_metadata")


def reduction_of(node: Any) -> int | None:
    """The number of the `reduction` with which a loss function made this autograd node."""
    return getattr(node, "_saved_reduction", None)


# Modules

# A layer's own buffers and parameters by name, with those that are None.
buffers_of, parameter_slots_of = attrgetter("_buffers"), attrgetter("_parameters")
# The names of the buffers that its state dict leaves out.
unsaved_buffers_of = attrgetter("_non_persistent_buffers_set")


def member_dicts(layer: Any) -> list[dict[str, Any]]:
    """The dicts of a layer's parameters, buffers and children. TorchScript's layers have none."""
    members = layer._parameters, layer._buffers, layer._modules
    return [each for each in members if isinstance(each, dict)]


# Optimizers


def forget_unscaling(scaler: Any) -> None:
    """Makes a GradScaler forget the `unscale_()` of a step that never ended."""
    getattr(scaler, "_per_optimizer_states", {}).clear()


class ScalerHook:
    """Lets an optimizer act before `GradScaler.step` looks for overflows. That offers no hook."""

    # If it gives true, the scaler always steps, and leaves `found_inf` and `grad_scale` to `step`.
    _before_scaler_step: Callable[..., Any]

    @property
    def _step_supports_amp_scaling(self) -> Any:
        return self._before_scaler_step()

    @_step_supports_amp_scaling.setter
    def _step_supports_amp_scaling(self, value: Any) -> None:
        vars(self)["_step_supports_amp_scaling"] = value

    @property
    def _is_fused(self) -> Any:
        """Whether the plain optimizer unscales and skips by itself."""
        inherited = getattr(super(), "_step_supports_amp_scaling", False)
        return vars(self).get("_step_supports_amp_scaling", inherited)

    def __dir__(self) -> list[str]:
        # Debuggers read every attribute that is listed, on one rank.
        return [name for name in super().__dir__() if name != "_step_supports_amp_scaling"]


@cache
def check_scaler_hook() -> None:
    """Raises unless `ScalerHook` works. Without it, ranks would skip different steps."""
    calls = []

    class Trial(ScalerHook):
        def _before_scaler_step(self) -> None:
            calls.append(self)

    with suppress(Exception):  # The trial is no optimizer, so the step fails after the hook.
        scaler = torch.amp.GradScaler("cpu")
        scaler.scale(torch.ones((), device="cpu"))
        scaler.step(Trial())
    if not calls:
        raise version_error(torch, TESTED, "a GradScaler that reads _step_supports_amp_scaling")


# Watching gradients. Where `can_watch` is false, only `unwatched` and `snapshot` may be used.

# Inside, tensor subclasses do not hear of their use.
unwatched = getattr(torch._C, "DisableTorchFunctionSubclass", nullcontext)
# The function with which GradScaler unscales gradients, without its underscores.
UNSCALE = "amp_foreach_non_finite_check_and_unscale"
# The tensor of which it is a view, or None.
base_of = attrgetter("_base")


@contextmanager
def plain_mode() -> Iterator[None]:
    """Leaves whatever mode the script is in, such as the tracing of torch.compile."""
    no_dispatch = getattr(torch._C, "_DisableTorchDispatch", nullcontext)
    with no_dispatch(), torch.inference_mode(False), torch.no_grad():
        yield


def snapshot(tensor: Any, *, lazily: bool) -> Any:
    """A copy. A lazy one takes no memory until the tensor is written."""
    with plain_mode():
        # Memory that NumPy or a bucket shares is not resizable.
        if lazily and not tensor.is_sparse and tensor.untyped_storage().resizable():
            with suppress(RuntimeError):
                return torch._lazy_clone(tensor)
        return tensor.clone()


def mark(tensor: Any) -> None:
    """Makes its memory copy-on-write. Any write undoes that, and copies nothing."""
    with suppress(RuntimeError):  # Memory that torch does not own always counts as written.
        torch._lazy_clone(tensor)


def is_marked(tensor: Any) -> bool:
    return not tensor.is_sparse and bool(torch._C._is_cow_tensor(tensor))


def with_own_storage(memory: Any, shape: Any, strides: Any) -> Any:
    """A tensor in that flat memory, with a storage of its own, whose users can be counted."""
    flat = torch.frombuffer(memory.view(torch.uint8).numpy(), dtype=memory.dtype)
    tensor = flat.as_strided(shape, strides).data
    tensor.untyped_storage()._kungfu_owner = weakref.ref(tensor)
    return tensor


def count_users(tensor: Any) -> int:
    """How many tensors share its storage, apart from the one that `with_own_storage` made."""
    storage = tensor.untyped_storage()
    has_owner = hasattr(storage, "_kungfu_owner") and storage._kungfu_owner() is not None
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1 - has_owner  # One is `storage`.


def has_aliases(grad: Any, owner: Any) -> bool:
    """Whether anything else may point into its memory. `owner` is, or was, its parameter."""
    with unwatched():
        # DLPack holds the tensor itself.
        is_held = grad._use_count() > 1 + (owner.grad is grad)
        return not grad.is_sparse and (is_held or count_users(grad) > 1)


@cache
def can_watch() -> bool:
    """Whether the calls above work in this PyTorch. Warns once if not.

    They notice that a gradient is read, kept or changed. Without them, even scaling one needs
    `synchronize()` or `own_gradients()`.
    """
    with suppress(Exception), torch.inference_mode(False), torch.no_grad():
        if all(_watching_trials()):
            return True
    logging.getLogger("kungfu").warning(
        "PyTorch %s cannot show when a gradient changes. Training is as exact, but slower: "
        "gradients are reduced in step(), and not during backward.",
        torch.__version__,
    )
    return False


def _watching_trials() -> Iterator[bool]:
    class Observed(torch.Tensor):  # type: ignore[misc]
        @classmethod
        def __torch_function__(cls, *call: Any) -> str:
            return "noticed"

    yield unwatched is not nullcontext and hasattr(torch._C, "_DisableTorchDispatch")
    owner = torch.zeros(2, device="cpu")
    owner.grad = tensor = torch.zeros(2, device="cpu")
    yield not has_aliases(tensor, owner)
    alias = tensor.data
    yield has_aliases(tensor, owner)
    for write in (alias.zero_, alias.numpy):
        mark(tensor)
        yield is_marked(tensor)
        write()
        yield not is_marked(tensor)
    tensor.data = memory = with_own_storage(torch.zeros(2, device="cpu"), [2], [1])
    torch.autograd.graph.increment_version(tensor)
    tensor.__class__ = Observed
    yield tensor.add_(1) == "noticed"
    with unwatched():
        yield base_of(tensor) is None and version_of(tensor) > 0 and count_users(memory) == 1
    tensor.__class__ = torch.Tensor
    tensor.data = snapshot(tensor, lazily=False)
    yield not memory.any() and count_users(memory) == 0
