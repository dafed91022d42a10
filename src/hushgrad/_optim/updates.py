"""What a private step asks of whatever changes the weights."""

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TypeAlias

from torch import Tensor, nn
from torch.optim import Optimizer

from hushgrad._kernels import Noise

# For each parameter, this process's part of its clipped sum, and the noise that is still to be added to that.
PendingNoise: TypeAlias = Mapping[nn.Parameter, tuple[Tensor, Noise]]


class Update:
    """Turns clipped sums into new weights. One update may wrap another, to which it leaves what it does not do."""

    def __init__(self, inner: "Update | None" = None) -> None:
        self._inner = inner
        self.defers_noise: bool = inner is not None and inner.defers_noise

    def prepare(self, parameters: Mapping[str, nn.Parameter]) -> None:
        """Before a step, refuse if it could not be applied."""
        if self._inner:
            self._inner.prepare(parameters)

    def apply(self, pending: PendingNoise, optimizer: Optimizer | None = None) -> None:
        """Add the noise and update just these parameters, through `optimizer` if that is not the run's own."""
        if self._inner:
            self._inner.apply(pending, optimizer)

    def stash(self, pending: PendingNoise) -> PendingNoise:
        """The form in which sums may wait from one step to the next."""
        return self._inner.stash(pending) if self._inner else pending

    def flush(self) -> None:
        """Apply all that has been put off."""
        if self._inner:
            self._inner.flush()

    def recovering(self) -> AbstractContextManager[None]:
        """Return a context for one step. After an error in it, the weights hold each earlier step's update whole."""
        return nullcontext()
