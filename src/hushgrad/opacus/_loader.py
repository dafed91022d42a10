"""The loader that `make_private` returns: it gives ordinary batches, and keeps their items collated alone."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple, NoReturn, Protocol

import numpy as np
import torch
from torch.utils import data

from hushgrad._core.errors import HushgradError, NotPicklableError
from hushgrad._data import (
    Collate,
    Load,
    Loaded,
    Reader,
    collated_from,
    dataset_size,
    ladder_of,
    load_both,
    only_draws,
)
from hushgrad._distributed import Ranks
from hushgrad._per_example.replay import Collated
from hushgrad._torch.private import tree_map
from hushgrad._torch.trees import is_column, put_together
from hushgrad.opacus._accelerate import is_from_accelerate, on_device
from hushgrad.opacus._passed_over import Reading
from hushgrad.opacus._sampling import BatchPosition, PoissonBatches, Population, population_for, population_of
from hushgrad.opacus._uniform_sampler import (
    DistributedUniformWithReplacementSampler,
    UniformWithReplacementSampler,
)

_KEPT = (
    *("num_workers", "pin_memory", "timeout", "worker_init_fn", "generator"),
    *("multiprocessing_context", "prefetch_factor", "persistent_workers"),
)


class Handover(NamedTuple):
    """A batch on its way to the user's loop."""

    position: BatchPosition
    collated: Collated
    is_as_written: bool  # or else it is built from the items alone


class Source(Protocol):
    """What a loader has its samples from, and hands its batches over to."""

    ranks: Ranks

    def draw(self) -> tuple[int, Any]:
        """The number and the indices of a sample."""

    def seed(self, *position: int | str) -> bytes | None:
        """The seed of the global generators while the batch at this position is loaded."""

    def before_reading(self, is_prepared: bool) -> None:
        """Prepare for an iteration over the loader. `is_prepared` says whether the loader is Accelerate's."""

    def announce(self, reading: Reading, handover: Handover | None) -> Any:
        """The batch to hand over. None tells of the end of the `reading`."""


class _Unaccounted:
    """The source of a loader that `make_private` has not seen. No private step can be taken on its batches."""

    def __init__(self, sampler: UniformWithReplacementSampler) -> None:
        self.ranks, self._sampler = Ranks(None), sampler

    def draw(self) -> tuple[int, Any]:
        return 0, np.array(self._sampler._sample(), np.int64)

    def seed(self, *position: int | str) -> None:
        """The generators are the user's own."""

    def before_reading(self, is_prepared: bool) -> None:
        """There are no processes to agree with."""

    def announce(self, reading: Reading, handover: Handover | None) -> None:
        """Its batches are ordinary ones."""


