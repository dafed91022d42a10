"""An example can be copied only if it uses nothing private."""

import ast
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[2] / "examples").glob("*.py"))


def private_names(source):
    """The private names under hushgrad that `source` imports, or reaches as attributes."""
    names = []
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute):
            names.append(ast.unparse(node))
    return [name for name in names if name.startswith("hushgrad.") and "._" in name.replace(".__", ".")]


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_an_example_uses_only_public_names(example):
    assert private_names(example.read_text("utf-8")) == []


def test_a_private_name_is_noticed():
    source = "import hushgrad._a\nfrom hushgrad import _b\nfrom hushgrad.hf._c import d\nhushgrad._e"
    assert EXAMPLES and len(private_names(source)) == 4
