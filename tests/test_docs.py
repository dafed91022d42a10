"""Each page's Python blocks run in order, and its links lead somewhere."""

import inspect
import re
import runpy
from pathlib import Path

import pytest

import hushgrad
from hushgrad._per_example.rules import RULES, STACKINGS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(?<!<!-- not run -->\n)^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda p: p.name
)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rules, stackings, names = dict(RULES), dict(STACKINGS), {"__name__": "__main__"}
    try:
        for block in BLOCK.findall(page.read_text("utf-8")):
            exec(compile(block, page.name, "exec"), names)
    finally:
        for table, before in ((RULES, rules), (STACKINGS, stackings)):
            table.clear()
            table.update(before)
    assert len(names) > 2


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CONTRIBUTING.md"], ids=lambda page: page.name)
def test_links_and_named_files_exist(page):
    text = page.read_text("utf-8")
    links = [page.parent / target for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", text)]
    files = [ROOT / path for path in re.findall(r"\b(?:src|tests|examples|benchmarks)/[\w/]+\.py", text)]
    assert [path for path in links + files if not path.exists()] == []


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text("utf-8")
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in readme] == ["index.md"]


def test_the_reference_has_every_public_name():
    listed = re.findall(
        r"^::: hushgrad\.(\w+)", (ROOT / "docs/reference.md").read_text("utf-8"), re.MULTILINE
    )
    assert set(hushgrad.__all__) - set(listed) == {"__version__"}


def test_the_tables_of_figures_are_the_stored_measurements():
    for page, table in runpy.run_path(str(ROOT / "benchmarks/table.py"))["tables"]().items():
        assert table in page.read_text("utf-8")


def section(page, heading):
    return (ROOT / "docs" / page).read_text("utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]


def test_the_reference_lists_the_trainers_arguments_and_defaults():
    table = section("reference.md", "PrivateTrainer's arguments").split("| Argument |")[1].split("\n\n")[0]
    rows = re.findall(r"^\| `(\w+)` \|(.*?)\|", table, re.MULTILINE)
    assert [(name, default.strip(" `").replace('"', "'")) for name, default in rows] == [
        (name, "" if argument.default is argument.empty else repr(argument.default))
        for name, argument in inspect.signature(hushgrad.PrivateTrainer).parameters.items()
    ]


def test_the_guarantees_reading_list_exists():
    paths = re.findall(r"`([\w/]+(?:/|\.py))`", section("guarantee.md", "The files that enforce it"))
    paths.remove("src/hushgrad/")
    assert paths and [path for path in paths if not (ROOT / "src/hushgrad" / path).exists()] == []
