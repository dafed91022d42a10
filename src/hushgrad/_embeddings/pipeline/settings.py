"""`SemiSync`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from hushgrad._core.errors import SettingError, check_count

Lookups: TypeAlias = Mapping[Any, Callable[[Any], Any]]


@dataclass(frozen=True)
class SemiSync:
    """Run the tables one update behind, so that their work can go on beside the dense layers'.

    Batches count from 0, and those up to `start_batch` see every earlier update. After that, the lookups of
    batch i see the updates of batches 0..i−2. So do its dense layers with `stash_gradients`; without, which
    saves a copy of their gradients, they see 0..i−1.

    `lookups` maps each table module to a function from a batch to that module's input: the ids, or a tuple
    that starts with them.
    """

    lookups: Lookups
    start_batch: int = 0
    stash_gradients: bool = True

    def __post_init__(self) -> None:
        if not (
            isinstance(self.lookups, Mapping) and self.lookups and all(map(callable, self.lookups.values()))
        ):
            raise SettingError(
                "lookups is empty or of the wrong kind. Give a dict from each table module to a function that "
                "takes a batch and returns that module's input."
            )
        check_count("start_batch", self.start_batch, low=0)
        if not isinstance(self.stash_gradients, bool):
            raise SettingError(f"stash_gradients is {self.stash_gradients!r}. Give True or False.")
