import pytest

from support.routers import make_tls


@pytest.fixture(params=["plain", "encrypted"])
def env(request, tmp_path):
    if request.param == "certificates":
        tls = make_tls(tmp_path)
        files = {"CERT": tls.certificate, "KEY": tls.key, "CA": tls.authority}
        return {f"KUNGFU_TLS_{role}": str(path) for role, path in files.items()}
    return {"KUNGFU_ENCRYPT": "1"} if request.param == "encrypted" else {}
