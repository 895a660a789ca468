"""Saves and loads all of a torch module's tensors, of which its own methods miss or refuse some."""

import sys
from collections.abc import Iterator
from typing import Any

from kungfu._frameworks._checksums import bytes_of
from kungfu._frameworks._torch_tensors import is_dense
from kungfu.elastic.snapshots._memory import Location, locate

# The key of the buffers that are not persistent. Part of the checkpoint format.
_OTHER_BUFFERS = "kungfu_buffers"


def is_torch(x: Any, package: str, name: str) -> bool:
    return isinstance(x, getattr(sys.modules.get(f"torch.{package}"), name, ()))


def save_module(module: Any) -> Any:
    others = {
        name: owner._buffers[key]
        for name, owner, key in _buffers(module)
        if key in owner._non_persistent_buffers_set
    }
    state = module.state_dict()
    if others:
        state[_OTHER_BUFFERS] = others
    return state


def load_module(module: Any, state: Any) -> None:
    """A tensor of `state` that is not the module's own takes its place, and is not copied over it.

    That memory may be something else's, or of a shape or layout that no longer fits.
    """
    for name, given in state.pop(_OTHER_BUFFERS, {}).items():
        path, _, key = name.rpartition(".")
        owner = module.get_submodule(path)
        if not _is_same(given, buffer := getattr(owner, key, None)):
            owner.register_buffer(key, _like(given, buffer), persistent=False)
    own = module.state_dict()
    for name, owner, key in list(_buffers(module)):
        given, buffer = state.get(name), owner._buffers[key]
        if given is None or _is_same(given, buffer):
            continue
        # Unless a hook has made what is saved.
        if buffer is None or not is_dense(buffer) or _is_same(own.get(name), buffer):
            owner._buffers[key] = _like(given, buffer)
    given_to: dict[Location, Any] = {}
    taken_by: dict[Location, Location] = {}
    moves = [
        (parameter, locate(parameter), given)
        for name, parameter in module.named_parameters(remove_duplicate=False)
        if _is_same(own.get(name), parameter) and _is_alike(given := state.get(name), parameter)
    ]
    for parameter, location, given in moves:
        first = given_to.setdefault(location, given)
        # Format 1 stored tied weights as copies.
        is_split = not (first is given or bytes_of(first).equal(bytes_of(given)))
        if is_split or taken_by.setdefault(locate(given), location) != location:
            raise ValueError("other weights are tied in it than in this script's model")
        if locate(first) != location:
            parameter.data = first
    module.load_state_dict(state)


def _buffers(module: Any) -> Iterator[tuple[str, Any, str]]:
    for path, owner in module.named_modules(remove_duplicate=False):
        for key, _ in owner._buffers.items():
            yield f"{path}.{key}" if path else key, owner, key


def _is_alike(a: Any, b: Any) -> bool:
    if not all(sys.modules["torch"].is_tensor(x) and is_dense(x) and x.numel() for x in (a, b)):
        return False
    return bool((a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device))


def _is_same(a: Any, b: Any) -> bool:
    if not all(sys.modules["torch"].is_tensor(x) and is_dense(x) for x in (a, b)):
        return False
    return locate(a) == locate(b)


def _like(given: Any, buffer: Any) -> Any:
    """As `load_state_dict` would, keeps the script's device and precision."""
    if given is None or buffer is None or buffer.is_meta:
        return given
    is_cast = given.is_floating_point() and buffer.is_floating_point()
    return given.to(buffer.device, buffer.dtype if is_cast else given.dtype)
