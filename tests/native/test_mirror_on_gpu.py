"""Views and mirrors on a real GPU. Skipped without one, in CI too."""

import ctypes

import numpy as np
import pytest

from kungfu.native import DeviceMemory, Mirror
from kungfu.transport.arrays import new_array, read_array, update_array
from support.fake_cuda import has_gpu

pytestmark = pytest.mark.gpu

# GPU clock cycles: about a second.
LONG_KERNEL = 2_000_000_000


@pytest.fixture
def torch():
    if not has_gpu():
        pytest.skip("needs a GPU")
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a GPU and a CUDA build of torch")
    return torch


def mirror_in_place(torch, tensor, rows=1):
    stream = torch.cuda.current_stream(tensor.device).cuda_stream
    memory = DeviceMemory(tensor.data_ptr(), tensor.nbytes, None, stream)
    return Mirror(memory, memory, rows=rows)


def double(mirror, count):
    mirror.wait_loaded(60)
    np.ctypeslib.as_array((ctypes.c_int32 * count).from_address(mirror.source_address))[:] *= 2
    mirror.store_all()
    mirror.wait_settled(60)
    mirror.close()


@pytest.mark.parametrize("on_side_stream", [False, True])
@pytest.mark.parametrize(("count", "rows"), [(1, 1), (3_000_003, 1), (3_000_003, 3)])
def test_copies_follow_the_producer(torch, on_side_stream, count, rows):
    with torch.cuda.stream(torch.cuda.Stream() if on_side_stream else None):
        tensor = torch.zeros(count, dtype=torch.int32, device="cuda")
        torch.cuda._sleep(LONG_KERNEL // 10)
        torch.arange(count, out=tensor)
        double(mirror_in_place(torch, tensor, rows), count)
    assert np.array_equal(tensor.cpu().numpy(), 2 * np.arange(count))


def test_other_streams_are_not_waited_for(torch):
    tensor = torch.ones(1000, dtype=torch.int32, device="cuda")
    double(mirror_in_place(torch, tensor), 1000)  # grows the pool
    other = torch.cuda.Stream()
    with torch.cuda.stream(other):
        torch.cuda._sleep(LONG_KERNEL)
    double(mirror_in_place(torch, tensor), 1000)
    assert not other.query()
    assert (tensor == 4).all()


def test_the_current_device_is_kept(torch):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    torch.zeros(1, device="cuda:0")
    tensor = torch.ones(1000, dtype=torch.int32, device="cuda:1")
    double(mirror_in_place(torch, tensor), 1000)
    assert torch.cuda.current_device() == 0
    assert (tensor == 2).all()


def test_cuda_tensors_carry_the_current_stream(torch):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        x = torch.arange(6.0, device="cuda").reshape(2, 3)
        assert read_array(x).address == x.data_ptr()
        view = update_array(x.T)
        assert (view.device.device, view.stream) == (x.device.index, stream)
        assert new_array(view, (1,)).result().device == x.device
        view.flat += 1
    view.result()
    stream.synchronize()
    assert x.tolist() == [[1, 2, 3], [4, 5, 6]]
