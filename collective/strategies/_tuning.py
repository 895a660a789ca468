"""The thresholds by which AUTO chooses, and the file that stores them."""

import json
import os
from dataclasses import asdict, dataclass, fields
from typing import Self

from kungfu.collective.strategies._plan import Collective
from kungfu.transport.files import atomic_write

_FORMAT = "kungfu-tuning"
_VERSION = 1
_LARGEST_FILE = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """The size thresholds by which AUTO chooses how a call runs.

    AUTO decides from these, the call's size and the hosts alone, so runs are reproducible.
    A call is small, and travels with its signature, if it is within both small limits and 256 KiB.
    """

    # The limit on a small call's bytes times the other ranks on the fullest host.
    local_small_bytes: int = 65536
    # The limit on a small call's bytes times log2 of the number of hosts, rounded up.
    network_small_bytes: int = 131072
    # Bytes per host from which a call takes the ring rather than a plan of log n hops.
    ring_block_bytes: int = 65536

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if type(value) is not int or value < 0:
                raise ValueError(f"{name} must be a whole number of bytes, not {value!r}")

    def takes_ring(self, collective: Collective, nbytes: int, hosts: int, ranks: int) -> bool:
        """Whether AUTO runs a call that is not small on the ring."""
        return nbytes >= (hosts if collective.is_elementwise else ranks) * self.ring_block_bytes

    def save(self, path: str | os.PathLike[str]) -> None:
        document = {"format": _FORMAT, "version": _VERSION, "thresholds": asdict(self)}
        with atomic_write(path) as file:
            file.write(json.dumps(document, indent=2).encode() + b"\n")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Self:
        try:
            with open(path, "rb") as file:
                return cls(**_thresholds_in(file.read(_LARGEST_FILE + 1)))
        except (OSError, ValueError, RecursionError) as error:
            raise ValueError(
                f"Cannot use the tuning file {os.fspath(path)}: {error}. "
                "Write a new one with kungfu-bench --tune."
            ) from error


def small_call_bytes(nbytes: int, host_count: int, most_ranks_on_host: int) -> tuple[int, int]:
    """What a call of `nbytes` counts against `local_small_bytes` and `network_small_bytes`."""
    return nbytes * (most_ranks_on_host - 1), nbytes * (host_count - 1).bit_length()


def _thresholds_in(text: bytes) -> dict[str, int]:
    if len(text) > _LARGEST_FILE:
        raise ValueError("it is larger than 1 MiB")
    document = json.loads(text)
    if not isinstance(document, dict) or document.get("format") != _FORMAT:
        raise ValueError(f'it lacks "format": "{_FORMAT}"')
    if (version := document.get("version")) != _VERSION:
        raise ValueError(f"it has version {version!r}, and this release reads version {_VERSION}")
    thresholds = document.get("thresholds")
    if not isinstance(thresholds, dict):
        raise ValueError('it lacks the table "thresholds"')
    known = [field.name for field in fields(Tuning)]
    if unknown := [name for name in thresholds if name not in known]:
        raise ValueError(f"{unknown[0]!r} is not one of the thresholds {', '.join(known)}")
    return thresholds
