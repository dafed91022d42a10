"""Sums that stay on this process: all of them without peers, and the rows of sharded tables."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

from hushgrad._distributed.sums import Block, Contribution, in_buckets, totals_of
from hushgrad._per_example.factors.kinds import joined_rows
from hushgrad._torch.precision import wide_dtype
from hushgrad._torch.shards import sparse_rows


class LocalSum:
    """The sums of a single process. An embedding table's stays a list of rows while that is the smaller form."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters
        self._blocks: list[Block] = []
        self._rows: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def add(self, contribution: Contribution, last: bool) -> None:
        for block in self._blocks:
            contribution.add_to(block.parts, False)
        if not (self._blocks or self._rows):
            self._rows = {
                name: [] for name, p in self._parameters.items() if contribution.has_rows(name, p.shape)
            }
            dense = {name: p for name, p in self._parameters.items() if name not in self._rows}
            # Each block is made only now, in the memory that the gradient factors before it have left.
            for bucket in in_buckets(dense):
                self._blocks.append(Block(bucket))
                contribution.add_to(self._blocks[-1].parts, True)
        for name in list(self._rows):
            table = self._parameters[name]
            if not contribution.has_rows(name, table.shape):
                contribution.add_to(self._make_dense(name).parts, False)
                continue
            self._rows[name].append(contribution.take_rows(name))
            if sum(len(ids) for ids, _ in self._rows[name]) > len(table) // 2:
                self._make_dense(name)

    def _make_dense(self, name: str) -> Block:
        self._blocks.append(Block({name: self._parameters[name]}))
        total = self._blocks[-1].flat.zero_().view(self._parameters[name].shape)
        for ids, vectors in self._rows.pop(name):
            total.index_add_(0, ids, vectors.to(total.dtype))
        return self._blocks[-1]

    def finish(self) -> dict[str, Tensor]:
        if not (self._blocks or self._rows):
            self._blocks = list(map(Block.zeros, in_buckets(self._parameters)))
        return totals_of(self._blocks) | {
            name: _joined(rows, self._parameters[name]) for name, rows in self._rows.items()
        }


class TableSum:
    """The sums of sharded tables: this rank's rows, under their global ids. The update sends them to their owners."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters
        self._rows: dict[str, list[tuple[Tensor, Tensor]]] = defaultdict(list)

    def add(self, contribution: Contribution, last: bool) -> None:
        for name, parameter in self._parameters.items():
            if contribution.has_rows(name, parameter.shape):
                self._rows[name].append(contribution.take_rows(name))

    def finish(self) -> dict[str, Tensor]:
        return {name: _joined(self._rows[name], table) for name, table in self._parameters.items()}


def _joined(rows: list[tuple[Tensor, Tensor]], table: Tensor) -> Tensor:
    """A sparse tensor shaped like `table`, in which ids may repeat."""
    none = torch.empty(0, table.shape[1], dtype=wide_dtype(table.dtype), device=table.device)
    ids, vectors = joined_rows(rows or [(none[:, 0].long(), none)])
    return sparse_rows(ids, vectors.to(none.dtype), table.shape)
