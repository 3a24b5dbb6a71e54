"""Turns the recorded rows into tables and a chart. Names that start with "metaopt" are ours."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

DOCS = Path(__file__).parents[1] / "docs"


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
            turns[run.group][run.extra_info["name"]].append(
                Row(time=run.stats.q1, **run.extra_info)
            )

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


def summary(groups):
    header = ["Workload", "metaopt, ms", "Fastest alternative", "Its ms", "Speed-up"]
    lines = [
        [
            *(group, milliseconds(ours.time), peer.name, milliseconds(peer.time)),
            f"**{peer.time / ours.time:.1f}x**"
            if peer.time > ours.time
            else f"{peer.time / ours.time:.2f}x",
            f"{ours.first:.2g} / {peer.first:.2g}",
            f"{megabytes(ours)} / {megabytes(peer)}",
            share_of_floor(ours),
        ]
        for group, (ours, peer) in contests(groups).items()
    ]
    return table([*header, "First call, s", "Peak MB", "Of floor"], lines)


def write_docs(groups):
    from matplotlib.figure import Figure  # a machine that only measures may lack it

    page = DOCS / "performance.md"
    text = page.read_text()
    for marker, lines in (("summary", summary(groups)), ("rows", every_row(groups))):
        block = "\n".join([f"<!-- {marker} -->", "", *lines, "", "<!-- end -->"])
        text = re.sub(f"<!-- {marker} -->.*?<!-- end -->", block, text, flags=re.DOTALL)
    page.write_text(text)

    ratios = {group: peer.time / ours.time for group, (ours, peer) in contests(groups).items()}
    figure = Figure(figsize=(7, 1 + 0.22 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    axes.bar_label(axes.barh(list(ratios), list(ratios.values())), fmt="%.1fx", padding=2)
    axes.axvline(1, color="black", linewidth=1)
    axes.axvline(2, color="black", linewidth=1, linestyle=":")
    axes.set(xlabel="speed against the fastest alternative", ylim=(len(ratios) - 0.4, -0.6))
    axes.margins(x=0.08)
    figure.savefig(DOCS / "images/speed.png", dpi=100)
