"""The weighting examples run, at a small size."""

import re
import subprocess
import sys
from pathlib import Path

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(script, *arguments):
    command = [sys.executable, EXAMPLES / script, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_the_sinusoid_table_has_every_method():
    options = "--shots", 5, "--steps", 15, "--seeds", 2, "--test-tasks", 100
    rows = re.findall(
        r"\| 5 \| (\w+) \| (\S+) .*? \| (\S+) ", run("sinusoid_weightings.py", *options)
    )
    assert [method for method, _, _ in rows] == ["mean", "MGDA", "CAGrad", "SIMOL"]
    for _, overall, worst in rows:
        assert float(overall) < 4  # predicting zero scores 4.25
        assert float(overall) < float(worst)


def test_every_path_nears_the_pareto_set(tmp_path):
    output = run("pareto_paths.py", "--steps", 200, "--plot", tmp_path / "paths.png")
    found = re.findall(r"(.+): (\S+) from the Pareto set, (\S+) from", output)
    assert len(found) == 5
    assert all(float(to_set) < 0.4 for _, to_set, _ in found)  # they start about 2 from it
    to_batch = {name: float(distance) for name, _, distance in found}
    assert to_batch["SIMOL, mini-batches of 1"] < to_batch["MGDA, mini-batches of 1"]
    assert (tmp_path / "paths.png").stat().st_size
