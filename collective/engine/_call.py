"""One request as the C engine sees it, with all the memory that the engine may touch."""

from typing import Any

import numpy as np

from kungfu.collective.operations import EngineRequest
from kungfu.collective.programs import NcclProgram, Program
from kungfu.native import Arena, ffi, lib
from kungfu.native.limits import no_memory_for
from kungfu.transport.arrays import View, read_array

_ORIGIN = ffi.cast("char *", 0)


class NativeCall:
    """A `kf_call`, with the Python objects that own the memory it points to."""

    __slots__ = ("gpu", "native", "nccl_program", "program", "request")
    nccl_program: NcclProgram

    def __init__(self, request: EngineRequest, program: Program, native: Any) -> None:
        self.request, self.program, self.native = request, program, native
        self.gpu: Any = None  # a `kf_gpu_call`, if an array is on a GPU

    @property
    def views(self) -> list[View]:
        source, target = self.request.source, self.request.target
        return [view for view in (source, None if target is source else target) if view is not None]

    def release_arrays(self) -> None:
        """Lets go of the caller's arrays, which the engine must be done with."""
        self.request = self.request._replace(source=None, target=None)


def prepare_call(request: EngineRequest, program: Program, arena: Arena | None) -> NativeCall:
    """Makes a call ready to submit. It copies an input that the output would overwrite.

    It copies no other, even for a call with a handle. Large calls would be slower, and one that
    reads an earlier call's `out` would get stale values.
    """
    source, target = request.source, request.target
    reads = source.address if source is not None else 0
    writes = target.address if target is not None else 0
    loads = source.device if source is not None else None
    stores = target.device if target is not None else None
    # A mirror is such a copy already.
    if source is not target and source and target and not loads and source.overlaps(target):
        if not (reads == writes and program.native.may_run_in_place):
            source.copy_to(copy := np.empty(source.nbytes, np.uint8))
            source = read_array(copy)
            request, reads = request._replace(source=source), source.address

    if not (native := lib.kf_call_new(program.native, _ORIGIN + reads, _ORIGIN + writes)):
        raise no_memory_for("a collective call")
    call = NativeCall(request, program, ffi.gc(native, lib.kf_call_free))
    if request.residual is not None:
        native.residual = _ORIGIN + request.residual.ctypes.data
    if loads or stores:
        arrays = [memory.native if memory else ffi.NULL for memory in (loads, stores)]
        rows, may_share = (program.input_rows, program.output_rows), program.native.may_run_in_place
        call.gpu = native.gpu = ffi.new("kf_gpu_call *", [(*arrays, *rows, may_share)])
    elif program.may_go_direct and arena is not None and target is not None:
        if shared_input := arena.locate(reads, target.nbytes):
            native.shared_input = ffi.cast("void *", shared_input)
            native.shared_output = ffi.cast("void *", arena.locate(writes, target.nbytes))
    return call
