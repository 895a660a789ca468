"""The plugin of `make test-gpu`: a test may skip for want of a second GPU, but not of one."""

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and not hasattr(report, "wasxfail"):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        if "a GPU" in reason or "torch" in reason:
            report.outcome, report.longrepr = "failed", f"This test must not be skipped: {reason}"
    return report
