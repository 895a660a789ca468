import pytest

import kungfu as kf


@pytest.fixture(autouse=True)
def _leave_the_job():
    """A test that trains in pytest's own process has joined a job of one rank."""
    yield
    kf.shutdown()
