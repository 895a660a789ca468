"""Random number generators, which a snapshot keeps by their state and not by pickle."""

import random
import sys
from typing import Any

import numpy as np

_BIT_GENERATORS = ("PCG64", "PCG64DXSM", "MT19937", "Philox", "SFC64")


def family_of(x: Any) -> str | None:
    """Names the type of a generator for `make`, or gives None. Part of the checkpoint format."""
    kind = type(x)
    if kind is random.Random:
        return "python"
    if kind is np.random.Generator or kind is np.random.RandomState:
        bits = state_of(x)["bit_generator"]
        return f"{kind.__name__}/{bits}" if bits in _BIT_GENERATORS else None
    if kind is getattr(sys.modules.get("torch"), "Generator", None):
        return f"torch/{x.device.type}"
    return None


def make(family: str) -> Any:
    match family.split("/"):
        case ["python"]:
            return random.Random()
        case ["Generator" | "RandomState" as kind, bits] if bits in _BIT_GENERATORS:
            return getattr(np.random, kind)(getattr(np.random, bits)())
        case ["torch", device]:
            import torch

            return torch.Generator(device)
    raise ValueError(f"{family!r} is no family of random number generators")


def state_of(x: Any) -> Any:
    if isinstance(x, random.Random):
        return x.getstate()
    if isinstance(x, np.random.Generator):
        return x.bit_generator.state
    return x.get_state(legacy=False) if isinstance(x, np.random.RandomState) else x.get_state()


def set_state(x: Any, state: Any) -> None:
    if isinstance(x, random.Random):
        x.setstate(state)
        return
    if isinstance(state, dict):
        # NumPy reads its buffers at these positions, unchecked.
        if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
            raise ValueError("the random number generator's position is outside its buffer")
    if isinstance(x, np.random.Generator):
        x.bit_generator.state = state
    elif isinstance(state, dict) == isinstance(x, np.random.RandomState):
        x.set_state(state)
    else:
        raise ValueError(f"a {type(state).__name__} is not the state of a {type(x).__name__}")
