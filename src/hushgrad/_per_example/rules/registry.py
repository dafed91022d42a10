"""The tables that the rules fill."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

Operation = Callable[..., Any]
_Function = TypeVar("_Function", bound=Operation)

# A rule takes a `OperatorContext` and the operation's arguments. It runs the operation on the tracked tensors'
# plain values and taps the result, or raises `Unsupported` before it has changed anything.
RULES: dict[Operation, Operation] = {}
# A composite is rewritten in terms of other operations, which are intercepted in their turn.
# It may return NotImplemented.
COMPOSITES: dict[Operation, Operation] = {}


def rule(*operations: Operation) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        RULES.update(dict.fromkeys(operations, function))
        return function

    return register


def spellings(*names: str) -> list[Operation]:
    """The functions and the tensor methods of these names."""
    return [getattr(home, name) for name in names for home in (torch, Tensor) if hasattr(home, name)]
