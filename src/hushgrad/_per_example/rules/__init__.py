"""One file for each family of operations. Importing it registers its rules."""

import importlib
import pkgutil

from hushgrad._per_example.rules.registry import COMPOSITES, RULES, STACKINGS

for _family in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_family.name}")
