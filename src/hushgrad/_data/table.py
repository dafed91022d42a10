"""Items that were each collated alone, side by side."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hushgrad._per_example.lockstep.stack import identity, is_stackable
from hushgrad._torch.trees import taken_apart

# A batch of one, as `taken_apart` gives it, in memory of its own.
Collated = tuple[bytes, list[Any]]


@dataclass
class Table:
    """Batches of one with the same structure. Each column has a leaf of every batch, as a list or already stacked."""

    indices: NDArray[np.int64]  # in the dataset
    structure: bytes
    columns: list[Tensor | Sequence[Any]]

    def __getstate__(self) -> tuple[Any, ...]:
        """Join each column's tensors for pickling, since a worker hands each tensor over through a file of its own."""

        def packed(column: Any) -> Any:
            if isinstance(column, Tensor) or not is_stackable(column[0]):
                return column, None
            return torch.cat([tensor.flatten() for tensor in column]), [tensor.shape for tensor in column]

        return self.indices, self.structure, list(map(packed, self.columns))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        def unpacked(values: Any, shapes: list[torch.Size] | None) -> Any:
            if shapes is None:
                return values
            return list(map(Tensor.view, values.split([shape.numel() for shape in shapes]), shapes))

        self.indices, self.structure, columns = state
        self.columns = [unpacked(*column) for column in columns]


def kept(batch: Any) -> Collated:
    """Take `batch` apart and copy its leaves, since `collate_fn` may write the next batch into the same memory."""
    structure, leaves = taken_apart(batch)
    return structure, [leaf if type(leaf) is str else _copied(leaf) for leaf in leaves]


def _copied(leaf: Any) -> Any:
    if isinstance(leaf, Tensor):
        return (leaf.detach() if leaf.requires_grad else leaf).clone()
    return leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def tables_of(indices: Iterable[int], batches: Iterable[Collated]) -> list[Table]:
    groups: dict[tuple[bytes, Hashable], list[tuple[int, list[Any]]]] = {}
    for index, (structure, leaves) in zip(indices, batches, strict=True):
        groups.setdefault((structure, form_of(leaves)), []).append((index, leaves))
    return [
        Table(
            np.array([index for index, _ in rows]),
            key[0],
            list(zip(*(leaves for _, leaves in rows), strict=True)),
        )
        for key, rows in groups.items()
    ]


def form_of(leaves: Iterable[Any]) -> tuple[Hashable, ...]:
    return tuple([(leaf.dtype, leaf.dim(), leaf.device) if is_stackable(leaf) else None for leaf in leaves])


def are_equal(one: Collated, other: Collated) -> bool:
    """Whether two batches of one are equal. Leaves that cannot be compared count as equal."""

    def same(first: Any, second: Any) -> bool:
        if is_stackable(first) and is_stackable(second):
            return (first.shape, first.dtype) == (second.shape, second.dtype) and bool(
                ((first == second) | (first != first)).all()
            )
        return identity(first) == identity(second) or identity(first) == id(first)

    return one[0] == other[0] and all(map(same, one[1], other[1]))
