"""Turns measurements into tables and charts. Names that start with "metaopt" are ours.

`python -m bench.report` rewrites those of docs/performance.md from what is stored.
"""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from bench import store

DOCS = Path(__file__).parents[1] / "docs"
METHODS = ["vr_reptile", "maml", "learners", "musml", "prompter", "storm", "storm_adam"]
PARTS = ["weighting", "cca", "prox", "layers"]


class Row(NamedTuple):
    name: str
    time: float
    first: float
    floor: float | None
    memory: int | None = None

    @property
    def is_ours(self):
        return self.name.startswith("metaopt")


def collect(runs):
    """Each group's rows. One that was timed in several turns shows its best, as do floors."""
    turns = defaultdict(lambda: defaultdict(list))
    for run in runs:
        if "name" in run.extra_info and run.stats.data:
            fields = {key: run.extra_info[key] for key in Row._fields if key in run.extra_info}
            turns[run.group][fields["name"]].append(Row(time=run.stats.q1, **fields))

    def best(rows):
        floors = [turn.floor for own in rows.values() for turn in own if turn.floor]
        return [
            own[0]._replace(time=min(turn.time for turn in own), floor=min(floors, default=None))
            for own in rows.values()
        ]

    return {group: best(rows) for group, rows in turns.items()}


def best_peer(rows):
    return min((row for row in rows if not row.is_ours), key=lambda row: row.time, default=None)


def milliseconds(seconds):
    return f"{seconds * 1e3:,.0f}" if seconds >= 0.1 else f"{seconds * 1e3:#.3g}"


def megabytes(row):
    return "" if row.memory is None else f"{row.memory / 1e6:,.0f}"


def share_of_floor(row):
    return f"{row.floor / row.time:.0%}" if row.floor else ""


def table(header, lines):
    return [f"| {' | '.join(cells)} |" for cells in (header, ["---"] * len(header), *lines)]


def every_row(groups):
    header = [
        "Workload",
        "Implementation",
        "ms",
        "First call, s",
        "Peak MB",
        "Speed-up",
        "Of floor",
    ]
    lines = []
    for group, rows in groups.items():
        peer = best_peer(rows)
        for row in rows:
            ratio = f"{peer.time / row.time:.2f}x" if peer and row.is_ours else ""
            cells = milliseconds(row.time), f"{row.first:.2g}", megabytes(row)
            lines.append([group, row.name, *cells, ratio, share_of_floor(row)])
    return table(header, lines)


def contests(groups):
    """Our first row against the fastest other one."""
    return {
        group: (next(row for row in rows if row.is_ours), best_peer(rows))
        for group, rows in groups.items()
    }


def speed_up(ours, peer):
    ratio = peer.time / ours.time
    return f"{ratio:.2f}x" if ratio < 1 else f"{ratio:.1f}x" if ratio < 10 else f"{ratio:,.0f}x"


def summary(groups):
    header = ["Workload", "metaopt, ms", "Fastest alternative", "Its ms", "Speed-up"]
    lines = []
    for group, (ours, peer) in contests(groups).items():
        rival, rows = ["none", "", ""], [ours]
        if peer is not None:
            rival, rows = [peer.name, milliseconds(peer.time), speed_up(ours, peer)], [ours, peer]
        firsts = " / ".join(f"{row.first:.2g}" for row in rows)
        memory = " / ".join(map(megabytes, rows))
        lines.append([group, milliseconds(ours.time), *rival, firsts, memory, share_of_floor(ours)])
    return table([*header, "First call, s", "Peak MB", "Of floor"], lines)


def simol(groups):
    lines = [
        [group, *map(milliseconds, (mean.time, ours.time)), f"{ours.time / mean.time:.2f}"]
        for group, (ours, mean) in contests(groups).items()
    ]
    return table(["Step", "Mean, ms", "SIMOL, ms", "Ratio"], lines)


def growth(rows):
    lines = [
        [
            *(engine, workload, f"{tasks:,} / {10 * tasks:,}"),
            *(" / ".join(map(milliseconds, times)), f"{times[1] / times[0]:.1f}"),
            " / ".join(f"{peak / 1e6:.1f}" for peak in memory),
        ]
        for (engine, workload, tasks), times, memory in (row.values() for row in rows)
    ]
    return table(["Engine", "Workload", "Tasks", "ms", "Ratio", "Peak MB"], lines)


