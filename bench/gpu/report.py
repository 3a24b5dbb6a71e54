"""Makes the GPU's tables from pytest-benchmark's JSON files, and holds each row to its target.

    python -m bench.gpu.report FILE... [--write-docs]

With --write-docs, these groups replace their like in bench/results and in docs/performance.md.
"""

import argparse
import json
import re
import textwrap
from collections import defaultdict
from pathlib import Path

from bench import store
from bench.gpu import test_engines, test_layers, test_steps, test_updates
from bench.report import Row, best_peer, fill_page, milliseconds, table

TARGETS = test_steps.TARGETS | test_updates.TARGETS | test_layers.TARGETS | test_engines.TARGETS


def read(files):
    """The groups that have both our row and another."""
    groups = defaultdict(list)
    for file in files:
        for run in json.loads(file.read_text(encoding="utf-8"))["benchmarks"]:
            info = {key: run["extra_info"][key] for key in ("name", "first", "card")}
            groups[run["group"]].append(info | {"time": run["stats"]["q1"]})
    return {
        group: runs
        for group, runs in groups.items()
        if {row.is_ours for row in rows_of(runs)} == {True, False}
    }


def rows_of(runs):
    return [Row(run["name"], run["time"], run["first"], None) for run in runs]


def verdict(target, ratio, rows):
    """A further rival could only lower the ratio, so a miss is certain without it."""
    if ratio < target.ratio:
        return f"{target.ratio:g}x, missed"
    absent = [rival for rival in target.rivals if all(row.name != rival for row in rows)]
    return f"{target.ratio:g}x, " + (f"open without {' and '.join(absent)}" if absent else "met")


def contest(group, rows):
    ours = next(row for row in rows if row.is_ours)
    ratio = best_peer(rows).time / ours.time
    others = sorted((row for row in rows if not row.is_ours), key=lambda row: row.time)
    chosen = re.search(r" \(.*\)", ours.name)
    return [
        group.removeprefix("Engines: "),
        milliseconds(ours.time) + (chosen[0] if chosen else ""),
        f"{ratio:.2f}x",
        verdict(TARGETS[group], ratio, rows) if group in TARGETS else "",
        "; ".join(f"{row.name} {milliseconds(row.time)}" for row in others),
    ]


def section(groups, targets):
    """In the targets' order. A variant such as "MAML sine, in ..." follows its plain group."""
    lines = [
        contest(group, rows_of(groups[group]))
        for target in targets
        for group in sorted(groups)
        if group == target or group.startswith(f"{target}, in ")
    ]
    header = ["Workload", "metaopt, ms", "Against the best", "Target", "The others, ms"]
    missing = [target.removeprefix("Engines: ") for target in targets if target not in groups]
    gaps = ["", *textwrap.wrap(f"Not measured: {'; '.join(missing)}.", 100)] if missing else []
    return table(header, lines) + gaps


def page(groups):
    cards = sorted({run["card"] for runs in groups.values() for run in runs})
    return [
        *(f"Measured on: {'; '.join(cards)}.", ""),
        *section(groups, [group for group in TARGETS if group not in test_engines.TARGETS]),
        *("", '`engine="auto"` against engines asked for by name:', ""),
        *section(groups, test_engines.TARGETS),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--write-docs", action="store_true")
    arguments = parser.parse_args()
    groups = read(arguments.files)
    print("\n".join(page(groups)))
    if arguments.write_docs:
        for group, runs in groups.items():
            store.save("gpu", group, runs)
        fill_page({"gpu": page(store.load("gpu"))})


if __name__ == "__main__":
    main()
