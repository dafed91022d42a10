"""The shape of a padded batch's tensor."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch


class Shape(tuple[int, ...]):
    """In place of a `torch.Size`. A padded length is a value of the batch, so each size that is read is noted."""

    _ask: Callable[[Sequence[int]], None]

    def __new__(cls, sizes: torch.Size, ask: Callable[[Sequence[int]], None]) -> "Shape":
        shape = super().__new__(cls, sizes)
        shape._ask = ask
        return shape

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return torch.Size

    def __getitem__(self, index: Any) -> Any:
        dims = range(len(self))[index]
        self._ask(dims if isinstance(dims, range) else [dims])
        return torch.Size(super().__iter__())[index]

    def __iter__(self) -> Iterator[int]:
        yield from self[:]

    def __add__(self, other: Any) -> Any:
        return self[:] + tuple(other)

    def __radd__(self, other: Any) -> Any:
        return other + self[:]

    def __repr__(self) -> str:
        return repr(torch.Size(super().__iter__()))

    def __reduce_ex__(self, protocol: object) -> Any:
        return torch.Size, (tuple(self),)

    def numel(self) -> int:
        return self[:].numel()  # type: ignore[no-any-return]