class _Batches:
    """The dataset as the workers see it. It gives whole batches, and passes attributes on for `worker_init_fn`."""

    _dataset: Any
    _collate_fn: Collate

    def __init__(self, dataset: Any, collate_fn: Collate) -> None:
        vars(self).update(_dataset=dataset, _collate_fn=collate_fn)

    def __getitems__(self, indices: list[int]) -> Loaded:
        return load_both(self._reader, Load(np.array(indices), getattr(indices, "seed", None)))

    def collated(self, loaded: Loaded, batch_size: int) -> tuple[Collated, bool]:
        """The batch, and whether it is as collate_fn wrote it, but for padding and random draws."""
        known = vars(self)
        ladder = known["_ladder"] = known.get("_ladder") or ladder_of(self._reader, batch_size)
        collated, is_as_written = collated_from(loaded, ladder)
        if not (is_as_written or "_only_draws" in known):
            known["_only_draws"] = only_draws(self._reader, ladder)
        return collated, is_as_written or known["_only_draws"]

    @cached_property
    def _reader(self) -> Reader:
        """A dataset whose `__getitems__` gives a collated batch is read as a part of collate_fn."""
        reader = Reader(self._dataset, None if self._collate_fn is data.default_collate else self._collate_fn)
        with reader.aside():
            given = getattr(self._dataset, "__getitems__", list)([0])
        is_item = isinstance(given, list) and len(given) == 1
        return reader if is_item else Reader(range(len(self._dataset)), self._read_together)

    def _read_together(self, indices: Sequence[int]) -> Any:
        return self._collate_fn(self._dataset.__getitems__(list(indices)))

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        return self._dataset[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name == "_dataset":
            raise AttributeError(name)
        return getattr(self._dataset, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._dataset, name, value)


def _as_it_is(loaded: Any) -> Any:
    return loaded


class DPDataLoader(data.DataLoader[Any]):
    """A loader of Poisson samples, with DataLoader's other `settings`. An inner loader does the work.

    One that you build draws from `generator` and serves no private step, until it is given to `make_private`. From
    then on it reads as the loader that `make_private` returns. `drop_last` and `rand_on_empty` have no effect.
    """

    batch_sampler: PoissonBatches

    def __init__(
        self,
        dataset: Any,
        *,
        sample_rate: float,
        collate_fn: Collate | None = None,
        drop_last: bool = False,
        generator: torch.Generator | None = None,
        distributed: bool = False,
        batch_first: bool = True,
        rand_on_empty: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__(dataset, batch_sampler=(), collate_fn=collate_fn, generator=generator, **settings)
        self.distributed, self._batch_first = distributed, batch_first
        self._length = dataset_size(dataset)
        self._is_prepared = False
        self._is_by_hand = True
        self._find_trainer: Callable[[], Any] = lambda: None  # Lightning's
        sampler = self._sampler_for(self._length, sample_rate)
        self._read_from(_Unaccounted(sampler), population_for(sampler, self._length))
        self.sample_rate = sample_rate

    @classmethod
    def from_data_loader(
        cls,
        data_loader: "data.DataLoader[Any]",
        *,
        distributed: bool = False,
        generator: torch.Generator | None = None,
        batch_first: bool = True,
        rand_on_empty: bool = False,
    ) -> "DPDataLoader":
        """Samples of the same rows, with the same expected size, and as many in an epoch."""
        population = population_of(data_loader)
        settings = {name: getattr(data_loader, name) for name in ("collate_fn", *_KEPT)}
        settings |= {"generator": generator or data_loader.generator, "batch_first": batch_first}
        loader = cls(
            data_loader.dataset, sample_rate=population.sample_rate, distributed=distributed, **settings
        )
        loader._is_prepared = is_from_accelerate(data_loader) or vars(data_loader).get("_is_prepared", False)
        if isinstance(data_loader, DPDataLoader):
            loader._find_trainer = data_loader._find_trainer
        loader._read_from(
            _Unaccounted(loader._sampler_for(population.size, population.sample_rate)), population
        )
        return loader

    def _sampler_for(self, size: int, rate: float) -> UniformWithReplacementSampler:
        if self.distributed:
            return DistributedUniformWithReplacementSampler(
                total_size=size, sample_rate=rate, generator=self.generator
            )
        return UniformWithReplacementSampler(num_samples=size, sample_rate=rate, generator=self.generator)

    def _read_from(self, source: Source, population: Population, limit: int | None = None) -> None:
        self._source, self.sample_rate = source, population.sample_rate
        # With the settings that it was made for.
        self._inner: tuple[list[Any], data.DataLoader[Any]] | None = None
        # Lightning reshards any loader whose sampler is not a distributed one. This one is never read.
        sampler = data.DistributedSampler[Any](
            self.dataset, source.ranks.size, source.ranks.rank, shuffle=False
        )
        vars(self).update(
            sampler=sampler,
            batch_sampler=PoissonBatches(population, source.ranks, source.draw, source.seed, limit),
        )

    @property
    def _is_accelerate_prepared(self) -> bool:
        """Accelerate's `prepare` reshards any loader that says no, and sets this on each that it returns."""
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, value: bool) -> None:
        self._is_prepared = value

    def __len__(self) -> int:
        """The batches in an epoch. A Lightning Trainer asks before it reads, and counts micro-batches as steps."""
        if trainer := self._find_trainer():
            self.batch_sampler.fix_micro_batches(trainer.world_size)
        return len(self.batch_sampler)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        if dataset_size(self.dataset) != self._length:
            raise HushgradError(
                f"The dataset has {dataset_size(self.dataset)} items, but make_private saw {self._length}. Keep it "
                "as it is during a run."
            )
        source, reading, batch_size = self._source, Reading(), self.batch_sampler.population.batch_size
        source.before_reading(self._is_prepared)
        positions = self.batch_sampler.positions = deque()
        for loaded in self._loaded():
            # Persistent workers serve one epoch at a time: the one that began last.
            position = (self.batch_sampler.positions if self.persistent_workers else positions).popleft()
            if isinstance(source, _Unaccounted):
                # Only a private step knows that an empty sample's padding example has no weight.
                batch = (
                    put_together(loaded.structure, loaded.leaves) if position.size else self._emptied(loaded)
                )
            else:
                batch = source.announce(
                    reading, Handover(position, *self._batches.collated(loaded, batch_size))
                )
            yield on_device(batch) if self._is_prepared else batch
        source.announce(reading, None)

    def _emptied(self, loaded: Loaded) -> Any:
        """The batch without its one row."""

        def without_rows(leaf: Any) -> Any:
            if isinstance(leaf, torch.Tensor) and leaf.dim():
                return leaf.narrow(0 if self._batch_first or leaf.dim() == 1 else 1, 0, 0)
            return leaf[:0] if isinstance(leaf, np.ndarray) else leaf

        batch = put_together(loaded.structure, map(without_rows, loaded.leaves))
        return tree_map(lambda leaf: leaf[:0] if is_column(leaf) else leaf, batch, is_leaf=is_column)

    def __reduce__(self) -> NoReturn:
        raise NotPicklableError(
            "The private loader holds the key to its samples, and cannot be pickled or copied. Send the loader that "
            "you gave to make_private, and call make_private in the process that trains."
        )

    def _loaded(self) -> Iterator[Loaded]:
        settings = {name: getattr(self, name) for name in _KEPT}
        if self._inner is None or self._inner[0] != [self.collate_fn, settings]:
            dataset: Any = _Batches(self.dataset, self.collate_fn)
            inner = data.DataLoader(
                dataset, batch_sampler=self.batch_sampler, collate_fn=_as_it_is, **settings
            )
            self._inner, self._batches = ([self.collate_fn, settings], inner), dataset
        try:
            yield from self._inner[1]
        except HushgradError:
            with self.batch_sampler.ranks.together():  # the others may have batches that can be collated
                raise


def holds_values(loader: "data.DataLoader[Any]") -> bool:
    """Whether its batches have anything but tensors. What a loop does with such values is not seen."""
    reader = _Batches(loader.dataset, loader.collate_fn)._reader
    with reader.aside():
        return load_both(reader, Load(np.zeros(1, np.int64))).holds_values


def private_loader(
    like: "data.DataLoader[Any]", source: Source, population: Population, limit: int | None = None
) -> DPDataLoader:
    """A loader with the settings of `like`, whose batches `source` steps on."""
    loader = DPDataLoader.from_data_loader(like)
    loader._read_from(source, population, limit)
    loader._is_by_hand = False
    if isinstance(like, DPDataLoader) and like._is_by_hand and limit is None:
        like._read_from(source, population)  # a framework goes on reading the one that it was given
    return loader
