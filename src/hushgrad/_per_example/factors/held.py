"""Weighted sums that were taken while the backward pass ran."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from hushgrad._kernels import products_for
from hushgrad._per_example.factors.kinds import Factors, Rows, joined_rows
from hushgrad._torch.precision import wide_dtype


@dataclass
class HeldSums:
    """One micro-batch's, in fp32 or wider. They join the step's sums only once the pass has passed its checks."""

    dense: dict[str, Tensor] = field(default_factory=dict)  # flat
    rows: dict[str, tuple[Tensor, Tensor]] = field(default_factory=dict)  # a table's ids and vectors
    shards: dict[str, Tensor] = field(default_factory=dict)  # this rank's part of all ranks' sum, under FSDP2
    kept: dict[str, tuple[str, int]] = field(default_factory=dict)  # as in `ExampleGradients.summary`
    summary: Tensor | None = None  # [groups + 1, batch], on the host: the norms, and then the losses

    def add(
        self, name: str, parameter: Tensor, weighted: Sequence[tuple[Factors, Tensor]], whole: bool
    ) -> None:
        """Sum a parameter's terms, each with its clip factors. Unless `whole`, a table's sum stays a list of rows."""
        tables = [
            (rows, scales)
            for rows, scales in weighted
            if isinstance(rows, Rows) and rows.split == parameter.shape
        ]
        if len(tables) == len(weighted) and not whole:
            self.rows[name] = joined_rows(
                [(rows.ids, rows.weighted(clip_factors)) for rows, clip_factors in tables]
            )
            return
        device = weighted[0][1].device
        out = self.dense[name] = torch.empty(
            parameter.numel(), dtype=wide_dtype(parameter.dtype), device=device
        )
        for index, (term, clip_factors) in enumerate(weighted):
            term.add_to(out, clip_factors, index == 0, products_for(device))

    def settle(self) -> tuple[Tensor, Tensor]:
        assert self.summary is not None
        return self.summary[:-1], self.summary[-1]

    def has_rows(self, name: str, shape: torch.Size) -> bool:
        return name in self.rows

    def take_rows(self, name: str) -> tuple[Tensor, Tensor]:
        return self.rows.pop(name)

    def add_to(self, outs: Mapping[str, Tensor], fresh: bool) -> None:
        for name, out in outs.items():
            if name in self.dense:
                (out.copy_ if fresh else out.add_)(self.dense.pop(name))
                continue
            if fresh:
                out.zero_()
            if name in self.rows:
                ids, vectors = self.take_rows(name)
                out.view(-1, vectors.shape[1]).index_add_(0, ids, vectors.to(out.dtype))
