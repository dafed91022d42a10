"""`PerPerson`: the person as the unit of privacy."""

from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset

from hushgrad._core.errors import SettingError, check_count
from hushgrad._data.reader import Collate, Load, Reader, dataset_size
from hushgrad._data.repeats import require_distinct
from hushgrad._data.table import Table
from hushgrad._per_example import one_loss_each
from hushgrad._torch.trees import taken_apart


class PerPerson:
    """A dataset of people, made from a dataset of rows. Give it to `PrivateTrainer` in that one's place.

    People are sampled, so `batch_size`, `micro_batch_size` and `epochs` count people, and ε covers all of a
    person's rows. `collate_fn` and `loss_fn` still see a batch of rows, those of one person, with one loss
    for each. Its losses are combined, and the gradient of that is clipped once.

    Args:
        dataset: a map-style dataset of rows.
        owners: for each row, a number, a string or a tuple that names its person.
        max_rows: a person with more has this many drawn at random, anew at each step.
        reduction: the "mean" or the "sum" of a person's losses.
    """

    def __init__(
        self,
        dataset: Any,
        owners: Iterable[Hashable],
        *,
        max_rows: int,
        reduction: Literal["mean", "sum"] = "mean",
    ) -> None:
        self.max_rows = check_count("max_rows", max_rows)
        if reduction not in ("mean", "sum"):
            raise SettingError(f'reduction is {reduction!r}. Give "mean" or "sum".')
        self._dataset, self._reduction = dataset, reduction
        people, self._owners = _numbered(owners)
        if len(people) != dataset_size(dataset):
            raise SettingError(
                f"There are {len(people)} owners for {len(dataset)} rows. Give one for each row."
            )
        require_distinct(dataset, people)
        self._rows = np.argsort(people, kind="stable")
        self._starts = np.concatenate([[0], np.cumsum(np.bincount(people))])

    def __len__(self) -> int:
        return len(self._starts) - 1

    def __getitem__(self, person: int) -> list[Any]:
        """All the rows of one person. People are numbered in the order in which they first own a row."""
        return [self._dataset[row] for row in self._rows_of(range(len(self))[person]).tolist()]

    def _rows_of(self, person: int) -> NDArray[np.int64]:
        return self._rows[self._starts[person] : self._starts[person + 1]]

    def _taken(self, person: int, draw: int) -> list[int]:
        rows = self._rows_of(person)
        if len(rows) > self.max_rows:
            rows = np.random.default_rng([draw, person]).choice(rows, self.max_rows, replace=False)
        return list(rows.tolist())


def rows_of(dataset: Any) -> Any:
    """The rows that a `PerPerson` was made from. Any other dataset is its own rows."""
    return dataset._dataset if isinstance(dataset, PerPerson) else dataset


def grouping_of(people: PerPerson) -> tuple[list[int], dict[str, Any]]:
    """The number of each row's person, and the keywords with which to group such rows again."""
    owners = np.empty_like(people._rows)
    owners[people._rows] = np.repeat(np.arange(len(people)), np.diff(people._starts))
    return owners.tolist(), {"max_rows": people.max_rows, "reduction": people._reduction}


def owners_of(people: PerPerson) -> set[Hashable]:
    return set(people._owners)


def _numbered(owners: Any) -> tuple[NDArray[np.int64], list[Hashable]]:
    """The number of each row's owner, and the owners in that order."""
    if isinstance(owners, Mapping | Set):
        raise SettingError(
            f"owners is a {type(owners).__name__}. Give a list, with one owner for each row in order."
        )
    numbers: dict[Hashable, int] = {}
    people = []
    for row, given in enumerate(owners.tolist() if hasattr(owners, "tolist") else owners):
        if (owner := _by_value(given)) is None:
            raise SettingError(
                f"The owner of row {row} is {given!r}. Give a number, a string or a tuple of them."
            )
        people.append(numbers.setdefault(owner, len(numbers)))
    return np.array(people, dtype=np.int64), list(numbers)


def _by_value(owner: Any) -> Hashable:
    """A hashable `owner`. None for NaN or an object that equals only itself, which would make a person of each row."""
    owner = owner.tolist() if hasattr(owner, "tolist") else owner
    if isinstance(owner, tuple | list):
        parts = tuple(map(_by_value, owner))
        return None if None in parts else parts
    comparable = isinstance(owner, Hashable) and type(owner).__eq__ is not object.__eq__
    return owner if comparable and (owner == owner) is True else None


class _People(NamedTuple):
    """A batch of people."""

    rows: Any  # a batch with as many rows for each person, one person after another
    shares: Tensor  # [people, rows]: what each row's loss counts for; 0 where a row only fills up


@dataclass(frozen=True)
class _PeopleReader(Reader):
    """Reads a `PerPerson`: an item is a list of one person's rows."""

    of_rows: Reader

    def items(self, indices: Sequence[int], draw: int = 0) -> list[Any]:
        return [self.of_rows.items(self.dataset._taken(person, draw)) for person in indices]

    def collate(self, items: Sequence[Any], *, are_used_up: bool = False) -> Any:
        rows, shares = self._filled(items)
        return _People(self.of_rows.collate(rows, are_used_up=are_used_up and len(items) == 1), shares)

    @property
    def rows(self) -> Reader:
        return self.of_rows

    def _sliced(self, load: Load) -> Table:
        taken = [self.dataset._taken(person, load.draw) for person in load.indices.tolist()]
        rows = self.of_rows._sliced(Load(np.concatenate(taken)))
        counts = list(map(len, taken))
        shares = {count: self._filled([[None] * count])[1] for count in set(counts)}
        columns: list[Any] = [column[:, 0].split(counts) for column in rows.columns]  # type: ignore[call-overload]
        structure, leaves = taken_apart(_People([column[0] for column in columns], shares[counts[0]]))
        kinds = [[leaf] * len(counts) for leaf in leaves if not isinstance(leaf, Tensor)]
        return Table(load.indices, structure, [*kinds, *columns, [shares[count] for count in counts]])

    def _filled(self, people: Sequence[list[Any]]) -> tuple[list[Any], Tensor]:
        """Pad people to one count of rows. Each repeats their own first, so that no values reach another's gradient."""
        most = max(map(len, people))
        counts = torch.tensor([[len(person)] for person in people], device="cpu")
        shares = (torch.arange(most, device="cpu") < counts).double()
        rows = [row for person in people for row in person + person[:1] * (most - len(person))]
        return rows, shares / counts if self.dataset._reduction == "mean" else shares

    def content(self, batch: Any) -> Any:
        return batch.rows

    def losses(self, batch: Any, given: object) -> object:
        losses = one_loss_each(given, batch.shares.numel()).view(batch.shares.shape)
        return (losses * batch.shares.to(torch.promote_types(losses.dtype, torch.float32))).sum(1)


def reader_for(dataset: Any, collate_fn: Collate | None) -> Reader:
    if isinstance(dataset, PerPerson):
        return _PeopleReader(dataset, collate_fn, Reader(dataset._dataset, collate_fn))
    if any(isinstance(inner, PerPerson) for inner in nested(dataset)):
        raise SettingError(
            f"A PerPerson is inside a {type(dataset).__name__}. Pick the rows first, and wrap them last."
        )
    require_distinct(dataset)
    return Reader(dataset, collate_fn)


def nested(dataset: Any) -> Iterator[Any]:
    """The dataset, and those that it is made from."""
    yield dataset
    if isinstance(dataset, PerPerson | Subset):
        yield from nested(dataset._dataset if isinstance(dataset, PerPerson) else dataset.dataset)
    if isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from nested(part)
