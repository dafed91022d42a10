"""Poisson samplers for `batch_sampler=`. `make_private` takes their rate and length, and draws the samples itself."""

from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch.utils.data import Sampler

from hushgrad._core.errors import SettingError, check_count, check_number


class UniformWithReplacementSampler(Sampler[list[int]]):
    """`steps` samples, 1 / `sample_rate` by default. Each holds each index with probability `sample_rate`."""

    def __init__(
        self,
        *,
        num_samples: int,
        sample_rate: float,
        generator: torch.Generator | None = None,
        steps: int | None = None,
    ) -> None:
        self.num_samples, self.generator = check_count("num_samples", num_samples), generator
        self.sample_rate = check_number("sample_rate", sample_rate)
        if sample_rate > 1:
            raise SettingError(f"sample_rate is {sample_rate!r}. Give a probability, of at most 1.")
        # The reciprocal of 1 / n may fall just short of n.
        self.steps = int(1 / sample_rate + 1e-9) if steps is None else check_count("steps", steps)

    def __len__(self) -> int:
        return self.steps

    def __iter__(self) -> Iterator[list[int]]:
        return (self._sample() for _ in range(self.steps))

    def _sample(self) -> list[int]:
        draws = torch.rand(self.num_samples, generator=self.generator, dtype=torch.float64)
        return (draws < self.sample_rate).nonzero().flatten().tolist()


class DistributedUniformWithReplacementSampler(UniformWithReplacementSampler):
    """Each process samples its own shard of the indices. With `shuffle`, `set_epoch` deals the shards anew."""

    def __init__(
        self,
        *,
        total_size: int,
        sample_rate: float,
        shuffle: bool = True,
        shuffle_seed: int = 0,
        steps: int | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        if not dist.is_initialized():
            raise SettingError("A distributed sampler needs a process group. Call init_process_group first.")
        self.total_size, self.shuffle, self.shuffle_seed = total_size, shuffle, shuffle_seed
        self.rank, self.num_replicas, self.epoch = dist.get_rank(), dist.get_world_size(), 0
        shard = range(self.rank, check_count("total_size", total_size), self.num_replicas)
        super().__init__(num_samples=len(shard), sample_rate=sample_rate, generator=generator, steps=steps)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def _sample(self) -> list[int]:
        size, dealer = self.total_size, torch.Generator().manual_seed(self.shuffle_seed + self.epoch)
        order = torch.randperm(size, generator=dealer) if self.shuffle else torch.arange(size)
        return order[self.rank :: self.num_replicas][super()._sample()].tolist()
