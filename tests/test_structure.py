"""The parts keep to their borders, and the public names stay as they were released."""

import ast
import dataclasses
import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import pytest

import hushgrad

SOURCE = Path(hushgrad.__file__).parent
# Each may import from earlier lines only. Names on one line are one part, or do not touch.
LAYERS = [
    "_version _errors _rounding _shards _state_keys _moved _notes",
    "_torch_names",
    "_torch_private _torch_compiler _torch_vmap",
    "_precision _trees _accounting",
    "_extras _devices _randomness _batch_norm _adapters losses accounting",
    "_kernels _files",
    "_optim _plots _clipping _grads _mechanisms",
    "_layout",
    "_data _tables _checkpoint",
    "_pipeline _report",
    "_training",
    "_verify _audit _scores _finetune opacus hf",
    "_cli trl",
    "__init__ __main__",
]
LEVELS = {name: level for level, line in enumerate(LAYERS) for name in line.split()}
STRANGERS = {"_tables": "_clipping", "_layout": "_clipping", "_pipeline": "_clipping", "_data": "_clipping"}
FRONTS = ["opacus", "hf", "trl", "_finetune", "_verify", "_audit", "_scores", "_cli"]
TREES = {file.relative_to(SOURCE): ast.parse(file.read_text("utf-8")) for file in SOURCE.rglob("*.py")}


def part_of(file):
    return file.parts[0].removesuffix(".py")


def nodes(kind, parts=LEVELS):
    for file, tree in TREES.items():
        if part_of(file) in parts:
            yield from ((file, node) for node in ast.walk(tree) if isinstance(node, kind))


def imports(parts=LEVELS):
    """Each file with the dotted path, below `hushgrad`, of each name that it imports from another part."""
    for file, node in nodes(ast.Import | ast.ImportFrom, parts):
        assert not getattr(node, "level", 0), "a relative import"
        for alias in node.names:
            package, *path = [*filter(None, getattr(node, "module", "").split(".")), *alias.name.split(".")]
            if package == "hushgrad" and path[:1] != [part_of(file)]:
                yield file, path or ["__init__"]


def test_imports_run_one_way():
    wrong = [
        f"{file} imports {other}"
        for file, (other, *_) in imports()
        if LEVELS[other] >= LEVELS[part_of(file)] or STRANGERS.get(part_of(file)) == other
    ]
    assert wrong == []


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def private_members(parts):
    """The private attributes and methods that these parts define."""
    names = {node.name for _, node in nodes(ast.FunctionDef, parts)}
    names |= {node.attr for _, node in nodes(ast.Attribute, parts) if isinstance(node.ctx, ast.Store)}
    names |= {node.id for _, node in nodes(ast.Name, parts) if isinstance(node.ctx, ast.Store)}
    return set(filter(is_private, names))


@pytest.mark.parametrize("front", FRONTS)
def test_a_front_uses_only_the_faces_of_other_parts(front):
    """A package's face is what its `__init__` imports."""
    reached = [
        f"{file} imports {'.'.join(path)}"
        for file, path in imports([front])
        if any(map(is_private, path[1:])) or (len(path) > 2 and not SOURCE.joinpath(*path[:-1]).is_dir())
    ]
    foreign = private_members(LEVELS.keys() - {front}) - private_members([front])
    reached += [
        f"{file} reads {node.attr}" for file, node in nodes(ast.Attribute, [front]) if node.attr in foreign
    ]
    assert reached == []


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
print([name for name in sys.modules if name.startswith(("hushgrad._tables", "hushgrad._pipeline"))])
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
    *("hushgrad._report:Report", "hushgrad._audit.run:Audit", "hushgrad._scores:PrivateMean"),
    *("hushgrad._training.results:StepResult", "hushgrad._training.results:Diagnostics"),
    *("hushgrad._verify.result:Verification", "hushgrad._verify.result:ParameterCheck"),
]


def public_interface():
    lines = []
    found = [own.name for own in pkgutil.walk_packages([str(SOURCE)], "hushgrad.") if "._" not in own.name]
    for module in map(importlib.import_module, ["hushgrad", *found]):
        for name in getattr(module, "__all__", ()):
            thing, path = getattr(module, name), f"{module.__name__}.{name}"
            is_class = inspect.isclass(thing)
            plain = not callable(thing) or (is_class and issubclass(thing, Exception))
            lines.append(path if plain else path + outline(thing))
            # The layers for Opacus's names are torch's own in all but their state.
            layers = [own for own in getattr(thing, "__bases__", ()) if module.__name__.endswith(".layers")]
            for member in {key for own in (thing, *layers) for key in vars(own)} if is_class else ():
                if not member.startswith("_"):
                    own = getattr(thing, member)
                    lines.append(f"{path}.{member}{outline(own) if inspect.isroutine(own) else ''}")
    for result in map(pkgutil.resolve_name, RESULTS):
        names = [field.name for field in dataclasses.fields(result)] + list(vars(result))
        for member in {name for name in names if not name.startswith("_")}:
            own = getattr(result, member, None)
            lines.append(f"{result.__name__}.{member}{outline(own) if inspect.isroutine(own) else ''}")
    return sorted(lines)


def test_the_public_interface_is_frozen():
    """A line may be added to the file. None may be removed, and a signature may only grow."""
    assert (
        public_interface() == (Path(__file__).parent / "public_interface.txt").read_text("utf-8").splitlines()
    )


def test_other_names_are_missing():
    with pytest.raises(AttributeError):
        hushgrad.Engine  # noqa: B018