def overheads(rows):
    lines = [
        [name, milliseconds(time), base, milliseconds(whole), f"{time / whole:.1%}"]
        for name, time, base, whole in (row.values() for row in rows)
    ]
    return table(["Cost", "ms", "Beside", "Its ms", "Share"], lines)


def _against_best(row, rivals):
    name = min(row[rivals], key=row[rivals].get, default=None)
    return "" if name is None else f"{row[rivals][name] / row['time']:.2f}x {name}"


def draw(rows):
    header = ["Model", "Method", "Tasks, shots, steps", "Engine", "ms"]
    lines = [
        [
            *(row["model"], row["method"], ", ".join(map(str, row["sizes"])), row["engine"]),
            *(
                milliseconds(row["time"]),
                _against_best(row, "peers"),
                _against_best(row, "engines"),
            ),
        ]
        for row in rows
    ]
    return table([*header, "Against the best peer", "Against our next engine"], lines)


def worst_ratios(draws):
    def ratio(row):
        return min([*row["peers"].values(), *row["engines"].values()]) / row["time"]

    lines = []
    for seed, rows in draws.items():
        worst = min(rows, key=ratio)
        behind = sum(ratio(row) < 0.9 for row in rows)
        cells = f"{behind} of {len(rows)}", f"{ratio(worst):.2f}x"
        lines.append([seed, *cells, f"{worst['model']}, {worst['method']}"])
    return table(["Seed", "Rows below 0.9x", "Worst ratio", "On"], lines)


def chart(groups, name):
    from matplotlib.figure import Figure  # a machine that only measures may lack it

    pairs = {group: pair for group, pair in contests(groups).items() if pair[1]}
    figure = Figure(figsize=(7, 1 + 0.22 * len(pairs)), layout="constrained")
    axes = figure.subplots()
    # On a logarithmic axis, a bar starts from parity.
    bars = axes.barh(
        list(pairs), [peer.time / ours.time - 1 for ours, peer in pairs.values()], left=1
    )
    axes.bar_label(bars, [speed_up(*pair) for pair in pairs.values()], padding=2)
    axes.axvline(1, color="black", linewidth=1)
    axes.axvline(2, color="black", linewidth=1, linestyle=":")
    axes.set(xscale="log", xlabel="speed against the fastest alternative")
    axes.set_ylim(len(pairs) - 0.4, -0.6)
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.xaxis.set_minor_formatter("")
    axes.use_sticky_edges = False
    axes.margins(x=0.2)
    figure.savefig(DOCS / f"images/{name}.png", dpi=100)


def stored(*files):
    groups = {group: rows for name in files for group, rows in store.load(name).items()}
    return {group: [Row(**row) for row in rows] for group, rows in groups.items()}


def fill_page(blocks):
    """Puts each list of lines after its marker in docs/performance.md."""
    page = DOCS / "performance.md"
    text = page.read_text(encoding="utf-8")
    for marker, lines in blocks.items():
        block = "\n".join([f"<!-- {marker} -->", "", *lines, "", "<!-- end -->"])
        text = re.sub(f"<!-- {marker} -->.*?<!-- end -->", block, text, flags=re.DOTALL)
    page.write_text(text, encoding="utf-8")


def write_docs():
    methods, parts = stored(*METHODS), stored(*PARTS)
    steps = {
        group: parts.pop(group) for group, rows in list(parts.items()) if rows[0].name == "mean"
    }
    draws, scaling = store.load("draws"), store.load("scaling")
    tables = {
        "methods": summary(methods),
        "parts": summary(parts),
        "simol": simol(steps),
        "draw": draw(list(draws.values())[-1]),
        "draws": worst_ratios(draws),
        "growth": growth(scaling["growth"]),
        "overheads": overheads(scaling["overheads"]),
        "rows": every_row(methods | parts),
    }
    fill_page(tables)
    chart(methods, "speed")
    chart(parts, "speed-layers")


if __name__ == "__main__":
    write_docs()
