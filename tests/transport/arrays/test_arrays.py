import array
import ctypes
import gc
import subprocess
import sys
import weakref
from collections import namedtuple

import ml_dtypes
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_st

from kungfu.native import TYPE_CODES, Arena, address_of, ffi
from kungfu.transport.arrays import (
    DataType,
    new_array,
    new_host_array,
    read_array,
    resolve_dtype,
    shared_array,
    update_array,
    write_array,
)

FLOAT32 = resolve_dtype("float32")
seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
# Older versions export no float8 and no read-only array, and never say that one is writable.
HAS_DLPACK_1 = torch.__version__ >= "2.9" and np.lib.NumpyVersion(np.__version__) >= "2.1.0"


def seen(view):
    """What C code would read."""
    data = ctypes.string_at(view.address, view.nbytes) if view.nbytes else b""
    assert view.bytes().tobytes() == data
    assert view.count * view.dtype.itemsize == view.nbytes and view.device is None
    assert type(view.shape) is tuple
    return data


def store(view, values):
    ctypes.memmove(view.address, values.tobytes(), view.nbytes)
    return view.result()


def grid():
    return np.arange(24, dtype=np.float32).reshape(4, 6)


class OnlyDLPack:
    def __init__(self, x):
        self.__dlpack__, self.__dlpack_device__ = x.__dlpack__, x.__dlpack_device__


class OldDLPack:
    def __init__(self, x):
        self.__dlpack__ = lambda stream=None: x.__dlpack__()
        self.__dlpack_device__ = x.__dlpack_device__


class OnlyConverts:
    def __init__(self, x):
        self.__array__ = lambda dtype=None, copy=None: x.copy()


class GpuArray:
    def __init__(self, **changes):
        self.__cuda_array_interface__ = {
            "version": 3,
            "shape": (2, 3),
            "typestr": "<f4",
            "data": (4096, False),
        } | changes


LAYOUTS = {
    "whole": lambda x: x,
    "rows": lambda x: x[1:3],
    "step": lambda x: x[:, ::2],
    "column": lambda x: x[:, 1],
    "transpose": lambda x: x.T,
    "zero-dim": lambda x: x[2, 3, ...],
    "one": lambda x: x[1:2, 4],
    "empty": lambda x: x[None, :0, :2],
}
SOURCES = {
    "numpy": (lambda x: x, lambda x: x),
    "torch": (torch.from_numpy, lambda x: x),
    "buffer": (lambda x: x, memoryview),
    "dlpack": (torch.from_numpy, OnlyDLPack),
}


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_reads_in_c_order_and_writes_through(source, layout):
    (convert, wrap), cut = SOURCES[source], LAYOUTS[layout]
    base, expected = grid(), grid()
    x = wrap(cut(convert(base)))
    is_writable = HAS_DLPACK_1 or source != "dlpack"
    for capture in (read_array, update_array) if is_writable else (read_array,):
        view = capture(x)
        assert (view.dtype, view.shape) == (FLOAT32, cut(expected).shape)
        assert seen(view) == cut(expected).tobytes()
        if view.count and cut(base).flags.c_contiguous:
            assert view.address == cut(base).ctypes.data
    if not is_writable:
        return
    for view in (update_array(x), write_array(x, FLOAT32, cut(base).shape)):
        cut(expected)[...] += 100
        assert store(view, cut(expected)) is x
        np.testing.assert_array_equal(base, expected)


@seeded
@given(st.data())
def test_random_numpy_views(data):
    shape = data.draw(numpy_st.array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=5))
    dtype = np.dtype(data.draw(st.sampled_from(["<i2", ">i4", ">f8", ">c8", "<f4"])))
    index = data.draw(numpy_st.basic_indices(shape, allow_newaxis=True, allow_ellipsis=False))
    index = (*index, ...) if isinstance(index, tuple) else (index, ...)
    base = np.arange(np.prod(shape, dtype=int)).reshape(shape).astype(dtype)
    expected = base.copy()
    axes = data.draw(st.permutations(range(base[index].ndim)))
    wanted = expected[index].transpose(axes)
    view = update_array(base[index].transpose(axes))
    assert seen(view) == wanted.astype(dtype.newbyteorder("=")).tobytes()
    wanted += 1000
    store(view, wanted.astype(dtype.newbyteorder("=")))
    np.testing.assert_array_equal(base, expected)


