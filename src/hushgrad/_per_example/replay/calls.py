"""What a recording consists of: torch calls, and the tensors that they take."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from hushgrad._torch.trees import put_together, taken_apart


@dataclass(eq=False)
class Call:
    """One call of a torch function. Without a `function`, its results are given to the replay, or end it."""

    number: int  # in the order of the calls on one batch
    name: str
    function: Callable[..., Any] | None = None
    args: Any = ()
    kwargs: Any = field(default_factory=dict)
    needs: list["Call"] = field(default_factory=list)  # those that made its tensors, or wrote to them
    has_grad: bool = True
    autocast: Mapping[str, torch.dtype | None] = field(default_factory=dict)  # by the kind of device
    results: int = 1
    has_rows: bool = False  # whether the latest replay has taken one of its other operands row by row
    refusal: str | None = None  # why it cannot be replayed
    place: str = ""  # in the user's code, for a message
    answer: Any = None  # a bool or sizes, if that is what the loop got
    losses: set["Call"] = field(default_factory=set)  # for a branch: those that the loop could choose from
    divisor: Tensor | None = None  # of a mean over the terms that count
    hook: tuple["Call", "Call"] | None = None  # the gradient that a hook was given, and the one that it gave

    @contextmanager
    def settings(self) -> Iterator[None]:
        """Autograd and autocast, as they were when it was made."""
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(self.has_grad))
            for device, dtype in self.autocast.items():
                if dtype or torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, dtype, enabled=dtype is not None))
            yield


class Value(NamedTuple):
    """A tensor that stems from the batch: one of a call's results."""

    call: Call
    position: int
    shape: torch.Size


@dataclass(frozen=True)
class Constant:
    """A tensor that the loop has from elsewhere."""

    tensor: Tensor
    is_public: bool = False  # whether it is known to hold nothing of the batch
    has_rows: bool | None = None  # for each example, where that is known


@dataclass(frozen=True)
class Entries:
    """A list or an array among the model's arguments, with an entry for each example."""

    values: Any


@dataclass(frozen=True)
class Holder:
    """An object among the model's arguments that holds tensors, as `taken_apart` gives it."""

    structure: bytes
    leaves: list[Any]


class Absent:
    """In the replay, what stands for another example's row, as in a Python loop over the rows."""


def mapped(change: Callable[[Any], Any], operands: Any, *, rebuilds: bool = False) -> Any:
    """`operands` with each leaf changed. With `rebuilds`, a `Holder` becomes its object, and lists drop `Absent`."""

    def visit(value: Any) -> Any:
        kind = type(value)
        if kind is tuple or kind is list or kind is torch.Size:
            parts = [part for part in map(visit, value) if not (rebuilds and kind is list and part is Absent)]
            return parts if kind is list else tuple(parts)
        if kind is dict:
            return {key: visit(part) for key, part in value.items()}
        if kind is slice:
            return slice(visit(value.start), visit(value.stop), visit(value.step))
        if kind is Holder:
            leaves = list(map(visit, value.leaves))
            return put_together(value.structure, leaves) if rebuilds else Holder(value.structure, leaves)
        return change(value)

    return visit(operands)


def opened(
    args: Sequence[Any], kwargs: dict[str, Any], rows: int | None = None
) -> tuple[Any, dict[str, Any]]:
    """A module's arguments, such that `mapped` finds their tensors. Sequences of `rows` values become `Entries`."""

    def visit(value: Any) -> Any:
        if isinstance(value, Tensor):
            return value
        structure, leaves = taken_apart(value)
        if not any(isinstance(leaf, Tensor) for leaf in leaves):
            is_sequence = type(value) in (list, tuple) or (isinstance(value, np.ndarray) and value.ndim)
            return Entries(value) if is_sequence and len(value) == rows else value
        if type(value) in (list, tuple):
            return type(value)(map(visit, value))
        if type(value) is dict:
            return {key: visit(part) for key, part in value.items()}
        return Holder(structure, leaves)

    return tuple(map(visit, args)), {key: visit(value) for key, value in kwargs.items()}


def leaves_of(operands: Any) -> list[Any]:
    found: list[Any] = []
    mapped(found.append, operands)
    return found


def needed_for(calls: Iterable[Call]) -> set[Call]:
    """These calls, and all that they depend on."""
    found, waiting = set[Call](), list(calls)
    while waiting:
        if (call := waiting.pop()) not in found:
            found.add(call)
            waiting += call.needs
    return found
