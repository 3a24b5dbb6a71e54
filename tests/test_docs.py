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
FENCE = re.compile(r"```.*?```", re.S)
BLOCKS = {page: re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S) for page in PAGES}
# These use a GPU if there is one.
MARKS = {"gpu.md": pytest.mark.cuda, "training-loops.md": pytest.mark.cuda}


@pytest.mark.parametrize(
    "page", [pytest.param(p, id=p.name, marks=MARKS.get(p.name, ())) for p in PAGES if BLOCKS[p]]
)
def test_code_blocks_run(page):
    if page.name == "migrating.md":
        pytest.importorskip("higher")  # which also silences the warnings that its source raises
    namespace = {"__name__": "manual"}
    for block in BLOCKS[page]:
        exec(compile(block, page.name, "exec"), namespace)
    assert len(namespace) > 2


def anchors_of(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text("utf-8")), re.M)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_resolve(page):
    text = FENCE.sub("", page.read_text("utf-8"))
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"](docs/{page.name})" not in readme] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_commands_name_scripts_options_and_targets_that_exist(page):
    """They take minutes, or data that is not here, so tests/examples runs smaller ones."""
    text = page.read_text("utf-8").replace("\\\n", "")
    for script, arguments in re.findall(r"python (examples/\w+\.py)([^`#\n]*)", text):
        source = (ROOT / script).read_text("utf-8")
        assert [o for o in re.findall(r"--[\w-]+", arguments) if f'"{o}"' not in source] == []
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text("utf-8"), re.M)
    assert set(re.findall(r"(?:`|```sh\n)make ([\w-]+)", text)) <= set(targets)


def test_docstring_examples_run():
    names = [module.name for module in pkgutil.walk_packages(metaopt.__path__, "metaopt.")]
    libraries = ("metaopt.ops._cpu", "metaopt.ops._cuda")
    results = [doctest.testmod(importlib.import_module(n)) for n in names if n not in libraries]
    assert sum(result.attempted for result in results) > 0
    assert not any(result.failed for result in results)