@pytest.mark.filterwarnings("ignore::PendingDeprecationWarning")
def test_other_inputs(tmp_path):
    float8 = torch.tensor([1.5]).to(torch.float8_e5m2)
    mapped = np.memmap(tmp_path / "mapped", np.float32, "w+", shape=(4, 6))
    mapped[:] = grid()
    unaligned = np.frombuffer(b"x" + grid().tobytes(), np.float32, offset=1)
    bfloat = grid().astype(ml_dtypes.bfloat16)
    complex_values = np.array([1 + 2j, 3 - 4j], np.complex64)
    for x, expected in [
        (mapped, grid()),
        (np.matrix(grid()).T, grid().T),
        (unaligned, grid().ravel()),
        (np.broadcast_to(grid()[0], (3, 6)), np.tile(grid()[0], (3, 1))),
        (bfloat[::-1], bfloat[::-1]),
        (np.float16(1.5), np.array(1.5, np.float16)),
        (bfloat[1, 1], np.array(7, ml_dtypes.bfloat16)),
        (np.datetime64("2020-01-02"), np.array("2020-01-02", "M8[D]")),
        (True, np.array(True)),
        (3, np.array(3, np.int64)),
        (2**63, np.array(2**63, np.uint64)),
        (2.5, np.array(2.5)),
        (1j, np.array(1j)),
        ([[1, 2], (3, 4.5)], np.array([[1, 2], [3, 4.5]])),
        (range(3), np.arange(3)),
        ([], np.empty(0)),
        (b"abc", np.array([97, 98, 99], np.uint8)),
        (bytearray(), np.empty(0, np.uint8)),
        (memoryview(b"abcd")[::-2], np.array([100, 98], np.uint8)),
        (array.array("h", [1, -2]), np.array([1, -2], np.int16)),
        ((ctypes.c_int32.__ctype_be__ * 2)(1, 2), np.array([1, 2], np.int32)),
        (OnlyConverts(grid()), grid()),
        (OldDLPack(grid()[::-1]), grid()[::-1]),
        (OnlyDLPack(torch.from_numpy(grid()).bfloat16().T), bfloat.T),
        (OnlyDLPack(torch.tensor([True, False])), np.array([True, False])),
        (OnlyDLPack(float8) if HAS_DLPACK_1 else float8, np.array([1.5], ml_dtypes.float8_e5m2)),
        (torch.from_numpy(grid()).bfloat16(), bfloat),
        (torch.nn.Parameter(torch.from_numpy(grid())) * 1, grid()),
        (torch.tensor([5]).expand(3), np.array([5, 5, 5])),
        (torch.from_numpy(complex_values).conj(), complex_values.conj()),
        (torch.from_numpy(complex_values)[:1].conj().imag, np.array([-2], np.float32)),
        (
            torch.from_numpy(grid()).reshape(1, 2, 3, 4).to(memory_format=torch.channels_last),
            grid().reshape(1, 2, 3, 4),
        ),
    ]:
        for _ in range(2):  # The second time, the caches are warm.
            view = read_array(x)
            assert (view.dtype.name, view.shape) == (expected.dtype.name, expected.shape), x
            assert seen(view) == expected.tobytes(), x


def test_names_agree_across_frameworks_and_tell_types_apart():
    for name, code in TYPE_CODES.items():
        from_torch = resolve_dtype(getattr(torch, name))
        assert from_torch == resolve_dtype(name) == resolve_dtype(np.dtype(name).newbyteorder())
        assert from_torch == (name, np.dtype(name).itemsize, code)
    assert resolve_dtype(np.longlong) == resolve_dtype(int) == resolve_dtype(torch.long)
    assert resolve_dtype(torch.float8_e4m3fn) == resolve_dtype(ml_dtypes.float8_e4m3fn)
    distinct = [
        *("U2", "S8", "V8", "V2", "M8[s]", "M8[ms]", "m8[s]", "i4,f4", "f4,i4", "i1,f4"),
        *(ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.int4, np.longdouble),
        np.dtype("i1,f4", align=True),
        [("a", "i4"), ("b", "f4")],
        [("é", ml_dtypes.bfloat16, (2, 2))],
        [("a", [("b", "U1")], (2,))],
    ]
    types = [read_array(np.zeros(2, dtype)).dtype for dtype in distinct]
    assert len({dtype.name for dtype in types}) == len(distinct)
    for dtype, original in zip(types, distinct, strict=True):
        assert dtype.code is None and resolve_dtype(dtype.name) == dtype
        assert new_host_array(dtype, (1,), prefer_tensor=False).result().dtype == original
    for bad in (None, "float33", object, "U", "(2,)f4", "{", "[1]", torch.qint8):
        with pytest.raises(TypeError):
            resolve_dtype(bad)
    for forged in (DataType("O", 8, None), DataType('{"a": "O"}', 8, None), DataType("f4", 8, 0)):
        with pytest.raises(TypeError, match="plain bytes"):
            new_host_array(forged, (1,), prefer_tensor=True)


