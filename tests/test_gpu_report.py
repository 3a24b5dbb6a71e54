"""The GPU's report says which targets a run meets, misses or leaves open."""

import importlib
import json

import pytest


@pytest.fixture
def report():
    """Not imported above, because `make gpu-check` collects without pytest-benchmark's marks."""
    return importlib.import_module("bench.gpu.report")


def run_file(path, group, times):
    info = {"first": 1, "card": "X"}
    runs = [
        {
            "group": group,
            "stats": {"q1": time},
            "extra_info": {"name": name} | info,
        }
        for name, time in times.items()
    ]
    path.write_text(json.dumps({"benchmarks": runs}), "utf-8")
    return path


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        ({"vmap": 9, "vmap compiled": 2}, "2.00x | 2x, met"),
        ({"vmap": 1.5, "vmap compiled": 3}, "1.50x | 2x, missed"),
        ({"vmap": 1.5}, "1.50x | 2x, missed"),
        ({"vmap": 9}, "9.00x | 2x, open without vmap compiled"),
        ({}, "MAML sine;"),
    ],
)
def test_verdicts(others, expected, report, tmp_path):
    file = run_file(tmp_path / "run.json", "MAML sine", {"metaopt": 1} | others)
    text = " ".join(report.page(report.read([file])))
    assert expected in text
    assert ("| MAML sine |" in text) == bool(others)


def test_a_partial_run_keeps_the_other_rows_of_the_manual(report, tmp_path, monkeypatch):
    monkeypatch.setattr("bench.store.FOLDER", tmp_path)
    monkeypatch.setattr("bench.report.DOCS", tmp_path)
    page = tmp_path / "performance.md"
    page.write_text("<!-- gpu -->\n<!-- end -->\n", "utf-8")
    for group, time in [("MAML sine", 4), ("MAML head", 5), ("MAML sine", 3)]:
        file = run_file(tmp_path / "run.json", group, {"metaopt": 1, "vmap": time})
        monkeypatch.setattr("sys.argv", ["report", str(file), "--write-docs"])
        report.main()
    text = page.read_text("utf-8")
    assert [ratio in text for ratio in ("3.00x", "4.00x", "5.00x")] == [True, False, True]
