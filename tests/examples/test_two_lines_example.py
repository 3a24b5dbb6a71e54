import re
import runpy
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "two_lines.py"


def run(monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [str(EXAMPLE), *map(str, arguments)])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    return capsys.readouterr().out


def test_musml_finds_both_lines(monkeypatch, capsys, tmp_path):
    options = "--steps", 150, "--lr", 0.16, "--plot", tmp_path / "lines.png"
    report = run(monkeypatch, capsys, "--methods", "musml", *options)
    assert "0 steps not finite" in report
    assert "both lines in 1 of 1" in report
    assert float(re.findall(r"mean test MSE ([\d.]+)", report)[0]) < 0.035
    assert (tmp_path / "lines.png").stat().st_size


def test_every_method_reports(monkeypatch, capsys, tmp_path):
    report = run(
        monkeypatch,
        capsys,
        "--methods",
        "maml",
        "musml-as-printed",
        "--steps",
        2,
        "--plot",
        tmp_path / "lines.png",
    )
    assert re.findall(r"^(\S+): mean test MSE \d", report, re.M) == ["maml", "musml-as-printed"]
