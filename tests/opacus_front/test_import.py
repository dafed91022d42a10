"""Importing hushgrad.opacus changes nothing in torch."""

import subprocess
import sys

PROGRAM = """
import importlib, pkgutil, sys
import torch, torch._dynamo, torch.distributed.checkpoint.state_dict, torch.distributed.fsdp


def members():
    found = {}
    for path, module in list(sys.modules.items()):
        for name, value in list(vars(module).items()) if path.partition(".")[0] == "torch" else ():
            found[path, name] = value
            if issubclass(type(value), type):
                found.update({(path, name, key): member for key, member in vars(value).items()})
    return {key: member for key, member in found.items() if callable(member) or hasattr(type(member), "__get__")}


def changed():
    after = members()
    keys = [key for key in before if after.get(key) is not before[key]]
    return keys + [key for key in after.keys() - before.keys() if len(key) == 3 and key[:2] in before]


before = members()
import hushgrad.opacus as front

for module in pkgutil.walk_packages(front.__path__, "hushgrad.opacus."):
    importlib.import_module(module.name)
print(changed())
torch.distributed.checkpoint.DefaultLoadPlanner.set_up_planner = lambda self: None
print({key[-1] for key in changed()})
"""


def test_importing_every_module_leaves_torch_as_it_was():
    """The program ends with a patch of its own, to show that one is seen."""
    result = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True, check=False)
    assert result.stdout.splitlines() == ["[]", "{'set_up_planner'}"], result.stderr