@seeded
@given(numpy_st.nested_dtypes(max_leaves=4, max_itemsize=200))
def test_any_dtype_is_rebuilt_from_its_name(dtype):
    x = np.frombuffer(bytes(range(2 * dtype.itemsize % 256)).ljust(2 * dtype.itemsize), dtype)
    view = read_array(x)
    rebuilt = new_host_array(view.dtype, view.shape, prefer_tensor=False)
    rebuilt.bytes()[:] = view.bytes()
    assert resolve_dtype(rebuilt.result().dtype) == view.dtype
    assert seen(view) == x.astype(dtype.newbyteorder("=")).tobytes()


def test_swapped_array_fields_of_a_structure_are_converted():
    x = np.array([([1, 2],)], [("a", ">i4", (2,))])
    assert seen(read_array(x)) == np.array([1, 2], np.int32).tobytes()


@pytest.mark.filterwarnings("ignore")
def test_what_would_be_misread_is_refused():
    freed, shrunk = torch.zeros(4), torch.zeros(8)
    strided, tail = shrunk[::2], shrunk[6:]
    freed.untyped_storage().resize_(0)
    shrunk.untyped_storage().resize_(24)
    endless = []
    endless.append(endless)
    read_array(torch.zeros(1))  # Opens the quick path, which must refuse as well.
    for x, error, words in [
        (np.array([None]), TypeError, "references"),
        (np.zeros(1, "i4,O"), TypeError, "references"),
        (memoryview(np.array([None])), TypeError, "references"),
        (np.ma.array([1, 2], mask=[0, 1]), TypeError, "mask"),
        (OnlyConverts(np.ma.array([1], mask=[1])), TypeError, "mask"),
        ("text", TypeError, "not str"),
        (None, TypeError, "not NoneType"),
        ({"a": 1}, TypeError, "broadcast_object"),
        (np.ndarray, TypeError, "not type"),
        ([1, "2"], TypeError, "not str"),
        ([torch.zeros(1)], TypeError, "torch.stack"),
        ([[1], [2, 3]], ValueError, "differ in length"),
        (endless, ValueError, "nested"),
        (2**64, ValueError, "64-bit"),
        ([-1, 2**63 + 1], ValueError, "64-bit"),
        (torch.eye(2).to_sparse(), TypeError, "to_dense"),
        (torch.eye(2).to_sparse_csr(), TypeError, "to_dense"),
        (torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8), TypeError, "dequantize"),
        (torch.empty(2, device="meta"), TypeError, "meta"),
        (torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]), TypeError, "unbind"),
        (torch.masked.masked_tensor(torch.ones(1), torch.tensor([True])), TypeError, "to_local"),
        (torch.nn.UninitializedParameter(), ValueError, "forward pass"),
        (freed, ValueError, "freed or shrunk"),
        (strided, ValueError, "freed or shrunk"),
        (tail, ValueError, "freed or shrunk"),
        (OnlyDLPack(torch.ones(1, requires_grad=True)), TypeError, "refuses to export"),
    ]:
        with pytest.raises(error, match=words):
            read_array(x)
    with pytest.raises(TypeError, match="vmap"):
        torch.vmap(read_array)(torch.ones(2, 2))


