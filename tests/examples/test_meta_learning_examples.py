"""The examples run, at a small size."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

ROOT = Path(__file__).parents[2]


def run(script, *arguments):
    command = [sys.executable, ROOT / "examples" / script, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize("options", [(), ("--learner", "MAML", "--test-steps", 10)])
def test_sinusoid_example_learns(options, tmp_path):
    result = run("sinusoid.py", *options, "--steps", 4000, "--plot", tmp_path / "fits.png")
    assert result.returncode == 0, result.stderr
    before, after = map(float, re.findall(r"meta-training: (\S+)", result.stdout))
    assert after < before / 2
    assert (tmp_path / "fits.png").stat().st_size


@pytest.fixture
def omniglot(tmp_path):
    """The same random drawings in Omniglot's own layout and as arrays."""
    generator, arrays = np.random.default_rng(0), {"images": [], "label": [], "split": []}
    for split, folder, characters in (("train", "background", 50), ("test", "evaluation", 6)):
        for character in range(characters):
            place = (
                tmp_path / "python" / f"images_{folder}" / "Alphabet" / f"character{character:02}"
            )
            place.mkdir(parents=True)
            (place / "._0.png").write_bytes(b"not a drawing")
            for index, ink in enumerate(generator.random((10, 28, 28)) < 0.1):
                Image.fromarray(~ink).save(place / f"{index}.png")
                for name, value in zip(
                    arrays, (ink * np.uint8(255), f"{folder}{character:02}", split), strict=True
                ):
                    arrays[name].append(value)
    np.savez(tmp_path / "omniglot.npz", **arrays)
    return tmp_path


def test_omniglot_example_reads_both_layouts(omniglot):
    options = ["--steps", 2, "--test-tasks", 10, "--plot", omniglot / "curves.png"]
    folder = run("omniglot.py", "--data", omniglot, *options, "--networks", "mlp")
    arrays = run("omniglot.py", "--data", omniglot / "omniglot.npz", *options, "--networks", "mlp")
    assert folder.returncode == arrays.returncode == 0, folder.stderr + arrays.stderr
    scores = [re.findall(r"accuracy (\S+ \S+ \S+)", result.stdout) for result in (folder, arrays)]
    assert len(scores[0]) == 3
    assert scores[0] == scores[1]
    assert "engine: fused" in folder.stdout
    assert (omniglot / "curves.png").stat().st_size


def test_omniglot_example_names_what_is_missing(tmp_path):
    assert "holds no class folders" in run("omniglot.py", "--data", tmp_path).stderr
