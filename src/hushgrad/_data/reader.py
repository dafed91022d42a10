"""From dataset indices to a collated batch."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, default_collate

from hushgrad._data.copying import attributes, copy_of_item
from hushgrad._data.rows.check import Checked, RowCheck
from hushgrad._devices import upload
from hushgrad._errors import HushgradError, SettingError
from hushgrad._grads.causes import Cause
from hushgrad._mechanisms import Selection
from hushgrad._randomness import seeded

Collate = Callable[[list[Any]], Any]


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
    """A dataset whose own size is secret, with the size to plan from, and the release that gave that size if any."""

    dataset: Any
    size: int
    selection: Selection | None = None


@dataclass(frozen=True)
class MicroBatchSpec:
    """What one process loads for one micro-batch."""

    indices: NDArray[np.int64]
    largest_size: int  # the greatest number of indices on any process
    last: bool
    load_seed: bytes | None = field(default=None, repr=False)  # for the global generators
    pass_seed: bytes | None = field(default=None, repr=False)
    draw: int = 0  # picks the rows of a person who has too many; the same for a whole step
    shortest: int | None = None  # where items were sorted by length, the index of the shortest of them all


class Collated(NamedTuple):
    """A batch, with what was seen while its items were collated."""

    batch: Any
    padded_to: int = 0  # the `extent` of the longest item, or 0 if all have one size
    fault: Cause | None = None
    reordered: bool = False  # whether the rows are in another order than the items


class Loaded(NamedTuple):
    """A spec with its batch."""

    spec: MicroBatchSpec
    collated: Collated


@dataclass(frozen=True)
class Reader:
    """Reads and collates items. Its indices are lists of specs, so that a DataLoader's workers can run it."""

    dataset: Any
    collate_fn: Collate | None
    _check: RowCheck = field(default_factory=RowCheck, init=False, compare=False)

    @property
    def has_fixed_shapes(self) -> bool:
        """Whether every batch has the shape of its items, as the default collate_fn insists."""
        return self.collate_fn is None and type(self) is Reader

    def collate(self, items: Sequence[Any]) -> Any:
        """`collate_fn` gets copies: if it padded an item in place, that would follow the item into other batches."""
        if self.collate_fn is not None:
            return self.collate_fn([copy_of_item(item) for item in items])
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
        """Each is read alone and copied, as a dataset may transform rows together, or read into one buffer."""
        if read_many := getattr(self.dataset, "__getitems__", None):
            return [copy_of_item(read_many([index])[0]) for index in indices]
        return [copy_of_item(self.dataset[index]) for index in indices]

    def ordered(self, indices: NDArray[np.int64]) -> NDArray[np.int64]:
        """`indices` from the longest item to the shortest, as far as can be told without reading any."""
        return indices

    def __getitem__(self, specs: Sequence[MicroBatchSpec]) -> list[Loaded]:
        """Several specs trade items, so that each gets those of similar length. The longest come first."""
        with seeded(specs[0].load_seed, torch.device("cpu")):
            if len(specs) == 1:
                return [self._load(specs[0])]
            indices = np.concatenate([spec.indices for spec in specs])
            items = self.items(indices.tolist(), specs[0].draw)
            order = np.argsort([-extent(item) for item in items], kind="stable")
            runs = np.split(order, np.cumsum([len(spec.indices) for spec in specs[:-1]]))
            return [
                Loaded(
                    replace(spec, indices=indices[run], shortest=int(indices[order[-1]])),
                    self.collated([items[place] for place in run]),
                )
                if len(run)
                else self._load(spec)
                for spec, run in zip(specs, runs, strict=True)
            ]

    def _load(self, spec: MicroBatchSpec) -> Loaded:
        """Without indices, the batch is the filler: item 0."""
        return Loaded(
            spec, self.batch(spec.indices if len(spec.indices) else np.zeros(1, np.int64), spec.draw)
        )

    def batch(self, indices: NDArray[np.int64], draw: int) -> Collated:
        if self.collate_fn is None and type(self.dataset) is TensorDataset:
            rows = torch.from_numpy(np.ascontiguousarray(indices))
            return Collated([own.index_select(0, upload(rows, own.device)) for own in self.dataset.tensors])
        return self.collated(self.items(indices.tolist()))

    def collated(self, items: Sequence[Any]) -> Collated:
        """As `batch`, from items that have been read."""
        if self.collate_fn in (None, default_collate):
            return Collated(self.collate(items))
        batch, arrangement, fault, reordered = self.checked(items)
        extents = set(map(extent, items))
        uneven = len(extents) > 1 or (arrangement and arrangement.paddings)
        return Collated(batch, max(1, *extents) if uneven else 0, fault, reordered)

    def checked(self, items: Sequence[Any]) -> Checked:
        """The batch, with each row compared with its item collated alone."""
        return self._check(self.collate, items)

    def content(self, batch: Any) -> Any:
        """What the user's functions are given of a batch."""
        return batch

    def losses(self, batch: Any, given: object) -> object:
        """One loss for each item, from what the user's function gave."""
        return given


def extent(item: Any) -> int:
    """A rough size of an item: enough to tell a long one from a short one."""
    if isinstance(item, Tensor):
        return item.numel()
    if isinstance(item, np.ndarray):
        return item.size
    if isinstance(item, Mapping):
        return sum(map(extent, item.values()))
    if isinstance(item, list | tuple):
        return (
            len(item)
            if all(isinstance(x, int | float) for x in (*item[:1], *item[-1:]))
            else sum(map(extent, item))
        )
    if isinstance(item, str | bytes):
        return len(item)
    held = attributes(item).values()
    return sum(extent(own) for own in held if isinstance(own, Tensor | np.ndarray | Mapping | list))
