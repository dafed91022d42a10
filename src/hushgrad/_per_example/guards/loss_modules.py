"""The modules that a loss function holds, whose buffers would carry one example's values to the next."""

import contextlib
import functools
import inspect
from collections.abc import Iterator, Set
from types import CodeType, MethodType

from torch import nn

# How far references are followed, and the longest container that is looked into: a longer one holds data.
_DEPTH, MOST_ITEMS = 5, 32


def loss_modules(loss_fn: object, model: nn.Module) -> dict[str, nn.Module]:
    """Those outside `model`, each under its class's name and its path from there."""
    seen = set(model.modules())
    found: dict[str, nn.Module] = {}
    for holder in (held for held in held_by(loss_fn) if isinstance(held, nn.Module)):
        name = type(holder).__name__
        found |= holder.named_modules(seen, f"{name}{len(found)}" if name in found else name)
    return found


def held_by(value: object, names: Set[str] = frozenset(), depth: int = _DEPTH) -> Iterator[object]:
    """`value`, and what it refers to. Only the attributes and globals are followed that the code on the way `names`."""
    yield value
    if depth and not isinstance(value, nn.Module):
        names = set(names_in(value.__code__)) if inspect.isfunction(value) else names
        if inspect.ismethod(value) and inspect.isfunction(value.__func__):
            names = set(names_in(value.__func__.__code__))
        for part in _parts(value, names):
            yield from held_by(part, names, depth - 1)


def names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from names_in(inner)


def _parts(value: object, names: Set[str]) -> list[object]:
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if inspect.ismethod(value):
        return [value.__self__, value.__func__]
    if inspect.isfunction(value):
        parts = [*(value.__defaults__ or ()), *(value.__kwdefaults__ or {}).values()]
        for cell in value.__closure__ or ():
            with contextlib.suppress(ValueError):  # its variable has not been assigned yet
                parts.append(cell.cell_contents)
        return [*parts, *map(value.__globals__.get, sorted(names))]
    if isinstance(value, list | tuple | dict):
        return list(value.values() if isinstance(value, dict) else value) if len(value) <= MOST_ITEMS else []
    if inspect.ismodule(value) or inspect.isclass(value):
        return []
    parts = [member for name, member in getattr(value, "__dict__", {}).items() if name in names]
    methods = (
        inspect.getattr_static(type(value), name, None)
        for name in sorted({*names, "__call__", "__getitem__"})
    )
    return [*parts, *(MethodType(method, value) for method in methods if inspect.isfunction(method))]
