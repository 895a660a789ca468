"""Compiles a call for NCCL, if NCCL gives the result that we promise."""

from typing import Any

from kungfu.collective.operations import Signature
from kungfu.collective.programs._blocks import Extent
from kungfu.collective.strategies import Collective
from kungfu.native import ffi, lib

_TYPES = {
    name.removeprefix("KF_NCCL_").lower(): code
    for name, code in ffi.typeof("enum kf_nccl_type").relements.items()
}
# A function, the peer or the root, a count, and offsets into the input and the output.
_Step = tuple[int, int, int, int, int]


class NcclProgram:
    """A `kf_nccl_program`, with the memory that it points into."""

    __slots__ = ("_steps", "alignment", "in_place_offset", "native")

    def __init__(self, signature: Signature, size: int, rank: int) -> None:
        extent = Extent(signature, size, rank)
        self.alignment = unit = extent.unit_bytes
        steps = [
            (function, peer, count, reads * unit, writes * unit)
            for function, peer, count, reads, writes in _steps(extent, size, rank)
            if count
        ]
        self._steps = ffi.new("kf_nccl_step[]", steps)
        # Data that only moves is bytes.
        type_code = _TYPES[signature.dtype.name if signature.op else "uint8"]
        op = getattr(lib, f"KF_NCCL_{(signature.op or 'sum').upper()}")
        self.native: Any = ffi.new("kf_nccl_program *", (type_code, op, self._steps, len(steps)))
        # The one way in which the arrays may overlap: the input's address minus the output's.
        self.in_place_offset: int | None = None
        if extent.collective.is_elementwise:
            self.in_place_offset = 0
        elif extent.collective in (Collective.ALL_GATHER, Collective.REDUCE_SCATTER):
            self.in_place_offset = (extent.blocks[rank].output - extent.blocks[rank].input) * unit


def suits_nccl(signature: Signature) -> bool:
    if signature.collective is None or signature.collective.is_scan:
        return False
    # NCCL's minimum and maximum drop a NaN.
    is_float_extreme = signature.op in ("min", "max") and "float" in signature.dtype.name
    return signature.op is None or (signature.dtype.name in _TYPES and not is_float_extreme)


def _steps(extent: Extent, size: int, rank: int) -> list[_Step]:
    blocks, root, ranks = extent.blocks, extent.root, range(size)

    def send(peer: int, block: int) -> _Step:
        return lib.KF_NCCL_SEND, peer, blocks[block].length, blocks[block].input, 0

    def receive(peer: int, block: int) -> _Step:
        return lib.KF_NCCL_RECEIVE, peer, blocks[block].length, 0, blocks[block].output

    match extent.collective:
        case Collective.ALL_TO_ALL:
            sends = [send(peer, rank * size + peer) for peer in ranks]
            return sends + [receive(peer, peer * size + rank) for peer in ranks]
        case Collective.GATHER:
            return [send(root, rank), *(receive(peer, peer) for peer in ranks if rank == root)]
        case Collective.SCATTER:
            return [*(send(peer, peer) for peer in ranks if rank == root), receive(root, rank)]
        case Collective.ALL_GATHER if not extent.is_even:
            return [(lib.KF_NCCL_BROADCAST, peer, *blocks[peer]) for peer in ranks]
        case Collective.REDUCE_SCATTER if not extent.is_even:
            return [(lib.KF_NCCL_REDUCE, peer, *blocks[peer]) for peer in ranks]
    return [(getattr(lib, f"KF_NCCL_{extent.collective.name}"), root, extent.longest, 0, 0)]
