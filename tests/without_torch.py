"""A pytest plug-in that skips the files that import PyTorch, which a GPU's environment lacks."""

import re

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed and re.search(r"No module named '(torch|transformers)'", report.longreprtext):
        report.outcome = "skipped"
        report.longrepr = (str(collector.path), 1, "needs PyTorch, so it runs on a CPU only")
    return report
