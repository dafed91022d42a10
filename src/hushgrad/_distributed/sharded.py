"""The sums of parameters that FSDP2 has sharded."""

import itertools
from collections import deque
from collections.abc import Mapping
from operator import attrgetter
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from hushgrad._distributed.ranks import Ranks
from hushgrad._distributed.sums import Block, Bucket, Contribution, in_buckets, views
from hushgrad._per_example.factors.held import HeldSums
from hushgrad._torch.precision import wide_dtype
from hushgrad._torch.private import rows_by_rank
from hushgrad._torch.shards import Shard, local

# Whole sums that a rank may hold while they are being scattered.
_IN_FLIGHT = 2
_MESH = attrgetter("device_mesh")


class ShardedSum:
    """Sums over FSDP2's ranks: a reduce-scatter for each bucket and micro-batch, so none holds the whole gradient."""

    def __init__(self, parameters: Mapping[str, Tensor], device: torch.device) -> None:
        self._buckets = in_buckets(parameters, _MESH)
        self._shards = {name: Shard.of(parameter) for name, parameter in parameters.items()}
        self._device = device
        self._flats: dict[int, Tensor] = {}

    def add(self, contribution: Contribution, last: bool) -> None:
        if isinstance(contribution, HeldSums):
            for index, bucket in enumerate(self._buckets):
                shards = [self._take_shard(contribution, *entry) for entry in bucket.items()]
                self._keep(index, torch.cat(shards))
            return
        in_flight: deque[tuple[int, Tensor, Any]] = deque()
        for index, bucket in enumerate(self._buckets):
            in_flight.append((index, *_start_scattering(contribution, bucket, self._shards, self._device)))
            if len(in_flight) == _IN_FLIGHT:
                self._keep(*in_flight.popleft())
        while in_flight:
            self._keep(*in_flight.popleft())

    def _take_shard(self, sums: HeldSums, name: str, parameter: Tensor) -> Tensor:
        if name in sums.shards:
            return sums.shards.pop(name)
        return torch.zeros(
            self._shards[name].elements, dtype=wide_dtype(parameter.dtype), device=self._device
        )

    def _keep(self, index: int, part: Tensor, work: Any = None) -> None:
        if work is not None:
            work.wait()
        self._flats[index] = self._flats[index].add_(part) if index in self._flats else part

    def finish(self) -> dict[str, Tensor]:
        totals: dict[str, Tensor] = {}
        for index, bucket in enumerate(self._buckets):
            first = next(iter(bucket))
            owned = [local(parameter) for parameter in bucket.values()]
            sizes = [self._shards[name].elements for name in bucket]
            flat = self._flats.get(index)
            if flat is None:
                flat = torch.zeros(sum(sizes), dtype=wide_dtype(bucket[first].dtype), device=self._device)
            if (replicas := self._shards[first].replicas) is not None:
                dist.all_reduce(flat, group=replicas)
            # A shard may have been offloaded to the CPU.
            runs = views(flat, [shard.shape for shard in owned], sizes)
            totals.update(
                (name, run.to(shard.device)) for name, run, shard in zip(bucket, runs, owned, strict=True)
            )
        return totals


class Scatterer:
    """Reduce-scatters sums while the backward pass that makes them goes on.

    The ranks may take different paths, and so have different sums ready. They agree on those to send, and any that
    lacks one sends zeros.
    """

    def __init__(self, parameters: Mapping[str, Tensor], device: torch.device, ranks: Ranks) -> None:
        self._parameters, self._device, self._ranks = parameters, device, ranks
        self._shards = {name: Shard.of(parameter) for name, parameter in parameters.items()}
        self._in_flight: deque[tuple[Bucket, Tensor, Any]] = deque()

    def advance(self, sums: HeldSums) -> None:
        """Start scattering the sums that are ready on any rank. They travel until the next call."""
        self._ranks.raise_if_peer_failed()
        counts = self._ranks.total([name in sums.dense for name in self._parameters])
        ready = dict(itertools.compress(self._parameters.items(), counts))
        with self._ranks.reducing():
            self._collect(sums)
            for bucket in in_buckets(ready, _MESH):
                self._in_flight.append((bucket, *_start_scattering(sums, bucket, self._shards, self._device)))

    def finish(self, sums: HeldSums) -> None:
        self.advance(sums)
        with self._ranks.reducing():
            self._collect(sums)

    def _collect(self, sums: HeldSums) -> None:
        while self._in_flight:
            bucket, part, work = self._in_flight.popleft()
            work.wait()
            sizes = [self._shards[name].elements for name in bucket]
            for name, shard in zip(bucket, part.split(sizes), strict=True):
                sums.shards[name] = shard.add_(sums.shards[name]) if name in sums.shards else shard


def _start_scattering(
    contribution: Contribution, bucket: Bucket, shards: Mapping[str, Shard], device: torch.device
) -> tuple[Tensor, Any]:
    """This rank's part of all ranks' sums for `bucket`, and the work to wait for before it is read."""
    first = shards[next(iter(bucket))]
    whole = _by_rank(contribution, bucket, first, device)
    part = whole.new_empty(len(whole) // first.group.size())
    # torch 2.11 has only the second name, which torch 2.13 warns of.
    scatter = getattr(dist, "reduce_scatter_single", None) or dist.reduce_scatter_tensor
    return part, scatter(part, whole, group=first.group, async_op=True)


def _by_rank(contribution: Contribution, bucket: Bucket, first: Shard, device: torch.device) -> Tensor:
    """The bucket's sums, flat, with each rank's shards together and padded to one length."""
    ranks = first.group.size()
    if len(bucket) > 1:
        block = Block(bucket, device)
        contribution.add_to(block.parts, True)
        filled = [total for total in block.shaped().values() if total.numel()]
        return rows_by_rank(filled, ranks).flatten() if filled else block.flat
    [(name, parameter)] = bucket.items()
    flat = torch.empty(ranks * first.elements, dtype=wide_dtype(parameter.dtype), device=device)
    if len(flat) > parameter.numel():
        flat[parameter.numel() :].zero_()
    contribution.add_to({name: flat[: parameter.numel()]}, True)
    return flat
