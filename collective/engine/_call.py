"""One request as the C engine sees it, with all the memory that the engine may touch."""

from typing import Any

import numpy as np

from kungfu.collective.arrays import read_array
from kungfu.collective.operations import EngineRequest
from kungfu.collective.programs import Program
from kungfu.native import Arena, Mirror, ffi, lib
from kungfu.native.limits import no_memory_for

_ORIGIN = ffi.cast("char *", 0)


class NativeCall:
    """A `kf_call`, with the Python objects that own the memory it points to."""

    __slots__ = ("mirror", "native", "program", "request")

    def __init__(self, request: EngineRequest, program: Program, native: Any) -> None:
        self.request, self.program, self.native = request, program, native
        self.mirror: Mirror | None = None

    def release_arrays(self) -> None:
        """Lets go of the caller's arrays, which the engine must be done with."""
        if self.mirror is not None:
            self.mirror.close()
        self.request = self.request._replace(source=None, target=None)


def prepare_call(request: EngineRequest, program: Program, arena: Arena | None) -> NativeCall:
    """Makes a call ready to submit. It copies an input that the output would overwrite."""
    source, target = request.source, request.target
    reads = source.address if source is not None else 0
    writes = target.address if target is not None else 0
    if source is not None and target is not None and source is not target:
        overlaps = reads < writes + target.nbytes and writes < reads + source.nbytes
        if overlaps and not (reads == writes and program.native.may_run_in_place):
            source.copy_to(copy := np.empty(source.nbytes, np.uint8))
            source = read_array(copy)
            request, reads = request._replace(source=source), source.address
    loads = source.device if source is not None and source.nbytes else None
    stores = target.device if target is not None and target.nbytes else None
    mirror = None
    if loads or stores:
        rows = {"source_rows": program.input_rows, "target_rows": program.output_rows}
        mirror = Mirror(loads, stores, **rows)
        reads = mirror.source_address if loads else reads
        writes = mirror.target_address if stores else writes

    if not (native := lib.kf_call_new(program.native, _ORIGIN + reads, _ORIGIN + writes)):
        raise no_memory_for("a collective call")
    call = NativeCall(request, program, ffi.gc(native, lib.kf_call_free))
    if mirror is not None:
        call.mirror, call.native.mirror = mirror, mirror.handle
    elif program.may_go_direct and arena is not None and target is not None:
        call.native.shared_input = arena.locate(reads, target.nbytes)
        call.native.shared_output = arena.locate(writes, target.nbytes)
    return call
