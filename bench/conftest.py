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
    groups = defaultdict(lambda: defaultdict(list))
    for run in config._benchmarksession.benchmarks:
        if "name" in run.extra_info and run.stats.data:
            groups[run.group][run.extra_info["name"]].append(
                run.extra_info | {"time": run.stats.q1}
            )
    if not groups:
        return
    device = torch.device(config.getoption("--device"))
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    terminalreporter.section(f"{where}, {torch.get_num_threads()} threads, lower quartile")
    write = terminalreporter.write_line
    write("| workload | implementation | ms | first call, s | speed-up | floor, ms | of floor |")
    write("|---|---|---|---|---|---|---|")
    for group, rows in groups.items():
        times = {name: min(turn["time"] for turn in turns) for name, turns in rows.items()}
        floor = min(turn["floor"] for turns in rows.values() for turn in turns)
        peers = [time for name, time in times.items() if not name.startswith("metaopt")]
        for name, time in times.items():
            cells = [group, name, f"{time * 1e3:.3g}", f"{rows[name][0]['first']:.2g}"]
            cells.append(
                f"{min(peers) / time:.2f}x" if peers and name.startswith("metaopt") else ""
            )
            cells += [f"{floor * 1e3:.3g}", f"{floor / time:.0%}"]
            write(f"| {' | '.join(cells)} |")