def test_what_cannot_be_written_is_refused():
    frozen = grid()
    frozen.flags.writeable = False
    for x, error, words in [
        (frozen, ValueError, "read-only"),
        (frozen.T, ValueError, "read-only"),
        (b"abc", ValueError, "read-only"),
        (OnlyDLPack(frozen) if HAS_DLPACK_1 else frozen, ValueError, "read-only"),
        (OldDLPack(grid()), ValueError, "read-only"),
        (GpuArray(data=(4096, True)), ValueError, "read-only"),
        (np.lib.stride_tricks.as_strided(grid(), (3, 3), (4, 4)), ValueError, "share memory"),
        (np.lib.stride_tricks.as_strided(grid(), (3,), (2,)), ValueError, "share memory"),
        (torch.zeros(1).expand(2), ValueError, "share memory"),
        (torch.zeros(6).unfold(0, 3, 1), ValueError, "share memory"),
        (1.0, TypeError, "cannot write into a float"),
        (np.float32(1), TypeError, "cannot write into"),
        ([1], TypeError, "cannot write into a list"),
        (OnlyConverts(grid()), TypeError, "cannot write into"),
    ]:
        for capture in (update_array, write_array):
            with pytest.raises(error, match=words):
                capture(x)
    with pytest.raises(TypeError, match=r"out is int32\[4\], but the result is float32\[4\]"):
        write_array(np.zeros(4, np.int32), FLOAT32, (4,))
    with pytest.raises(ValueError, match=r"float32\[2, 3\], but the result is float32\[3, 2\]"):
        write_array(torch.zeros(2, 3), FLOAT32, (3, 2))


@pytest.mark.parametrize("cut", [lambda x: x, lambda x: x.T])
def test_autograd_notices_writes_but_not_reads(cut):
    weight = torch.nn.Parameter(torch.ones(2, 2))
    loss = (weight * weight).sum()
    read_array(cut(weight)).result()
    loss.backward(retain_graph=True)
    store(update_array(cut(weight)), np.full(4, 3, np.float32))
    assert weight.is_leaf and weight.tolist() == [[3, 3], [3, 3]]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()
    with torch.inference_mode():
        frozen = torch.zeros(2, 2)
    store(update_array(cut(frozen)), np.ones(4, np.float32))
    assert frozen.sum() == 4


def test_writing_honours_the_conjugate_bit():
    base = torch.zeros(1, dtype=torch.complex64)
    assert store(write_array(base.conj()), np.array([1 + 2j], np.complex64)).item() == 1 + 2j
    assert base.item() == 1 - 2j


def test_a_view_holds_its_memory_and_nothing_holds_the_view():
    for resizable in (bytearray(4), array.array("b", [0])):
        view = update_array(resizable)
        with pytest.raises(BufferError):
            resizable.append(1)
        del view
        resizable.append(1)
    for wrap in (lambda x: x, torch.from_numpy, OnlyDLPack, OldDLPack):
        base = grid().copy()
        alive = weakref.ref(base)
        x = wrap(base)
        data = read_array(x).bytes()
        if torch.is_tensor(x):
            x.data = torch.zeros(1)
        del base, x
        gc.collect(0)
        assert alive() is not None and data.tobytes() == grid().tobytes()
        del data
        assert alive() is None
    tensor = torch.zeros(4)
    read_array(tensor).bytes()
    assert tensor.untyped_storage().resizable()


def test_new_arrays_follow_their_model():
    with torch.device("meta"):
        view = new_array(read_array(torch.ones(1, dtype=torch.bfloat16, device="cpu")), (2, 0))
    made = view.result()
    assert (made.dtype, made.shape, made.device.type) == (torch.bfloat16, (2, 0), "cpu")
    made = store(new_array(read_array(torch.ones(1)), (4, 6)), grid())
    assert torch.equal(made, torch.from_numpy(grid()))
    for model, dtype in [(b"a", "u1"), (1.0, "f8"), (np.zeros(1, ">i2"), "=i2")]:
        made = new_array(read_array(model), ()).result()
        assert (type(made), made.dtype, made.shape) == (np.ndarray, dtype, ())


@pytest.fixture
def no_runtime(monkeypatch):
    """Keeps what a view would tell the CUDA runtime."""
    described = namedtuple("DeviceMemory", "address nbytes device stream")
    monkeypatch.setattr("kungfu.transport.arrays._cuda.DeviceMemory", described)


