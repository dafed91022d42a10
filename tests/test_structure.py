"""The parts keep to their borders, and the public names stay as they were released."""

import ast
import dataclasses
import functools
import graphlib
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

import hushgrad

SOURCE = Path(hushgrad.__file__).parent
# Each may import from earlier lines only.
LAYERS = [
    "_core",
    "_torch",
    "_kernels",
    "losses",
    "_optim _per_example _privacy",
    "_distributed accounting",
    "_data _storage",
    "_embeddings",
    "_training",
    "_tools hf",
    "_cli opacus trl",
    "__init__ __main__",
]
LEVELS = {name: level for level, line in enumerate(LAYERS) for name in line.split()}
# These join hushgrad to another library, or to the command line.
INTEGRATIONS = ["opacus", "hf", "trl", "_cli", "_tools"]
TREES = {file.relative_to(SOURCE): ast.parse(file.read_text("utf-8")) for file in SOURCE.rglob("*.py")}


def part_of(file):
    return file.parts[0].removesuffix(".py")


@functools.cache
def every_node(kind):
    return [(file, node) for file, tree in TREES.items() for node in ast.walk(tree) if isinstance(node, kind)]


def nodes(kind, parts=LEVELS):
    return [(file, node) for file, node in every_node(kind) if part_of(file) in parts]


def imports(parts=LEVELS):
    """Each file with the path, below `hushgrad`, of each module that it imports from."""
    for file, node in nodes(ast.ImportFrom, parts):
        assert not node.level, "a relative import"
        package, *path = node.module.split(".")
        for alias in node.names if package == "hushgrad" else ():
            inner = SOURCE.joinpath(*path, alias.name)
            is_module = inner.is_dir() or inner.with_suffix(".py").exists()
            yield (
                file,
                [*path, alias.name] if is_module else [*path, "__init__"] if inner.parent.is_dir() else path,
            )


def test_imports_run_one_way():
    wrong = [
        f"{file} imports {other}"
        for file, (other, *_) in imports()
        if other != part_of(file) and LEVELS[other] >= LEVELS[part_of(file)]
    ]
    assert wrong == []


def test_no_folder_has_a_circle_of_imports():
    graphs = defaultdict(graphlib.TopologicalSorter)
    for file, path in imports():
        importer = file.with_suffix("").parts
        depth = next(
            (depth for depth, pair in enumerate(zip(importer, path, strict=False)) if pair[0] != pair[1]), 0
        )
        if depth:
            graphs[importer[:depth]].add(importer[depth], path[depth])
    for graph in graphs.values():
        graph.prepare()  # which raises, and names the circle
    assert ("_per_example", "lockstep") in graphs and ("_kernels",) in graphs


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def private_members(parts):
    """The private attributes and methods that these parts define."""
    names = {node.name for _, node in nodes(ast.FunctionDef, parts)}
    names |= {node.attr for _, node in nodes(ast.Attribute, parts) if isinstance(node.ctx, ast.Store)}
    names |= {node.id for _, node in nodes(ast.Name, parts) if isinstance(node.ctx, ast.Store)}
    return set(filter(is_private, names))


@pytest.mark.parametrize("integration", INTEGRATIONS)
def test_an_integration_reads_no_private_member_of_another_part(integration):
    foreign = private_members(LEVELS.keys() - {integration}) - private_members([integration])
    assert [
        f"{file} reads {node.attr}"
        for file, node in nodes(ast.Attribute, [integration])
        if node.attr in foreign
    ] == []


def test_every_class_has_a_docstring():
    assert [f"{file}: {node.name}" for file, node in nodes(ast.ClassDef) if not ast.get_docstring(node)] == []


def test_a_plain_run_loads_no_code_for_tables_or_the_pipeline(tmp_path):
    program = f"""
import sys, hushgrad
from support.regression import regression_data, regression_model, regression_trainer, squared_error
trainer = regression_trainer()
trainer.fit(progress=False)
trainer.save({str(tmp_path)!r})
assert hushgrad.verify(regression_model(), squared_error, regression_data(5))
print([name for name in sys.modules if name.startswith("hushgrad._embeddings.")])
"""
    command = [sys.executable, "-c", program]
    assert subprocess.check_output(command, cwd=Path(__file__).parent, text=True, timeout=300) == "[]\n"


def outline(thing):
    """A signature without its annotations."""
    signature = inspect.signature(thing)
    bare = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
    return re.sub(r"<[^>]*>", "…", str(signature.replace(parameters=bare, return_annotation=signature.empty)))


# Users get these from calls, and never import them.
RESULTS = [
    *(
        "hushgrad._storage.report:Report",
        "hushgrad._tools.audit.run:Audit",
        "hushgrad._tools.private_mean:PrivateMean",
    ),
    *("hushgrad._training.results:StepResult", "hushgrad._training.results:Diagnostics"),
    *("hushgrad._tools.verify.result:Verification", "hushgrad._tools.verify.result:ParameterCheck"),
]


def public_interface():
    lines = []
    found = [info.name for info in pkgutil.walk_packages([str(SOURCE)], "hushgrad.") if "._" not in info.name]
    for module in map(importlib.import_module, ["hushgrad", *found]):
        for name in getattr(module, "__all__", ()):
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            is_class = inspect.isclass(thing)
            plain = not callable(thing) or (is_class and issubclass(thing, Exception))
            lines.append(path if plain else path + outline(thing))
            # The layers for Opacus's names are torch's own in all but their state.
            layers = [base for base in getattr(thing, "__bases__", ()) if module.__name__.endswith(".layers")]
            for member in {key for base in (thing, *layers) for key in vars(base)} if is_class else ():
                if not member.startswith("_"):
                    attribute = getattr(thing, member)
                    lines.append(
                        f"{path}.{member}{outline(attribute) if inspect.isroutine(attribute) else ''}"
                    )
    for result in map(pkgutil.resolve_name, RESULTS):
        names = [field.name for field in dataclasses.fields(result)] + list(vars(result))
        for member in {name for name in names if not name.startswith("_")}:
            attribute = getattr(result, member, None)
            lines.append(
                f"{result.__name__}.{member}{outline(attribute) if inspect.isroutine(attribute) else ''}"
            )
    return sorted(lines)


def test_the_public_interface_is_frozen():
    """A line may be added to the file. None may be removed, and a signature may only grow."""
    assert (
        public_interface() == (Path(__file__).parent / "public_interface.txt").read_text("utf-8").splitlines()
    )


def test_other_names_are_missing():
    with pytest.raises(AttributeError):
        hushgrad.Engine  # noqa: B018
