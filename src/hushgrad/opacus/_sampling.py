"""Turns the user's loader into Poisson samples, split among the processes."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch.utils import data

from hushgrad._core.errors import SettingError
from hushgrad._data import RankShard, dataset_size, require_distinct, split_sample
from hushgrad._distributed import Ranks
from hushgrad.opacus._accelerate import is_from_accelerate, unwrap_loader
from hushgrad.opacus._uniform_sampler import (
    DistributedUniformWithReplacementSampler,
    UniformWithReplacementSampler,
)


@dataclass(frozen=True)
class BatchPosition:
    """Which micro-batch of which sample the loader has just handed over. A step must have one, and uses it up."""

    draw: int  # the number of the Poisson sample
    micro_batch: int
    last: bool
    size: int  # on this process; at 0 the batch is one padding example
    largest_size: int  # the greatest size on any process


@dataclass(frozen=True)
class Population:
    """The rows that a loader reads."""

    rows: NDArray[np.int64] | None  # None for all
    size: int
    batch_size: int  # expected, over all processes
    steps: int  # in an epoch
    replicas: int | None  # the processes that the loader was made for, if it says

    @property
    def sample_rate(self) -> float:
        return self.batch_size / self.size

    def require_replicas(self, count: int) -> None:
        if self.replicas not in (None, count):
            raise SettingError(
                f"data_loader's DistributedSampler is for {self.replicas} processes, but the module is spread over "
                f"{count}. Wrap or shard the module before make_private."
            )


def population_of(loader: "data.DataLoader[Any]") -> Population:
    """Which rows the loader would read, if a Poisson sample can honour that exactly."""
    if not isinstance(loader, data.DataLoader):
        raise SettingError(f"data_loader is a {type(loader).__name__}. Give a torch.utils.data.DataLoader.")
    size, (plain, batches, processes, batches_per_step) = dataset_size(loader.dataset), unwrap_loader(loader)
    require_distinct(loader.dataset)
    if isinstance(batches, PoissonBatches):
        return batches.population
    is_plain = type(plain).__iter__ is data.DataLoader.__iter__
    if is_plain and type(batches) in (
        UniformWithReplacementSampler,
        DistributedUniformWithReplacementSampler,
    ):
        population = population_for(batches, size)
    elif is_plain and type(batches) is data.BatchSampler:
        population = _read_once(batches, size)
    else:
        raise SettingError(
            "data_loader makes its batches in a way of its own (batch_sampler, batch_size=None or __iter__), which "
            "Poisson sampling would replace. Give a plain DataLoader with a batch_size."
        )
    if population.replicas and processes:
        raise SettingError(
            "Accelerate has sharded a loader that was distributed already, so it reads only some rows. Drop its "
            "sampler."
        )
    if len(loader) == 0:
        raise SettingError("data_loader has no batch. Lower its batch_size, or set drop_last=False.")
    batch_size = min(population.size, population.batch_size * batches_per_step)
    return Population(
        population.rows, population.size, batch_size, len(loader), population.replicas or processes
    )


def population_for(sampler: UniformWithReplacementSampler, size: int) -> Population:
    """The population of a Poisson sampler, with its expected batch size rounded to a whole number."""
    if (sampler_size := getattr(sampler, "total_size", sampler.num_samples)) != size:
        raise SettingError(
            f"The sampler is for {sampler_size} items, but the dataset has {size}. Give it len(dataset), and use "
            "a Subset to leave rows out."
        )
    batch_size = max(1, round(sampler.sample_rate * size))
    return Population(None, size, batch_size, len(sampler), getattr(sampler, "num_replicas", None))


def _read_once(batches: data.BatchSampler, size: int) -> Population:
    sampler: Any = batches.sampler
    kind, rows, replicas = type(sampler), None, None
    if is_from_accelerate(sampler) and isinstance(sampler, data.RandomSampler):  # it only adds a seed
        kind = data.RandomSampler
    if kind is data.DistributedSampler and len(sampler.dataset) == size:
        replicas = sampler.num_replicas
    elif kind in (data.SubsetRandomSampler, list, tuple, range):
        rows = _distinct_rows(getattr(sampler, "indices", sampler), size)
        size = len(rows)
    elif not (
        kind in (data.SequentialSampler, data.RandomSampler)
        and len(sampler.data_source) == len(sampler) == size
        and not getattr(sampler, "replacement", False)
    ):
        raise SettingError(
            f"data_loader's sampler is a {kind.__name__} that does not read each row once, and Poisson sampling "
            "gives every row the same chance. Drop the sampler: use a Subset to leave rows out, and weights in "
            "the loss to favour some."
        )
    return Population(rows, size, batches.batch_size * (replicas or 1), len(batches), replicas)


def _distinct_rows(indices: Any, size: int) -> NDArray[np.int64]:
    rows = np.unique(np.asarray(indices))
    if not (0 < len(rows) == len(indices) and rows.dtype.kind in "iu" and rows[0] >= 0 and rows[-1] < size):
        raise SettingError(
            f"The indices of data_loader's sampler must be distinct whole numbers from 0 to {size - 1}: a row that "
            "is listed twice would count twice."
        )
    return rows.astype(np.int64)


class _SeededIndices(list[int]):
    """A batch's indices, which take the secret seed of its augmentation to the process that loads it."""

    seed: bytes | None


