import pytest

from support.fake_cuda import build_fake_runtime


@pytest.fixture(scope="session")
def fake_runtime(tmp_path_factory):
    return build_fake_runtime(tmp_path_factory.mktemp("cuda"))
