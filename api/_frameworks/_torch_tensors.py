"""Sparse, quantized, nested and subclassed tensors: telling them from dense ones, and copying them.

What `take_apart` returns is part of the checkpoint format.
"""

import sys
from typing import Any

_COMPRESSED = {
    "sparse_csr": ("crow_indices", "col_indices"),
    "sparse_bsr": ("crow_indices", "col_indices"),
    "sparse_csc": ("ccol_indices", "row_indices"),
    "sparse_bsc": ("ccol_indices", "row_indices"),
}


def is_tensor(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch"), "Tensor", ()))


def is_parameter(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch.nn"), "Parameter", ()))


def is_module(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch.nn"), "Module", ()))


def is_dtensor(x: Any) -> bool:
    return isinstance(x, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def without_ddp(x: Any) -> Any:
    """The module that `DistributedDataParallel` wraps, or else `x`."""
    ddp = getattr(sys.modules.get("torch.nn.parallel"), "DistributedDataParallel", ())
    return x.module if isinstance(x, ddp) else x


def dense_strides(tensor: Any) -> tuple[int, ...]:
    """The strides of a copy in the same order. Fused optimizers need their state laid out so."""
    return tuple(sys.modules["torch"].empty_like(tensor, device="meta").stride())


def new_tensor(shape: Any, dtype: Any, device_type: str, strides: Any = None) -> Any:
    """An empty tensor like one in another process. It is on the CPU if that device is missing."""
    torch = sys.modules["torch"]
    device = "cuda" if device_type == "cuda" and torch.cuda.is_available() else "cpu"
    if strides is None:
        return torch.empty(shape, dtype=dtype, device=device)
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


def refuse_subclass(tensor: Any, what: str) -> None:
    """Raises for a tensor subclass, which may be a shard or mean more than its elements."""
    from kungfu._frameworks._torch_private import is_fsdp_shard

    torch, kind = sys.modules["torch"], type(tensor)
    if is_fsdp_shard(tensor):
        name = "shard of FSDP"
    elif kind is torch.Tensor or kind is torch.nn.Parameter or tensor.layout == torch.jagged:
        return
    elif torch.nn.parameter.is_lazy(tensor):
        raise TypeError(f"{what} is lazy, and has no elements yet. Run a forward pass first")
    else:
        name = kind.__name__
    raise TypeError(
        f"{what} is a {name}, which cannot be copied between ranks as a plain tensor. "
        "Use plain tensors and parameters. An elastic job passes sharded objects to state.bind()"
    )


def is_dense(tensor: Any) -> bool:
    is_strided = tensor.layout == sys.modules["torch"].strided
    return is_strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def take_apart(tensor: Any) -> tuple[str, list[Any]]:
    """The form of a tensor that is not dense, and its parts: dense tensors and plain values."""
    from kungfu._frameworks._torch_private import sparse_indices, sparse_values

    x, layout = tensor.detach(), _name(tensor.layout)
    if x.is_meta:
        return "meta", [list(x.shape), _name(x.dtype)]
    if x.is_nested:
        return "nested", [layout, _name(x.dtype), *x.unbind()]
    if x.is_mkldnn:
        return "mkldnn", [x.to_dense()]
    if x.is_sparse:
        # Not coalesced, which would change how later sums round.
        return layout, [sparse_indices(x), sparse_values(x), list(x.shape), x.is_coalesced()]
    if layout in _COMPRESSED:
        indices = [getattr(x, method)() for method in _COMPRESSED[layout]]
        return layout, [*indices, x.values(), list(x.shape)]
    if _name(x.dtype) in ("quint4x2", "quint2x4"):
        raise TypeError(f"PyTorch cannot make a {x.dtype} tensor from its parts. Use quint8")
    if _name(x.qscheme()) == "per_tensor_affine":
        return "per_tensor", [x.int_repr(), x.q_scale(), x.q_zero_point()]
    scales, zeros = x.q_per_channel_scales(), x.q_per_channel_zero_points()
    return "per_channel", [x.int_repr(), scales, zeros, x.q_per_channel_axis()]


def put_together(form: str, parts: list[Any]) -> Any:
    """Undoes `take_apart`, and may keep the parts' memory. Checks them, since files hold them."""
    import torch

    from kungfu._frameworks._torch_private import make_quantized

    match form, parts:
        case "meta", [shape, dtype]:
            return torch.empty(shape, dtype=constant(dtype), device="meta")
        case "nested", [layout, dtype, *rows]:
            return torch.nested.nested_tensor(rows, dtype=constant(dtype), layout=constant(layout))
        case "mkldnn", [dense]:
            return dense.to_mkldnn()
        case "sparse_coo", [indices, values, shape, is_coalesced]:
            return torch.sparse_coo_tensor(
                indices, values, shape, is_coalesced=is_coalesced, check_invariants=True
            )
        case _, [_, _, _, _] if form in _COMPRESSED:
            return torch.sparse_compressed_tensor(
                *parts, layout=constant(form), check_invariants=True
            )
        case "per_tensor", [_, _, _]:
            return make_quantized(form, parts)
        case "per_channel", [integers, scales, _, axis] if len(scales) == integers.shape[axis]:
            return make_quantized(form, parts)
    raise ValueError(f"these are not the parts of a tensor of the form {form!r}")


def constant_name(x: Any) -> str | None:
    """The name of a dtype, a layout or a quantization scheme. None for anything else."""
    torch = sys.modules.get("torch")
    return _name(x) if torch and isinstance(x, torch.dtype | torch.layout | torch.qscheme) else None


def constant(name: str) -> Any:
    import torch

    # Not getattr, which imports submodules on demand.
    if constant_name(found := vars(torch).get(name)) is None:
        raise ValueError(f"PyTorch has no dtype or layout {name!r}")
    return found


def _name(x: Any) -> str:
    return str(x).removeprefix("torch.")