def test_cuda_array_interface(no_runtime):
    view = update_array(GpuArray(stream=77, strides=(12, 4)))
    assert (view.dtype, view.shape, view.address) == (FLOAT32, (2, 3), 4096)
    memory = view.device
    assert (memory.address, memory.nbytes, memory.device, memory.stream) == (4096, 24, None, 77)
    assert read_array(GpuArray()).device.stream == 1
    assert read_array(GpuArray(version=2)).device.stream == 1
    assert read_array(GpuArray(shape=(0, 3), data=(0, False), strides=(0, 0))).nbytes == 0
    assert read_array(GpuArray(shape=(1, 3), strides=(400, 4))).nbytes == 12
    halves = GpuArray(typestr="<V2")
    assert read_array(halves).dtype.name == "V2"
    halves.dtype = np.dtype(ml_dtypes.bfloat16)
    assert read_array(halves).dtype.name == "bfloat16"
    fields = GpuArray(typestr="|V8", descr=[("a", "<i4"), ("b", "<f4")])
    assert read_array(fields).dtype == resolve_dtype([("a", "i4"), ("b", "f4")])
    for changes, error, words in [
        ({"strides": (4, 8)}, ValueError, "not C-contiguous"),
        ({"stream": 0}, ValueError, "stream 0"),
        ({"typestr": ">f4"}, ValueError, "byte-swapped"),
        ({"data": (0, False)}, ValueError, "cannot exist"),
        ({"mask": GpuArray()}, TypeError, "mask"),
    ]:
        with pytest.raises(error, match=words):
            read_array(GpuArray(**changes))
    with pytest.raises(TypeError, match="Pass out="):
        new_array(view, (2, 3))
    with pytest.raises(TypeError, match="GPU memory"):
        view.bytes()


@pytest.mark.skipif(not HAS_DLPACK_1, reason="needs DLPack 1.0")
def test_dlpack_on_a_gpu_is_ordered_on_the_stream_we_name(no_runtime):
    base, streams = grid(), []

    class Producer:
        device_type = 2

        def __dlpack_device__(self):
            return self.device_type, 0

        def __dlpack__(self, *, stream, max_version):
            streams.append(stream)
            return base.__dlpack__(max_version=max_version)

    memory = update_array(Producer()).device
    assert (memory.address, memory.nbytes, [memory.stream]) == (base.ctypes.data, 96, streams)
    Producer.device_type = 8
    with pytest.raises(TypeError, match="device type 8"):
        read_array(Producer())


def test_shared_arrays_lie_in_the_arena():
    arena = Arena()
    for shape, dtype, kind, lengths in [
        (5, "bfloat16", np.ndarray, (5,)),
        ([2, np.int64(3)], float, np.ndarray, (2, 3)),
        ((), np.int8, np.ndarray, ()),
        (torch.Size([2, 3]), torch.bfloat16, torch.Tensor, (2, 3)),
        ((), torch.bool, torch.Tensor, ()),
    ]:
        x = shared_array(arena, shape, dtype)
        gc.collect(0)
        x[...] = 1
        view = update_array(x)
        assert (type(x), view.shape, view.dtype) == (kind, lengths, resolve_dtype(dtype))
        assert (found := ffi.cast("kf_shared_array *", arena.locate(view.address, view.nbytes)))
        assert (found.offset, address_of(found.address)) == (0, view.address)
        del x, view
    assert shared_array(arena, (3, 0), torch.float32).shape == (3, 0)
    assert shared_array(arena, (3, 0), np.float32).shape == (3, 0)
    for shape, dtype, error in [
        (-1, "f4", ValueError),
        (1.5, "f4", TypeError),
        (1, "O", TypeError),
    ]:
        with pytest.raises(error):
            shared_array(arena, shape, dtype)


def test_without_shared_memory_arrays_are_ordinary_and_one_warning_says_why():
    assert shared_array(None, 3, torch.int8).shape == (3,)
    script = """
from unittest.mock import Mock
from kungfu.transport.arrays import shared_array
full = Mock(allocate=Mock(side_effect=MemoryError("at most 0 arrays")))
assert shared_array(full, 3, "f4").flags.owndata and shared_array(None, 3, "f4").flags.owndata
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=60
    )
    (warning,) = done.stderr.splitlines()
    assert done.returncode == 0 and "at most 0 arrays" in warning


def test_no_framework_is_imported():
    script = """
import sys
from collections import namedtuple
from kungfu.transport.arrays import new_host_array, read_array, resolve_dtype
read_array([1]), read_array(b"a")
assert not {"torch", "ml_dtypes"} & set(sys.modules)
made = new_host_array(resolve_dtype("bfloat16"), (1,), prefer_tensor=True).result()
assert made.dtype.name == "bfloat16" and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)
