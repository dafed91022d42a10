"""Nested arguments and results, walked by torch's pytree, and by path."""

import copy
import dataclasses
from collections.abc import Callable, Hashable, MutableMapping
from typing import Any, TypeAlias

from torch.distributions import Distribution, Transform
from torch.nn import Module

from hushgrad._torch_private import tree_map_with_path

Path: TypeAlias = tuple[Hashable, ...]


def is_column(value: object) -> bool:
    """Whether `value` is what collating numbers or strings gives: a leaf that may hold the examples."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(item, str if isinstance(value, tuple) else str | int | float) for item in value)


def replaced(
    tree: Any, change: Callable[[Path, Any], Any], is_leaf: Callable[[Any], bool] = is_column, path: Path = ()
) -> Any:
    """`tree` with each leaf changed. A container of a class of its own is opened as a dict, and copied if need be."""

    def visit(keys: tuple[Any, ...], value: Any) -> Any:
        own = (*path, *(key.idx if hasattr(key, "idx") else key.key for key in keys))
        if is_leaf(value) or (parts := _as_dict(value)) is None:
            return change(own, value)
        new = replaced(parts, change, is_leaf, own)
        if all(new[key] is part for key, part in parts.items()):
            return value
        if isinstance(value, list | tuple):
            return type(value)(*new.values()) if hasattr(value, "_fields") else type(value)([*new.values()])
        twin = copy.copy(value)
        for key, part in new.items():
            (type(twin).__setitem__ if isinstance(twin, MutableMapping) else object.__setattr__)(
                twin, key, part
            )
        return twin

    return tree_map_with_path(
        visit, tree, is_leaf=lambda own: type(own) not in (dict, list, tuple) or is_leaf(own)
    )


def _as_dict(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, MutableMapping | list | tuple):
        return dict(value.items() if isinstance(value, MutableMapping) else enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Distribution | Transform) and not isinstance(value, Module):
        return dict(vars(value))
    return None


def leaves(tree: Any) -> dict[Path, Any]:
    found: dict[Path, Any] = {}
    replaced(tree, found.setdefault)
    return found
