"""What a pass needs to know of how the model is spread over processes."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Protocol

import torch
from torch import Tensor, nn

from hushgrad._per_example.causes import Cause
from hushgrad._per_example.factors.held import HeldSums

# Takes a parameter's name, the parameter, and whether FSDP2 has gathered it.
Track = Callable[[str, nn.Parameter, bool], None]


class Collectives(Protocol):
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


class Strategy(Protocol):
    """Where the model lives. Every process runs the same passes, in the same order."""

    module: nn.Module
    prefetched_tables: set[str]

    @property
    def ranks(self) -> Collectives: ...
    @property
    def peers(self) -> Collectives: ...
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
