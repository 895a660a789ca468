"""Whole-array copies between a view, wherever it lives, and host memory."""

from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from kungfu.collective.arrays._view import View
from kungfu.native import Mirror, ffi

# These copies wait only for this rank's own GPU, never for a peer.
_DEVICE_TIMEOUT = 30 * 60.0


def copy_from(view: View, into: NDArray[np.uint8]) -> None:
    if view.device is None:
        into[:] = view.bytes()
    elif view.nbytes:
        with closing(Mirror(view.device, None)) as mirror:
            mirror.wait_loaded(_DEVICE_TIMEOUT)
            ffi.memmove(into, ffi.cast("char *", mirror.source_address), view.nbytes)


def copy_into(view: View, data: NDArray[np.uint8]) -> None:
    if view.device is None:
        view.bytes()[:] = data
    elif view.nbytes:
        with closing(Mirror(None, view.device)) as mirror:
            ffi.memmove(ffi.cast("char *", mirror.target_address), data, view.nbytes)
            mirror.store_all()
            mirror.wait_settled(_DEVICE_TIMEOUT)


def host_bytes(view: View) -> NDArray[np.uint8]:
    if view.device is None:
        return view.bytes()
    copy_from(view, data := np.empty(view.nbytes, np.uint8))
    return data
