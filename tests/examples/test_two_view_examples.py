"""The multi-view and cross-lingual examples, on small files whose answer is known."""

import runpy
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs an example, and returns the first number of each cell in its table, by row."""
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.setenv("MPLBACKEND", "agg")

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        lines = capsys.readouterr().out.splitlines()
        rows = [line.strip("| ").split(" | ") for line in lines if line.startswith("|")][1:]
        return {row[0]: [float(cell.split()[0]) for cell in row[1:]] for row in rows}

    return run


def test_multiview_separates_distant_classes(run, tmp_path):
    generator, label = np.random.default_rng(0), np.arange(340) % 2
    fou, zer = generator.normal(size=(2, 340, 24)) + 6 * label[:, None]
    np.savez(tmp_path / "views.npz", fou=fou, zer=zer, label=label)
    options = "--seeds", 1, "--steps", 4, "--output", tmp_path / "plot.png"
    table = run("multiview.py", "--data", tmp_path / "views.npz", *options)
    assert len(table) == 6
    assert min(min(scores) for scores in table.values()) > 90
    assert (tmp_path / "plot.png").stat().st_size > 0


def write_words(folder, encoding, newline):
    """German vectors that are a rotation of the English ones, and scores that are their cosines."""
    generator = np.random.default_rng(0)
    english = generator.normal(size=(80, 6))
    english /= np.linalg.norm(english, axis=1, keepdims=True)
    german = english @ np.linalg.qr(generator.normal(size=(6, 6))).Q
    pairs = [f"w{i}\tW{i + 1}\t{english[i] @ english[i + 1]}" for i in range(40)]
    files = {"dictionary_en_de.tsv": ["en\tde\tsplit", *(f"w{i}\tw{i}\ttrain" for i in range(81))]}
    for language, vectors in (("en", english), ("de", german)):
        lines = [f"w{i} {' '.join(map(str, vector))}" for i, vector in enumerate(vectors)]
        files[f"{language}.vec"] = ["80 6", *lines]
        for name in ("ws353", "simlex999"):
            files[f"{name}_{language}.tsv"] = ["word1\tword2\tscore", *pairs, "80\tw1\t0"]
    for name, lines in files.items():
        (folder / name).write_text("\n".join(lines) + "\n", encoding, newline=newline)


def test_crosslingual_reads_files_however_they_were_saved(run, tmp_path):
    tables, vectors = [], ("--english", tmp_path / "en.vec", "--german", tmp_path / "de.vec")
    for encoding, newline in (("utf-8", "\n"), ("utf-8-sig", "\r\n")):
        write_words(tmp_path, encoding, newline)
        tables.append(
            run("crosslingual.py", "--data", tmp_path, *vectors, "--width", 6, "--steps", 5)
        )
    assert tables[0] == tables[1]
    assert list(tables[0]) == ["baseline", "PCA", "linear CCA", "DCCA", "MetaProx"]
    assert min(tables[0]["baseline"] + tables[0]["linear CCA"]) > 90
