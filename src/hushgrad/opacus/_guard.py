"""Keeps the original optimizer from taking any step but the private one."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any
from weakref import WeakSet

from torch.optim import Optimizer

from hushgrad._core.errors import HushgradError
from hushgrad._optim import PendingNoise, Update

# The optimizers that are taking a private step now. One may serve several sessions, and has the guard of each.
_UPDATING: WeakSet[Optimizer] = WeakSet()


class GuardedUpdate(Update):
    """Lets `inner` past the optimizer's guard. Where the loss is a sum, the gradient is not divided."""

    def __init__(self, inner: Update, optimizer: Optimizer, reduction: str) -> None:
        super().__init__(inner)
        self._optimizer, self._reduction = optimizer, reduction

    def apply(self, pending: PendingNoise, optimizer: Optimizer | None = None) -> None:
        if self._reduction == "sum":
            pending = {p: (total, replace(noise, divisor=1.0)) for p, (total, noise) in pending.items()}
        _UPDATING.add(self._optimizer)
        try:
            super().apply(pending)
        finally:
            _UPDATING.discard(self._optimizer)


def guard_optimizer(optimizer: Optimizer, in_use: Callable[[], bool]) -> None:
    """While its session is `in_use`, the optimizer takes private steps only."""

    def guard(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        if optimizer not in _UPDATING and in_use():
            raise HushgradError(
                "step() was called on the original optimizer, which neither clips nor adds noise. Call it on "
                "the optimizer that make_private returned. To train on public data, call disable_hooks() first."
            )

    optimizer.register_step_pre_hook(guard)
