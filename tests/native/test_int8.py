"""kf_pack and kf_unpack against NumPy, bit for bit, with every instruction set."""

import numpy as np
import pytest

from kungfu import native
from kungfu.native import TYPE_CODES, ffi, lib
from support.reference import hard_to_round, rounded_to_int8


@pytest.mark.parametrize("instructions", native.available_instructions())
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_length_and_kind_of_block(instructions, dtype, request):
    before = native.selected_instructions()
    request.addfinalizer(lambda: native.select_instructions(before))
    native.select_instructions(instructions)
    values, code = hard_to_round(dtype), TYPE_CODES[dtype]
    for count in (0, 1, 7, 31, 33, 255, 256, 257, values.size):
        x = values[values.size - count :].copy()
        packed = np.empty(1 + lib.kf_packed_bytes(code, count), np.uint8)[1:]
        unpacked, errors = np.empty_like(x), np.empty_like(x)
        lib.kf_pack(*map(ffi.from_buffer, (packed, x, errors)), code, count)
        lib.kf_unpack(ffi.from_buffer(unpacked), ffi.from_buffer(packed), code, count)
        assert packed.tobytes() + unpacked.tobytes() + errors.tobytes() == rounded_to_int8(x)
    np.testing.assert_array_equal(unpacked[~np.isfinite(x)], x[~np.isfinite(x)])
    assert np.isfinite(unpacked[np.isfinite(x)]).all() and np.isfinite(errors).all()
