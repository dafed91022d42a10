"""What a pass needs of the model's layout, and of the user's loss."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor, nn

from hushgrad._errors import HushgradError
from hushgrad._grads.causes import Cause
from hushgrad._grads.recording.intercept import Track
from hushgrad._grads.records.held import HeldSums


class Votes(Protocol):
    """How the processes keep to one path. Each call raises if another process has raised."""

    size: int

    @property
    def is_severed(self) -> bool: ...
    def together(self) -> AbstractContextManager[None]: ...
    def raise_if_peer_failed(self) -> None: ...
    def any(self, condition: bool) -> bool: ...
    def first(self, message: str | None) -> str | None: ...
    def first_cause(self, cause: Cause | None) -> Cause | None: ...


class Scatterer(Protocol):
    """Turns whole sums into shards during a backward pass. All processes call it at the same places."""

    def advance(self, sums: HeldSums) -> None: ...
    def finish(self, sums: HeldSums) -> None: ...


class ModelLayout(Protocol):
    """Where the model lives. Every process runs the same passes, in the same order."""

    module: nn.Module
    served_tables: set[str]

    @property
    def ranks(self) -> Votes: ...
    @property
    def peers(self) -> Votes: ...
    @property
    def is_sharded(self) -> bool: ...
    @property
    def device(self) -> torch.device: ...
    @property
    def modules(self) -> Mapping[str, nn.Module]: ...
    def parameters(self, *, look_again: bool = True) -> dict[str, nn.Parameter]: ...

    def is_under_fsdp(self, name: str, parameter: Tensor) -> bool: ...

    def scatterer(self) -> Scatterer | None: ...

    def between_blocks(self, call: Callable[[], None]) -> AbstractContextManager[None]:
        """For one pass, make `call` whenever the backward pass comes to a block that FSDP2 gathers."""

    def obstacle_to_compiling(self) -> str | None: ...

    def unwrapped(self) -> AbstractContextManager[None]:
        """For one pass, a wrapper around the model does nothing but call it."""

    def exposing(self, track: Track) -> AbstractContextManager[None]:
        """For the length of one pass, hand each parameter to `track` before the model uses it."""


def one_loss_each(result: object, batch: int) -> Tensor:
    if not isinstance(result, Tensor) or not result.is_floating_point():
        kind = f"a {result.dtype} tensor" if isinstance(result, Tensor) else f"a {type(result).__name__}"
        raise HushgradError(
            f"loss_fn returned {kind}. Return a floating-point tensor with one loss per example."
        )
    if result.numel() != batch or (batch > 1 and result.shape[0] != batch):
        remedy = (
            'Use reduction="none", and compute the loss from the logits instead of passing labels= to the model'
            if result.numel() == 1
            else "Reduce each example's own tokens or outputs to one number"
        )
        raise HushgradError(
            f"loss_fn returned shape {list(result.shape)} for a batch of {batch}, but clipping needs one loss "
            f"per example, shape [{batch}]. {remedy}; hushgrad.losses does so for token labels."
        )
    if batch > 1 and not result.requires_grad:
        raise HushgradError(
            "The loss does not depend on any trainable parameter. Compute it from the model's output, "
            "without detach() or torch.no_grad()."
        )
    return result.reshape(batch)
