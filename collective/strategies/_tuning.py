"""The thresholds by which AUTO chooses, and the file that stores them."""

import json
import os
from dataclasses import asdict, dataclass
from typing import Any, Self

from kungfu.collective.strategies._plan import Collective
from kungfu.collective.strategies._strategy import STRATEGY_NAMES, Strategy, resolve_strategy
from kungfu.native.formatting import brief
from kungfu.transport.files import atomic_write

_FORMAT = "kungfu-tuning"
_VERSION = 2  # 1 had no strategies
_LARGEST_FILE = 1 << 20
_THRESHOLDS = "local_small_bytes", "network_small_bytes", "ring_block_bytes"


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The size thresholds by which AUTO chooses how a call runs, and any exceptions to them.

    AUTO decides from these, the call's size and the hosts alone, so runs are reproducible.
    A call is small, and travels with its signature, if it is within both small limits and 256 KiB.
    """

    # The limit on a small call's bytes times the other ranks on the fullest host.
    local_small_bytes: int = 65536
    # The limit on a small call's bytes times log2 of the number of hosts, rounded up.
    network_small_bytes: int = 131072
    # Bytes per host from which a call takes the ring rather than a plan of fewer hops.
    ring_block_bytes: int = 524288
    # Each is a collective, the least and the most bytes, and the strategy for such calls.
    strategies: tuple[tuple[str, int, int, str], ...] = ()

    def __post_init__(self) -> None:
        for name in _THRESHOLDS:
            if type(value := getattr(self, name)) is not int or value < 0:
                raise ValueError(f"{name} must be a whole number of bytes, not {value!r}")
        is_list = isinstance(self.strategies, list | tuple)
        entries = map(_checked_entry, self.strategies if is_list else [self.strategies])
        object.__setattr__(self, "strategies", tuple(entries))

    def strategy_for(self, collective: Collective, nbytes: int) -> Strategy:
        names = (e[3] for e in self.strategies if e[0] == collective and e[1] <= nbytes <= e[2])
        return resolve_strategy(next(names, "AUTO"), 0)

    def takes_ring(self, collective: Collective, nbytes: int, hosts: int, ranks: int) -> bool:
        """Whether AUTO runs a call that is not small on the ring."""
        return nbytes >= (hosts if collective.is_elementwise else ranks) * self.ring_block_bytes

    def save(self, path: str | os.PathLike[str]) -> None:
        document = {"format": _FORMAT, "version": _VERSION, "thresholds": (fields := asdict(self))}
        document["strategies"] = fields.pop("strategies")
        with atomic_write(path) as file:
            file.write(json.dumps(document, indent=2).encode() + b"\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            with open(path, "rb") as file:
                return cls(**_fields_in(file.read(_LARGEST_FILE + 1)))
        except (OSError, ValueError, RecursionError) as error:
            raise ValueError(
                f"Cannot use the tuning file {os.fspath(path)}: {error}. "
                "Write a new one with kungfu-bench --tune."
            ) from error


def small_call_bytes(nbytes: int, host_count: int, most_ranks_on_host: int) -> tuple[int, int]:
    """What a call of `nbytes` counts against `local_small_bytes` and `network_small_bytes`."""
    others = most_ranks_on_host - 1
    # With no hop between hosts to save, reading every other rank's frame soon loses to slices.
    frames = max(others, 3 * others - 6) if host_count == 1 else others
    return nbytes * frames, nbytes * (host_count - 1).bit_length()


def _checked_entry(entry: Any) -> tuple[str, int, int, str]:
    match entry:
        case [str(collective), int(least), int(most), str(name)]:
            if collective in tuple(Collective) and name in STRATEGY_NAMES:
                return str(collective), least, most, name
    raise ValueError(
        f'each of the strategies must be like ["all_reduce", 0, 4096, "RING"], not {brief(entry)}'
    )


def _fields_in(text: bytes) -> dict[str, Any]:
    if len(text) > _LARGEST_FILE:
        raise ValueError("it is larger than 1 MiB")
    document = json.loads(text)
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ValueError(f'it lacks "format": "{_FORMAT}"')
    if (version := document.get("version")) not in (1, _VERSION):
        raise ValueError(f"it has version {version!r}, and this release reads 1 to {_VERSION}")
    thresholds = document.get("thresholds")
    if not isinstance(thresholds, dict):
        raise ValueError('it lacks the table "thresholds"')
    if unknown := [name for name in thresholds if name not in _THRESHOLDS]:
        raise ValueError(f"{unknown[0]!r} is not one of the thresholds {', '.join(_THRESHOLDS)}")
    return thresholds | {"strategies": document.get("strategies", ())}
