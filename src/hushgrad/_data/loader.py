"""The plain batch source: each step's sample, loaded as micro-batches."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch.utils.data import DataLoader

from hushgrad._core.errors import HushgradError, check_count
from hushgrad._data.padding import Ladder
from hushgrad._data.reader import Load, Reader, extent
from hushgrad._data.splitting import Indices, split_sample
from hushgrad._data.survey import survey_of
from hushgrad._data.table import Table
from hushgrad._distributed import ParallelStrategy
from hushgrad._per_example.lockstep.checks import Survey
from hushgrad._per_example.lockstep.stack import Bucket
from hushgrad._privacy.mechanisms import Keys, Plan
from hushgrad._torch.devices import to_device
from hushgrad._torch.randomness import seeded

# Items that may differ in size are sorted into rungs within this many micro-batches, which are loaded together.
_LOADED_TOGETHER = 16
# The most items that are read to find a long one.
_MEASURED = 256


class MicroBatches(NamedTuple):
    """Some of this process's items of one step, as the engine's `Examples`."""

    buckets: Sequence[Bucket]
    limit: int | None
    last: bool
    seeds: tuple[bytes, bytes]


class BatchSource(Protocol):
    """Where a trainer's batches come from: a `MicroBatchLoader`, or a pipeline around one."""

    @property
    def survey(self) -> Survey:
        """A few fixed items, for the engine's checks."""

    def micro_batches(
        self, plan: Plan, keys: Keys, step: int
    ) -> AbstractContextManager[Iterable[MicroBatches]]:
        """The micro-batches of `step`, whose passes run within the block."""


class MicroBatchLoader:
    """Loads each step's micro-batches. Every process draws the same sample, and loads its own shard of it."""

    def __init__(
        self,
        reader: Reader,
        strategy: ParallelStrategy,
        batch_size: int,
        micro_batch_size: int | None,
        num_workers: int,
    ) -> None:
        self.reader, self._strategy, self._batch_size = reader, strategy, batch_size
        self.limit = None if micro_batch_size is None else check_count("micro_batch_size", micro_batch_size)
        self._workers = check_count("num_workers", num_workers, low=0)
        self._ahead: tuple[Plan, Keys, int | None, int, Iterator[Any]] | None = None
        self._surveyed: tuple[Ladder, Survey] | None = None

    @property
    def survey(self) -> Survey:
        return self._survey()[1]

    def _survey(self) -> tuple[Ladder, Survey]:
        self._surveyed = self._surveyed or survey_of(self.reader, self._batch_size, self._strategy.device)
        return self._surveyed

    def batch(self, indices: Sequence[int]) -> Any:
        """An ordinary batch, for a pass whose gradient does not count."""
        return to_device(self.reader.batch_aside(indices), self._strategy.device)

    @contextmanager
    def micro_batches(self, plan: Plan, keys: Keys, step: int) -> Iterator[Iterable[MicroBatches]]:
        """Give `step`'s micro-batches, read lazily. Within the block, the global generators follow the secret key."""
        self._require_size(plan)
        self._survey()
        with seeded(keys.seed("step", step, self._strategy.ranks.rank), self._strategy.device):
            yield self.read(plan, keys, step)

    def read(self, plan: Plan, keys: Keys, step: int, seed_loads: bool = True) -> Iterator[MicroBatches]:
        """Yield `step`'s micro-batches. Beside a running pass, turn off `seed_loads`, which moves global generators."""
        self._require_size(plan)
        loaded = self._loaded_by_workers(plan, keys, step) if self._workers else None
        # A sharded model that skips layers at random must make the same collectives on each rank.
        rank = 0 if self._strategy.is_sharded else self._strategy.ranks.rank
        for number, load in enumerate(loads := self._loads(plan, keys, step)):
            tables = (
                self.reader[load if seed_loads else replace(load, seed=None)]
                if loaded is None
                else next(loaded)
            )
            seeds = keys.seed("passes", step, number, rank), keys.seed("shared", step)
            yield MicroBatches(self._buckets(tables), self.limit, load is loads[-1], seeds)
        if loaded is not None and step + 1 < plan.steps:
            self._ahead = plan, keys, self.limit, step + 1, loaded

    def long_item(self, indices: Indices) -> int:
        """The index of the longest of some of these items."""
        if self.reader.has_fixed_shapes:
            indices = indices[:1]
        with self.reader.aside(None):
            return int(
                max(indices[:_MEASURED].tolist(), key=lambda index: extent(self.reader.items([index])[0]))
            )

    def all_items(self) -> MicroBatches:
        """The whole dataset at once, the same on every rank."""
        tables = self.reader[Load(np.arange(len(self.reader.dataset)), bytes(32))]
        return MicroBatches(self._buckets(tables), None, True, (bytes(32), bytes(32)))

    def _buckets(self, tables: Sequence[Table]) -> list[Bucket]:
        return [bucket for table in tables for bucket in self._survey()[0].buckets(table)]

    def _require_size(self, plan: Plan) -> None:
        if len(self.reader.dataset) != (size := plan.true_size or plan.dataset_size):
            raise HushgradError(
                f"The dataset has {len(self.reader.dataset)} items, but the plan was made for "
                f"{size}. Keep it as it is during a run."
            )

    def _loads(self, plan: Plan, keys: Keys, step: int) -> list[Load]:
        """Split this rank's shard of the sample into loads. Every rank has as many."""
        ranks = self._strategy.ranks
        draw = int.from_bytes(keys.seed("rows", step))
        shards = split_sample(plan.mechanism.sample(keys, step), ranks, self.limit)
        together = 1 if self.reader.has_fixed_shapes else _LOADED_TOGETHER
        return [
            Load(
                np.concatenate([shard.indices for shard in shards[first : first + together]]),
                keys.seed("load", step, first, ranks.rank),
                draw,
            )
            for first in range(0, len(shards), together)
        ]

    def _loaded_by_workers(self, plan: Plan, keys: Keys, step: int) -> Iterator[Any]:
        """Iterate over the workers' loads. They run ahead across steps, and restart after a failed step or a resume."""
        ahead, self._ahead = self._ahead, None
        if ahead and ahead[:4] == (plan, keys, self.limit, step):
            return ahead[4]
        loader: DataLoader[Any] = DataLoader(
            self.reader,  # type: ignore[arg-type]
            batch_size=None,
            sampler=itertools.chain.from_iterable(
                map(partial(self._loads, plan, keys), range(step, plan.steps))
            ),
            num_workers=self._workers,
            collate_fn=_as_it_is,
            generator=torch.Generator(),  # it leaves the global one alone; each load has a seed of its own
        )
        return iter(loader)


def _as_it_is(loaded: Any) -> Any:
    return loaded
