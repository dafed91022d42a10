"""Copies of items, which share no memory with a dataset."""

import copy
from collections import UserDict
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

_ATOMS = frozenset({int, float, bool, str, bytes, type(None)})


def attributes(value: Any) -> dict[str, Any]:
    """What a dataclass or a plain object holds. Classes and functions hold nothing."""
    if is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in fields(value)}
    if callable(value):
        return {}
    slots = {name: getattr(value, name) for name in getattr(value, "__slots__", ()) if hasattr(value, name)}
    return slots | dict(getattr(value, "__dict__", {}))


def _duplicate(array: Any) -> Any:
    return array.clone() if isinstance(array, Tensor) else array.copy()


def copy_of_item(item: Any, duplicate: Callable[[Any], Any] = _duplicate) -> Any:
    """A copy of an item's tensors and arrays, and of what holds them. An object within a plain object is shared."""

    def of_object(value: Any) -> Any:
        held = attributes(value).items()
        mutable = {name: part for name, part in held if isinstance(part, Tensor | np.ndarray | list | dict)}
        try:
            twin = copy.copy(value) if mutable else value
        except TypeError:
            return value
        if twin is not value:
            for name, part in mutable.items():
                object.__setattr__(twin, name, _copy(part, duplicate, lambda inner: inner))
        return twin

    return _copy(item, duplicate, of_object)


def _copy(value: Any, of_array: Callable[[Any], Any], of_object: Callable[[Any], Any]) -> Any:
    if (kind := type(value)) in _ATOMS:
        return value
    if kind is Tensor:
        return of_array(value)
    of = partial(_copy, of_array=of_array, of_object=of_object)
    if kind is list or kind is tuple:
        return kind(value if _ATOMS.issuperset(map(type, value)) else map(of, value))
    if isinstance(value, Tensor | np.ndarray):
        return of_array(value)
    if isinstance(value, dict | UserDict):
        twin = copy.copy(value)
        for key, part in value.items():
            twin[key] = of(part)
        return twin
    if isinstance(value, tuple) and hasattr(value, "_make"):  # a named tuple
        return value._make(map(of, value))
    if is_dataclass(value) and not isinstance(value, type):
        instance = copy.copy(value)
        for name, part in attributes(value).items():
            object.__setattr__(instance, name, of(part))
        return instance
    return of_object(value)
