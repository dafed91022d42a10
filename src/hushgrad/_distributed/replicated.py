"""The sums of parameters that every rank holds whole, as under DDP."""

from collections.abc import Mapping
from typing import Any

import torch.distributed as dist
from torch import Tensor

from hushgrad._distributed.sums import Block, Contribution, in_buckets, totals_of


class ReplicatedSum:
    """Sums over DDP's ranks: one all-reduce for each bucket and step, which runs while the next bucket is summed."""

    def __init__(self, parameters: Mapping[str, Tensor], group: dist.ProcessGroup) -> None:
        self._buckets = in_buckets(parameters)
        self._group = group
        self._blocks: list[Block] = []
        self._reductions: list[Any] = []

    def add(self, contribution: Contribution, last: bool) -> None:
        fresh = not self._blocks
        for index, bucket in enumerate(self._buckets):
            if fresh:
                self._blocks.append(Block(bucket))
            contribution.add_to(self._blocks[index].parts, fresh)
            if last:
                self._reduce(self._blocks[index])

    def _reduce(self, block: Block) -> None:
        self._reductions.append(dist.all_reduce(block.flat, group=self._group, async_op=True))

    def finish(self) -> dict[str, Tensor]:
        self._blocks += map(Block.zeros, self._buckets[len(self._blocks) :])
        for block in self._blocks[len(self._reductions) :]:
            self._reduce(block)
        for reduction in self._reductions:
            reduction.wait()
        return totals_of(self._blocks)
