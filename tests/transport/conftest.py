import logging

import pytest

from support.routers import LINKS, LOOPS, Routers, make_tls


@pytest.fixture(scope="session")
def tls(tmp_path_factory):
    return make_tls(tmp_path_factory.mktemp("tls"))


@pytest.fixture(params=LOOPS)
def loop_factory(request):
    return LOOPS[request.param]


@pytest.fixture(params=LINKS)
def routers(request, tls, caplog):
    yield Routers(request.param, tls)
    errors = [r.getMessage() for r in caplog.get_records("call") if r.levelno >= logging.ERROR]
    assert errors == []
