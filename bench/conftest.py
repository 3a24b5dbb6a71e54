"""Prints the rows that `timing.record` adds, and with --write-docs puts them in the manual."""

import pytest
import torch

from bench import report


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where to run the benchmarks")
    parser.addoption("--write-docs", action="store_true", help="rewrite docs/performance.md")


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_terminal_summary(terminalreporter, exitstatus, config):
    groups = report.collect(config._benchmarksession.benchmarks)
    if not groups:
        return
    device = torch.device(config.getoption("--device"))
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    terminalreporter.section(f"{where}, {torch.get_num_threads()} threads, lower quartile")
    for line in report.every_row(groups):
        terminalreporter.write_line(line)
    if config.getoption("--write-docs") and exitstatus == 0:
        report.write_docs(groups)
