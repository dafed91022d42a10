"""Nested values: their leaves by torch's pytree, and, for a copy of any object with other tensors, by pickle."""

import dataclasses
import io
import pickle
from collections.abc import Iterable, Iterator, Mapping
from enum import Enum
from types import ModuleType
from typing import Any

import numpy as np
from torch import Tensor

from hushgrad._core.errors import HushgradError
from hushgrad._torch.private import tree_leaves

ATOMS = frozenset({str, int, float, bool, bytes})
_CONTAINERS = frozenset({dict, list, tuple, set, frozenset, type(None)})


def is_column(value: object) -> bool:
    """Whether `value` is a flat list of numbers or strings, which counts as one leaf."""
    if not isinstance(value, list | tuple) or not value:
        return False
    return all(isinstance(item, str if isinstance(value, tuple) else str | int | float) for item in value)


def leaves(tree: Any) -> Iterator[Any]:
    """Yield the leaves of `tree`, as torch's pytree does, but opening every mapping and dataclass too."""
    for leaf in tree_leaves(tree, is_leaf=is_column):
        if isinstance(leaf, Mapping):
            yield from leaves(dict(leaf))
        elif dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            yield from leaves({field.name: getattr(leaf, field.name) for field in dataclasses.fields(leaf)})
        else:
            yield leaf


def tensors_in(tree: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def taken_apart(batch: Any) -> tuple[bytes, list[Any]]:
    """Split a batch into its structure and its leaves, in order. Pickle opens whatever holds them, so misses none."""
    leaves: list[Any] = []

    def keep(value: Any) -> int | None:
        kind = type(value)
        if kind in _CONTAINERS or not (kind is Tensor or kind in ATOMS or _is_leaf(value)):
            return None
        leaves.append(value)
        return 0

    pickler = _Pickler(structure := io.BytesIO())
    pickler.persistent_id = keep  # type: ignore[method-assign]
    try:
        pickler.dump(batch)
    except (TypeError, pickle.PicklingError) as error:
        raise HushgradError(
            f"The batch from collate_fn cannot be copied ({error}). Return only data, and let loss_fn hold the rest."
        ) from error
    return structure.getvalue(), leaves


def put_together(structure: bytes, leaves: Iterable[Any]) -> Any:
    unpickler, given = _Unpickler(io.BytesIO(structure)), iter(leaves)
    unpickler.persistent_load = lambda _: next(given)  # type: ignore[method-assign]
    return unpickler.load()


class _Pickler(pickle.Pickler):
    """A pickler on which `persistent_id` can be set: only a subclass allows that in every version of Python."""


class _Unpickler(pickle.Unpickler):
    """An unpickler on which `persistent_load` can be set."""


def _is_leaf(value: Any) -> bool:
    holds_others = (
        isinstance(value, dict | list | tuple | Iterator)
        or hasattr(value, "__dict__")
        or hasattr(value, "__slots__")
    )
    return not holds_others or callable(value) or isinstance(value, Tensor | np.ndarray | Enum | ModuleType)
