import asyncio
import logging

import ml_dtypes
import numpy as np
import pytest

from kungfu.transport import Kind, Router, TransportError
from support.routers import until


@pytest.fixture
async def router():
    async with Router(timeout=30) as router:
        yield router


async def test_arrays_travel_as_their_bytes_in_c_order(router):
    grid = np.arange(12).reshape(3, 4)
    half = grid.astype(ml_dtypes.bfloat16)
    records = np.ones(2, [("Odd", "i4"), ("b", "f8")])
    for array in [grid, grid.T, grid[::2, 1:], grid[:0], np.array(1.5), half, half.T, records]:
        into = np.zeros(array.shape, array.dtype)
        await router.send(router.address, "x", array)
        assert len(await router.recv(router.address, "x", into=into)) == array.nbytes
        assert np.array_equal(into, array)


async def test_bad_arguments_are_refused_and_lose_nothing(router):
    me = router.address
    await router.send(me, "x", b"kept")
    for call, error, explanation in [
        (router.send(me, "x", "text"), TypeError, "not str"),
        (router.send(me, "x", np.array([object()])), TypeError, "Python objects"),
        (router.send(me, b"x", b""), TypeError, "name must be a string"),
        (router.send(me, "é" * 513, b""), ValueError, "1024 bytes"),
        (router.send(me, "x", bytes(2**20 + 1), kind=Kind.CONTROL), ValueError, "1048576 bytes"),
        (router.send(me, "x", b"", kind="control"), TypeError, "kind="),
        (router.send(3, "x", b""), TypeError, "address"),
        (router.send("127.0.0.1:0", "x", b""), ValueError, "no port"),
        (router.recv(me, "x", into=b"1234"), ValueError, "writable"),
        (router.recv(me, "x", into=np.zeros((4, 4)).T), ValueError, "contiguous"),
        (router.recv(me, "x", into=np.zeros((4, 4), ml_dtypes.bfloat16).T), ValueError, "contig"),
        (router.recv(me, "x", timeout=float("nan")), ValueError, "timeout="),
        (router.recv(me, "x", timeout="1s"), TypeError, "timeout="),
    ]:
        with pytest.raises(error, match=explanation):
            await call
    assert await router.recv(me, "x", timeout=float("inf")) == b"kept"
    await router.send(me, "é" * 512, b"longest")
    assert await router.recv(me, "é" * 512) == b"longest"


@pytest.mark.parametrize(
    "option",
    [{"secret": "text"}, {"version": -1}, {"link_timeout": 0}, {"tls": True}, {"family": 99}],
)
def test_bad_options_are_named(option):
    with pytest.raises((TypeError, ValueError), match=f"{next(iter(option))}="):
        Router(**option)


async def test_use_at_the_wrong_time_or_place_is_explained(router):
    with pytest.raises(TransportError, match="has not started"):
        await Router().ping(router.address)
    with pytest.raises(TransportError, match="only once"):
        await router.start()
    with pytest.raises(TransportError, match="another event loop"):
        await asyncio.to_thread(asyncio.run, router.ping(router.address))


async def test_a_failing_handler_is_logged_and_gets_the_next_message(router, caplog):
    quotients = []
    router.on_control("x", lambda peer, data: quotients.append(6 // data[0]))
    for divisor in (b"\0", b"\2"):
        await router.send(router.address, "x", divisor, kind=Kind.CONTROL)
    await until(lambda: quotients == [3])
    (record,) = (record for record in caplog.records if record.levelno == logging.ERROR)
    assert record.exc_info[0] is ZeroDivisionError
