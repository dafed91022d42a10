"""Examples that were each collated alone, and whose batches of one have the same form."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, NamedTuple, NoReturn, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hushgrad._per_example.lockstep.level import Lockstep, current
from hushgrad._per_example.lockstep.ragged import Ragged
from hushgrad._torch.devices import upload
from hushgrad._torch.trees import ATOMS, put_together


def is_stackable(leaf: object) -> bool:
    return type(leaf) is Tensor and leaf.layout == torch.strided and not leaf.is_nested


def can_be_hidden(leaf: object) -> bool:
    """Not if code may ask for it by `is`, which no placeholder could notice."""
    return not (
        is_stackable(leaf)
        or callable(leaf)
        or type(leaf) is object
        or isinstance(leaf, bool | Enum | torch.dtype)
    )


def identity(value: Any) -> Hashable:
    """It is the same for two values only if either can stand for the other."""
    if isinstance(value, np.ndarray | np.generic) and not value.dtype.hasobject:
        return value.dtype.str, value.shape, value.tobytes()
    return (id(type(value)), repr(value)) if type(value) in (*ATOMS, torch.device) else id(value)


class Shared(NamedTuple):
    """A Python value that is the same for all examples, such as a dict's key."""

    value: Any


class Values(NamedTuple):
    """A Python value for each example."""

    each: list[Any]


class Flat(NamedTuple):
    """A 1-D tensor for each example, of its own length."""

    each: list[Tensor]


# A tensor is [examples, *shape].
Column: TypeAlias = Tensor | Shared | Values | Flat


@dataclass(frozen=True)
class Stack:
    """One column for each leaf of the batch. Each batch that is made from it is a copy, which a loss may change."""

    indices: NDArray[np.int64]  # in the dataset
    structure: bytes
    columns: Sequence[Column]
    varying: Mapping[int, Sequence[int]] = field(
        default_factory=dict
    )  # the columns' dimensions that are padded

    def __len__(self) -> int:
        return len(self.indices)

    def select(self, rows: Sequence[int]) -> "Stack":
        def pick(column: Column) -> Column:
            if isinstance(column, Tensor):
                return column[list(rows)]
            return column if isinstance(column, Shared) else type(column)([column.each[row] for row in rows])

        return replace(self, indices=self.indices[list(rows)], columns=list(map(pick, self.columns)))

    def split(self, limit: int | None) -> list["Stack"]:
        """The fewest stacks of at most `limit` examples, of even size."""
        if limit is None or len(self) <= limit:
            return [self]
        return [
            self.select(rows.tolist()) for rows in np.array_split(range(len(self)), -(-len(self) // limit))
        ]

    def grouped(self, keys: Iterable[Hashable]) -> list["Stack"]:
        return list(map(self.select, rows_by_key(keys)))

    def by_value(self) -> list["Stack"]:
        """Stacks in which the examples share their Python values, and the lengths of their flat tensors."""
        keys = [
            list(map(identity if isinstance(column, Values) else len, column.each))
            for column in self.columns
            if isinstance(column, Values | Flat)
        ]

        def plain(column: Column) -> Column:
            if isinstance(column, Flat):
                return torch.stack(column.each)
            return Shared(column.each[0]) if isinstance(column, Values) else column

        groups = self.grouped(zip(*keys, strict=True)) if keys else [self]
        return [replace(group, columns=list(map(plain, group.columns))) for group in groups]

    def blank(self) -> "Stack":
        """One made-up example, with zeros in its tensors."""
        [first] = self.select([0]).by_value()
        zeros = [
            torch.zeros_like(column) if isinstance(column, Tensor) else column for column in first.columns
        ]
        return replace(first, columns=zeros)

    def alone(self, row: int, device: torch.device, *, hides_values: bool = False) -> Any:
        """One example's batch, of plain tensors."""

        def leaf(column: Column) -> Any:
            if hides_values and isinstance(column, Values):
                return _Hidden()
            if isinstance(column, Shared):
                return _copy_on(column.value, device)
            return _copy_on(column[row] if isinstance(column, Tensor) else column.each[row], device)

        return put_together(self.structure, map(leaf, self.columns))

    def together(self, lockstep: Lockstep, device: torch.device) -> Any:
        """The batch of one that is each example's own."""

        def leaf(column: Column) -> Any:
            if isinstance(column, Tensor):
                return lockstep.apart(_copy_on(column, device))
            if isinstance(column, Flat):
                lengths = torch.tensor([tensor.shape[0] for tensor in column.each], device="cpu")
                return Ragged.of(upload(torch.cat(column.each), device), upload(lengths, device), lockstep)
            return _copy_on(column.value, device) if isinstance(column, Shared) else _Hidden()

        with lockstep:
            leaves = list(map(leaf, self.columns))
        return put_together(self.structure, leaves)


def rows_by_key(keys: Iterable[Hashable]) -> list[list[int]]:
    groups: dict[Hashable, list[int]] = {}
    for row, key in enumerate(keys):
        groups.setdefault(key, []).append(row)
    return list(groups.values())


def _copy_on(leaf: Any, device: torch.device) -> Any:
    if isinstance(leaf, Tensor):
        return leaf.clone() if leaf.device == device else upload(leaf, device)
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


class _Hidden:
    """In place of a Python value that differs among the examples. Most, such as names, are never read."""

    def __getattribute__(self, *_: object) -> NoReturn:
        lockstep = current() or Lockstep()
        lockstep.needs_values = True
        lockstep.refuse("the batch holds a Python value that differs from example to example")


_OPERATORS = "eq ne lt le gt ge hash bool int float index len iter getitem contains str repr format neg array"
for _name in (
    *_OPERATORS.split(),
    *(side + name for name in ("add", "sub", "mul", "truediv") for side in ("", "r")),
):
    setattr(_Hidden, f"__{_name}__", _Hidden.__getattribute__)


class Bucket(NamedTuple):
    """Examples that are padded to one rung. The first is the one with the most padding."""

    padded: Stack
    rung: Hashable = None  # None if none of them has been padded
    unpadded: Callable[[], list[Stack]] = list  # the same examples at their own lengths, the first one first

    def at_own_lengths(self) -> list[Stack]:
        return [self.padded] if self.rung is None else self.unpadded()

    def without(self, index: int) -> "Bucket":
        """Less the example at this place in the dataset."""

        def rest(stack: Stack) -> Stack:
            return stack.select(np.flatnonzero(stack.indices != index).tolist())

        return Bucket(rest(self.padded), self.rung, lambda: list(filter(len, map(rest, self.unpadded()))))
