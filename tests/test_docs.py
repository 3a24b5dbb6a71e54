"""The manual's code blocks and the docstrings' examples run as they stand."""

import doctest
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

import metaopt

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCKS = {page: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S) for page in PAGES}


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCKS[page]], ids=lambda p: p.name)
def test_code_blocks_run(page):
    namespace = {"__name__": "manual"}
    for block in BLOCKS[page]:
        exec(compile(block, page.name, "exec"), namespace)
    assert len(namespace) > 2


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    links = re.findall(r"\]\((?!http)([^)#]+)", page.read_text("utf-8"))
    assert [link for link in links if not (page.parent / link).exists()] == []


def test_docstring_examples_run():
    names = [module.name for module in pkgutil.walk_packages(metaopt.__path__, "metaopt.")]
    libraries = ("metaopt.ops._cpu", "metaopt.ops._cuda")
    results = [doctest.testmod(importlib.import_module(n)) for n in names if n not in libraries]
    assert sum(result.attempted for result in results) > 0
    assert not any(result.failed for result in results)
