"""Saves and loads all of a torch module's tensors, of which its own methods miss or refuse some."""

from collections.abc import Iterator
from typing import Any

from kungfu._frameworks._checksums import bytes_of
from kungfu._frameworks._torch_private import buffers_of, unsaved_buffers_of
from kungfu._frameworks._torch_tensors import is_dense, is_tensor
from kungfu.elastic._snapshots._memory import MemoryLocation, locate

# The key of the buffers that are not persistent. Part of the checkpoint format.
_OTHER_BUFFERS = "kungfu_buffers"


def save_module(module: Any) -> Any:
    others = {
        name: buffers_of(layer)[key]
        for name, layer, key in _buffer_slots(module)
        if key in unsaved_buffers_of(layer)
    }
    state = module.state_dict()
    if others:
        state[_OTHER_BUFFERS] = others
    return state


def load_module(module: Any, state: Any) -> None:
    """Loads `state`, whose tensors replace the module's if they are not its own already.

    They are not copied over them: that memory may be something else's, or no longer fit.
    """
    for name, given in state.pop(_OTHER_BUFFERS, {}).items():
        path, _, key = name.rpartition(".")
        layer = module.get_submodule(path)
        if not _is_same(given, buffer := getattr(layer, key, None)):
            layer.register_buffer(key, _cast_like(given, buffer), persistent=False)
    own = module.state_dict()
    for name, layer, key in list(_buffer_slots(module)):
        given, buffer = state.get(name), buffers_of(layer)[key]
        if given is None or _is_same(given, buffer):
            continue
        # Unless a hook has made what is saved.
        if buffer is None or not is_dense(buffer) or _is_same(own.get(name), buffer):
            buffers_of(layer)[key] = _cast_like(given, buffer)
    given_to: dict[MemoryLocation, Any] = {}
    taken_by: dict[MemoryLocation, MemoryLocation] = {}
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


def _buffer_slots(module: Any) -> Iterator[tuple[str, Any, str]]:
    """The full name, the layer and the key of each buffer, also of one that is None."""
    for path, layer in module.named_modules(remove_duplicate=False):
        for key, _ in buffers_of(layer).items():
            yield f"{path}.{key}" if path else key, layer, key


def _is_alike(a: Any, b: Any) -> bool:
    if not all(is_tensor(x) and is_dense(x) and x.numel() for x in (a, b)):
        return False
    return bool((a.shape, a.dtype, a.device) == (b.shape, b.dtype, b.device))


def _is_same(a: Any, b: Any) -> bool:
    return all(is_tensor(x) and is_dense(x) for x in (a, b)) and locate(a) == locate(b)


def _cast_like(given: Any, buffer: Any) -> Any:
    """Keeps the script's device and precision, as `load_state_dict` would."""
    if given is None or buffer is None or buffer.is_meta:
        return given
    is_cast = given.is_floating_point() and buffer.is_floating_point()
    return given.to(buffer.device, buffer.dtype if is_cast else given.dtype)
