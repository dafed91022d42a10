"""Ordinary backward passes on a replicated model, which DDP is kept from reducing.

If replicas drifted apart, one example could move the sum by more than the clipping norm: it shifts others to
another rank, and so to other weights.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hushgrad._core.errors import HushgradError
from hushgrad._distributed import ParallelStrategy
from hushgrad._torch.private import after_this_backward_pass
from hushgrad._torch.shards import is_dtensor
from hushgrad._torch.trees import leaves


class Replicas:
    """Averages the ranks' ordinary gradients, and checks that their weights stay the same.

    DDP's own reducer cannot serve: after a call with no backward pass, it would reduce the next private one.
    """

    def __init__(self, strategy: ParallelStrategy) -> None:
        self._strategy = strategy
        self._is_due = self._may_differ = False

    def run(self, forward: Callable[[], Any], averages: bool) -> Any:
        """Call `forward`. A backward pass from its result averages the ranks' gradients, or else is only noted."""
        output = forward()
        if self._strategy.ranks.size > 1:
            for leaf in leaves(output):
                if isinstance(leaf, Tensor) and leaf.grad_fn:
                    leaf.register_hook(self._average_at_the_end if averages else self._note)
        return output

    def check(self) -> None:
        """Raise if the ranks' weights differ. All ranks call it, before a batch's first private call."""
        ranks = self._strategy.ranks
        if not ranks.any(self._may_differ):
            return
        squared_norms = [float(weight.detach().double().square().sum()) for weight in self._replicated()]
        pairs = zip(squared_norms, ranks.total(squared_norms), strict=True)
        if ranks.any(not all(math.isclose(one * ranks.size, total, rel_tol=1e-7) for one, total in pairs)):
            raise HushgradError(
                "The ranks' weights differ after an ordinary backward pass, whose gradients were not averaged. To "
                "train on public data, call disable_hooks() and train() first, or do so before make_private."
            )
        self._may_differ = False

    def _note(self, _: Tensor) -> None:
        self._may_differ = True

    def _average_at_the_end(self, _: Tensor) -> None:
        self._is_due = True
        after_this_backward_pass(self._average)

    @torch.no_grad()
    def _average(self) -> None:
        if not self._is_due:  # each of several outputs asks for it
            return
        ranks, weights = (
            self._strategy.ranks,
            [weight for weight in self._replicated() if weight.requires_grad],
        )
        self._is_due = False
        held = ranks.total([weight.grad is not None for weight in weights])
        sparse = ranks.total([weight.grad is not None and weight.grad.is_sparse for weight in weights])
        for weight, count, sparse_count in zip(weights, held, sparse, strict=True):
            if count:
                gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad.to_dense()
                gradient = (gradient / ranks.size).contiguous()
                dist.all_reduce(gradient, group=ranks.group)
                weight.grad = gradient.to_sparse(1) if sparse_count == count else gradient

    def _replicated(self) -> Iterator[nn.Parameter]:
        """The parameters that are not sharded. FSDP2 reduces the others."""
        return (
            weight
            for weight in self._strategy.parameters(look_again=False).values()
            if not is_dtensor(weight)
        )
