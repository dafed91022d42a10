"""From dataset indices to batches of one."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from hushgrad._core.errors import HushgradError, SettingError
from hushgrad._data.copying import attributes, copy_of_item
from hushgrad._data.table import Collated, Table, are_equal, kept, tables_of
from hushgrad._per_example.guards.loss_modules import held_by
from hushgrad._per_example.guards.python_state import PythonState
from hushgrad._per_example.lockstep.stack import is_stackable
from hushgrad._privacy.mechanisms import Selection
from hushgrad._torch.devices import upload
from hushgrad._torch.randomness import seeded
from hushgrad._torch.trees import leaves, put_together, taken_apart

Collate = Callable[[list[Any]], Any]

_HOST = torch.device("cpu")
_REPEATS, _FIRST_CHANGES = 200, 4
_KEEPS_STATE = (
    "The dataset or collate_fn keeps a value from one item and uses it for the next, such as a running maximum or a "
    "growing vocabulary, so each item would change the gradients of those after it, without noise. Fix that value "
    "before training, from public data."
)


def dataset_size(dataset: Any) -> int:
    if isinstance(dataset, DataLoader):
        raise SettingError(
            "dataset is a DataLoader, but the trainer must draw the batches that it accounts for. Pass the "
            "dataset itself, as a torch.utils.data.Subset if some rows are to be left out."
        )
    if isinstance(dataset, IterableDataset) or not (
        hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    ):
        raise SettingError(
            f"dataset is an iterable {type(dataset).__name__}, but a sample is read by index. "
            "Give a map-style dataset, with __len__ and __getitem__."
        )
    if isinstance(dataset, Mapping) and 0 not in dataset:
        raise SettingError(
            "dataset is a dict of columns or splits. Give a sequence with one item for each example."
        )
    if len(dataset) == 0:
        raise SettingError("The dataset is empty. Give one with at least batch_size items.")
    return len(dataset)


class PublicSize(NamedTuple):
    """A dataset whose true size is secret, with the size to plan from, and the release that gave that size if any."""

    dataset: Any
    size: int
    selection: Selection | None = None


@dataclass(frozen=True)
class Load:
    """What one process reads at a time."""

    indices: NDArray[np.int64]
    seed: bytes | None = field(default=None, repr=False)  # for the global generators
    draw: int = 0  # picks the rows of a person who has too many; the same for a whole step


@dataclass(frozen=True)
class Reader:
    """Reads items, and collates each alone. Its indices are loads, so that a DataLoader's workers can run it."""

    dataset: Any
    collate_fn: Collate | None

    @property
    def rows(self) -> "Reader":
        """The reader of what `collate_fn` is given."""
        return self

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether every batch has the shape of its items, as the default collate_fn insists."""
        return self.collate_fn is None and type(self) is Reader

    def collate(self, items: Sequence[Any], *, are_used_up: bool = False) -> Any:
        """Collate `items`. `collate_fn` may pad one in place, so it gets copies unless they `are_used_up`."""
        if self.collate_fn is not None:
            return self.collate_fn(list(items) if are_used_up else [copy_of_item(item) for item in items])
        try:
            return default_collate(list(items))
        except RuntimeError as error:
            if len(set(map(extent, items))) == 1:
                raise
            raise HushgradError(
                "The dataset's items differ in size, and cannot be stacked. Each is read alone, so that none depends "
                "on the others. Pad them to a fixed length, or give a collate_fn that pads, with a mask."
            ) from error

    def items(self, indices: Sequence[int], draw: int = 0) -> list[Any]:
        """Read and copy each item alone, as a dataset may transform rows together, or read into one buffer."""
        if read_many := getattr(self.dataset, "__getitems__", None):
            return [copy_of_item(read_many([index])[0]) for index in indices]
        return [copy_of_item(self.dataset[index]) for index in indices]

    def __getitem__(self, load: Load) -> list[Table]:
        return self.with_batch(load, wanted=False)[0] if len(load.indices) else []

    def with_batch(self, load: Load, *, wanted: bool = True) -> tuple[list[Table], Any]:
        """The items each collated alone, and, if it is `wanted`, the ordinary batch of the very same items."""
        if self.collate_fn is None and type(self.rows.dataset) is TensorDataset:
            table = self._sliced(load)
            return [table], [torch.as_tensor(column)[:, 0] for column in table.columns] if wanted else None
        indices = load.indices.tolist()
        state = PythonState(self._holders)
        batch = None
        with seeded(load.seed, _HOST):
            items = self.items(indices, load.draw)
            if wanted:
                with self.aside(None):
                    batch = put_together(*kept(self.collate(items)))
            tables = self._stacked(load, items) or tables_of(
                indices, (kept(self.collate([item], are_used_up=True)) for item in items)
            )
            if state.has_changed():
                self._require_no_state(load, state, may_seed=load.seed is not None)
        return tables, batch

    def _sliced(self, load: Load) -> Table:
        rows = torch.from_numpy(np.ascontiguousarray(load.indices))
        columns = [
            tensor.index_select(0, upload(rows, tensor.device))[:, None] for tensor in self.dataset.tensors
        ]
        return Table(load.indices, taken_apart(columns)[0], [column.detach() for column in columns])

    def _stacked(self, load: Load, items: list[Any]) -> list[Table] | None:
        """Collate all items at once, if they have one form and the collate function is torch's, which only stacks."""
        if not self.has_fixed_shapes or len(set(map(_form, items))) > 1:
            return None
        structure, first = taken_apart(self.collate(items[:1]))
        try:
            found, stacked = taken_apart(default_collate(items))
        except RuntimeError:
            return None
        pairs = list(zip(first, stacked, strict=False))
        if found != structure or not all(
            (one.dtype, len(every)) == (every.dtype, len(items)) if is_stackable(one) else one is every
            for one, every in pairs
        ):
            return None
        columns = [
            every.detach()[:, None] if is_stackable(one) else [one] * len(items) for one, every in pairs
        ]
        return [Table(load.indices, structure, columns)]

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_holders", "_changes")}

    @cached_property
    def _holders(self) -> list[object]:
        """What the user's code for reading and collating refers to."""
        dataset = self.rows.dataset
        return [*held_by(dataset, {"__getitem__", "__getitems__"}, 8), *held_by(self.collate_fn)]

    @cached_property
    def _changes(self) -> Iterator[int]:
        """Counts the loads that have changed them."""
        return itertools.count(1)

    @contextmanager
    def aside(self, seed: int | None = 0) -> Iterator[None]:
        """Make the block's reading, which is no step's, leave no trace in the dataset, `collate_fn` or a generator."""
        state = PythonState(self._holders)
        try:
            with seeded(seed, _HOST):
                yield
        finally:
            state.restore()

    def batch_aside(self, indices: Sequence[int], draw: int = 0) -> Any:
        """An ordinary batch, in memory of its own."""
        with self.aside(None):
            return put_together(*kept(self.collate(self.items(indices, draw))))

    def _require_no_state(self, load: Load, start: PythonState, may_seed: bool) -> None:
        """Refuse if the items of this load have changed what one of them is read as."""

        def read(index: int) -> Collated:
            with self.aside(0 if may_seed else None):
                return kept(self.collate(self.items([index], load.draw)))

        # A cache changes with every load, and reading all items twice more would triple its cost.
        count, indices = next(self._changes), load.indices.tolist()
        if count > _FIRST_CHANGES and count & (count - 1):
            indices = [indices[0], indices[-1]]
        for index in indices:
            with start.rewound():
                before = read(index)
            with start.rewound(only_generators=True):
                # An item that does not repeat itself has a random generator that is out of reach.
                after = read(index)
                is_kept = not are_equal(before, after) and all(
                    are_equal(after, read(index)) for _ in range(_REPEATS)
                )
            if is_kept:
                start.restore()
                raise HushgradError(_KEEPS_STATE)

    def content(self, batch: Any) -> Any:
        """What the user's functions are given of a batch."""
        return batch

    def losses(self, batch: Any, given: object) -> object:
        """One loss for each item, from what the user's function gave."""
        return given


def _form(item: Any) -> Hashable:
    """An item's keys, types and dtypes. torch would convert a batch to those of its first item, or to the widest."""
    structure, found = taken_apart(item)
    return structure, *(
        leaf if type(leaf) is str else (id(type(leaf)), getattr(leaf, "dtype", None)) for leaf in found
    )


def extent(item: Any) -> int:
    """A rough size of an item: enough to tell a long one from a short one."""

    def size(leaf: Any) -> int:
        if isinstance(leaf, Tensor | np.ndarray):
            return math.prod(leaf.shape)
        return len(leaf) if isinstance(leaf, str | bytes | list | tuple) else 0

    return sum(map(size, leaves([item, attributes(item)])))
