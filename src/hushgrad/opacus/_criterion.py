"""The criterion that the ghost modes return."""

from collections.abc import Callable, Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

from hushgrad._core.errors import SettingError


class Criterion:
    """The program's criterion, reduced as `loss_reduction` says."""

    def __init__(self, criterion: Callable[..., Tensor], loss_reduction: str) -> None:
        self.criterion: Any = criterion.criterion if isinstance(criterion, Criterion) else criterion
        self.loss_reduction = loss_reduction
        if not callable(criterion):
            raise SettingError(f"criterion is {criterion!r}. Give a loss, such as nn.CrossEntropyLoss().")
        if (reduction := getattr(self.criterion, "reduction", loss_reduction)) != loss_reduction:
            raise SettingError(
                f"criterion has reduction={reduction!r}, but loss_reduction is {loss_reduction!r}. Give both the same."
            )

    def __call__(self, *args: Any, shape: Sequence[int] | None = None, **kwargs: Any) -> Tensor:
        """Return the reduced loss. `shape` is not needed: each example's terms are computed from that example alone."""
        if isinstance(self.criterion, nn.CrossEntropyLoss | nn.NLLLoss):
            return self.criterion(*args, **kwargs)  # type: ignore[no-any-return]
        self.criterion.reduction = "none"
        try:
            terms: Tensor = self.criterion(*args, **kwargs)
        finally:
            self.criterion.reduction = self.loss_reduction
        if self.loss_reduction == "sum":
            return terms.sum()
        target = kwargs.get("target", args[1] if len(args) > 1 else None)
        ignored = getattr(self.criterion, "ignore_index", None)
        if ignored is None or not isinstance(target, Tensor) or target.is_floating_point() or not terms.dim():
            return terms.mean()
        # As one of torch's means over the terms that count, which the replay takes for each example.
        return F.nll_loss(-terms.reshape(-1, 1), (target.flatten() == ignored).long(), ignore_index=1)
