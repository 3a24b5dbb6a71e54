"""Prints each group of benchmarks as ratios to its fastest alternative and to its floor.

It covers the rows that `timing.record` adds. Names that start with "metaopt" are ours. A row that
is timed in several turns shows its best.
"""

from collections import defaultdict

import pytest
import torch


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where to run the benchmarks")


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def pytest_terminal_summary(terminalreporter, config):
    groups = defaultdict(dict)
    for run in config._benchmarksession.benchmarks:
        if "name" in run.extra_info and run.stats.data:
            time, info = groups[run.group].get(
                run.extra_info["name"], (run.stats.q1, run.extra_info)
            )
            groups[run.group][info["name"]] = min(time, run.stats.q1), info
    if not groups:
        return
    device = torch.device(config.getoption("--device"))
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    terminalreporter.section(f"{where}, {torch.get_num_threads()} threads, lower quartile")
    write = terminalreporter.write_line
    write("| workload | implementation | ms | first call, s | speed-up | floor, ms | of floor |")
    write("|---|---|---|---|---|---|---|")
    for group, rows in groups.items():
        peers = [time for time, info in rows.values() if not info["name"].startswith("metaopt")]
        for time, info in rows.values():
            is_ours = info["name"].startswith("metaopt")
            cells = [group, info["name"], f"{time * 1e3:.3g}", f"{info['first']:.2g}"]
            cells.append(f"{min(peers) / time:.2f}x" if peers and is_ours else "")
            cells += [f"{info['floor'] * 1e3:.3g}", f"{info['floor'] / time:.0%}"]
            write(f"| {' | '.join(cells)} |")
