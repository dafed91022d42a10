"""The tables that the rules fill."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from hushgrad._per_example.rules.stacking import Stacking, by_features

Operation = Callable[..., Any]
_Function = TypeVar("_Function", bound=Operation)

# A rule takes an `OperatorContext` and the operation's arguments. It runs the operation on the tracked tensors'
# plain values and hooks the result, or raises `Unsupported` before it has changed anything.
RULES: dict[Operation, Operation] = {}
STACKINGS: dict[Operation, Stacking] = {}
# A composite is rewritten in terms of other operations, which are intercepted in their turn.
# It may return NotImplemented.
COMPOSITES: dict[Operation, Operation] = {}


def rule(*operations: Operation, stacking: Stacking | None = by_features) -> Callable[[_Function], _Function]:
    """Register the rule for `operations`. Without a `stacking`, only a shim reaches it."""

    def register(function: _Function) -> _Function:
        RULES.update(dict.fromkeys(operations, function))
        if stacking:
            STACKINGS.update(dict.fromkeys(operations, stacking))
        return function

    return register


def spellings(*names: str) -> list[Operation]:
    """The functions and the tensor methods of these names."""
    return [getattr(home, name) for name in names for home in (torch, Tensor) if hasattr(home, name)]