class _UnevenMicroBatches:
    """Refuses a Lightning Trainer, which calls `set_epoch` on a batch sampler's `sampler` after taking its length."""

    def set_epoch(self, epoch: int) -> None:
        raise SettingError(
            "A Lightning Trainer that make_private does not know of would count each micro-batch as a step, and "
            "their number reveals the samples' private sizes. Give make_private the LightningModule itself, or the "
            "loader of a DPLightningDataModule. In a loop of your own, drop the call of set_epoch: every draw is new."
        )


class PoissonBatches(data.Sampler[list[int]]):
    """The batch sampler of the private loader.

    Every process draws the same sample and takes an even shard, so all agree on the number of batches.
    A loader's workers read ahead, so each batch's position waits in a queue until the batch is handed over.
    """

    def __init__(
        self,
        population: Population,
        ranks: Ranks,
        draw: Callable[[], tuple[int, Any]],
        seed: Callable[..., bytes | None],
        limit: int | None,
    ) -> None:
        self.population = population
        self.sample_rate = population.sample_rate
        self.positions: deque[BatchPosition] = deque()
        self.ranks, self._draw, self._seed, self._limit = ranks, draw, seed, limit
        self._micro_batches: int | None = None  # of every sample, if their number is fixed
        self.sampler = _UnevenMicroBatches() if limit else None

    def fix_micro_batches(self, processes: int) -> None:
        """Split every sample into the same number of micro-batches, for a framework that counts them as steps.

        Its count, and all that follows from it, must not reveal the samples' sizes. One sample in 10⁹ is too large for
        that number, and its micro-batches then exceed the limit.
        """
        if self._limit and not self._micro_batches:
            from scipy.stats import binom

            largest = int(binom.isf(1e-9, self.population.size, self.sample_rate))
            self._micro_batches = max(1, -(-largest // (self._limit * processes)))
            self.sampler = None

    def __len__(self) -> int:
        """The expected number of micro-batches in an epoch. The true one would reveal the samples' sizes."""
        population = self.population
        if self._micro_batches or not self._limit:
            return population.steps * (self._micro_batches or 1)
        from scipy.stats import binom

        # A sample has one micro-batch, and one more for each multiple of the limit that it exceeds.
        full = self._limit * self.ranks.size
        reach = population.batch_size + 10 * population.batch_size**0.5 + 10
        chances = binom.sf(np.arange(full, reach, full), population.size, population.sample_rate)
        return round(population.steps * (1 + float(chances.sum())))

    def set_epoch(self, epoch: int) -> None:
        """There is nothing to set: every draw is new."""

    def __iter__(self) -> Iterator[list[int]]:
        return self._epoch(self.positions)

    def _epoch(self, positions: deque[BatchPosition]) -> Iterator[list[int]]:
        rows = self.population.rows
        for _ in range(self.population.steps):
            draw, sample = self._draw()
            shards = self._shards(sample)
            for micro_batch, shard in enumerate(shards):
                is_last = micro_batch == len(shards) - 1
                positions.append(
                    BatchPosition(draw, micro_batch, is_last, len(shard.indices), shard.largest_size)
                )
                chosen = shard.indices if len(shard.indices) else np.zeros(1, np.int64)
                indices = _SeededIndices((chosen if rows is None else rows[chosen]).tolist())
                indices.seed = self._seed("load", draw, micro_batch, self.ranks.rank)
                yield indices

    def _shards(self, sample: NDArray[np.int64]) -> list[RankShard]:
        """This rank's shard of each micro-batch. The loop needs a batch even for an empty one: a padding example."""
        limit = self._limit
        if limit and self._micro_batches:
            limit = max(limit, -(-len(sample) // (self._micro_batches * self.ranks.size)))
        shards = split_sample(sample, self.ranks, limit)
        return shards + [RankShard(sample[:0], 1, 0, True)] * ((self._micro_batches or 1) - len(shards))
