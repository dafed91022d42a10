"""Ordinary gradients for the schedule: averaged over the ranks, and applied through `.grad`."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from hushgrad._embeddings.tables.prefetched import PrefetchedTables
from hushgrad._torch.shards import is_dtensor, like

Gradients = Mapping[nn.Parameter, Tensor]


@dataclass(frozen=True)
class _RankGradients:
    """This rank's gradients, as a `Contribution` to their mean."""

    gradients: Mapping[str, Tensor]
    ranks: int

    def add_to(self, outs: Mapping[str, Tensor], fresh: bool) -> None:
        for name, out in outs.items():
            if fresh:
                out.zero_()
            if (gradient := self.gradients.get(name)) is not None:
                out.view(gradient.shape).add_(gradient.to(out.dtype), alpha=1 / self.ranks)

    def has_rows(self, name: str, shape: torch.Size) -> bool:
        return name in self.gradients and self.gradients[name].is_sparse

    def take_rows(self, name: str) -> tuple[Tensor, Tensor]:
        rows = self.gradients[name].coalesce()
        return rows.indices()[0], rows.values() / self.ranks


class Averaging:
    """The ordinary pipeline's update."""

    def __init__(self, tables: PrefetchedTables) -> None:
        self._tables, self._strategy = tables, tables.strategy

    def clear(self) -> None:
        for parameter in (*self._strategy.parameters().values(), *self._tables.proxies.values()):
            parameter.grad = None

    def collect(self) -> Gradients:
        """Take the pass's gradients. A parameter that has none on any rank is left out."""
        strategy = self._strategy
        found = {}
        parameters = strategy.parameters()
        for name, holder in {**parameters, **self._tables.proxies}.items():
            if holder.grad is not None:
                found[name], holder.grad = holder.grad, None
        if strategy.ranks.group is not None:
            strategy.ranks.raise_if_peer_failed()
            counts = strategy.ranks.total([name in found for name in parameters])
            used = {name: p for (name, p), count in zip(parameters.items(), counts, strict=True) if count}
            # FSDP2 has averaged its own.
            for total in strategy.new_sums(
                {n: p for n, p in used.items() if not strategy.is_under_fsdp(n, p)}
            ):
                total.add(_RankGradients(found, strategy.ranks.size), True)
                found |= total.finish()
        return {parameter: found[name] for name, parameter in parameters.items() if name in found}

    def stash(self, gradients: Gradients) -> Gradients:
        return gradients

    def apply(self, gradients: Gradients, optimizer: Optimizer) -> None:
        tables = self._tables
        sparse = {tables.weights[name] for name, table in tables.modules.items() if table.sparse}
        dense_only = {
            weight for weight in tables.weights.values() if weight not in sparse or is_dtensor(weight)
        }
        for parameter, gradient in gradients.items():
            gradient = (gradient.to_dense() if parameter in dense_only else gradient).to(parameter.dtype)
            parameter.grad = gradient if is_dtensor(gradient) else like(parameter, gradient)
        try:
            optimizer.step()
        finally:
            for parameter in gradients:
                parameter.grad = None
