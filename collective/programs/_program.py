"""`Program`: how the C engine runs calls of one signature on this rank."""

from typing import Any

from kungfu.native import ffi, journal_text, lib

# The fields of a `kf_stage`.
Stage = dict[str, Any]


class Program:
    """A `kf_program`, with the memory that it points into."""

    __slots__ = ("_memory", "input_rows", "may_go_direct", "native", "output_rows", "peers")

    def __init__(self, digest: int, description: bytes, label: str) -> None:
        self._memory: list[Any] = []
        self.native = self.new("kf_program *", {"digest": digest, "description": description})
        text = journal_text(label, lib.KF_LABEL_BYTES)
        self.native.label = text[0]
        self.peers: set[int] = set()  # to whom it needs lanes
        self.may_go_direct = False  # whether ranks may read each other's `kf.empty` arrays
        self.input_rows = self.output_rows = 1  # how a mirror should see the arrays

    def new(self, c_type: str, contents: Any) -> Any:
        """C memory that lives as long as the program."""
        self._memory.append(memory := ffi.new(c_type, contents))
        return memory
