"""What a recorded call's other operands are for one example alone.

A number may be the batch's size, and a tensor may have a row for each example. Where that is in doubt there are
several readings, and the comparison with the loop decides among them. Each gives a function of one example.
"""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeAlias, TypeVar

import torch
from torch import Tensor

from hushgrad._per_example.replay.calls import Call, Constant, leaves_of
from hushgrad._per_example.replay.public import PublicValues
from hushgrad._per_example.replay.rows import Placement

Option: TypeAlias = tuple[Hashable, Hashable]  # an operand, and the name of one way to read it
_T = TypeVar("_T")
AS_WRITTEN = "as written"
_MOST_READINGS = 48

_RESHAPES = frozenset({"view", "reshape", "_unsafe_view", "unflatten"})
_TAKE_SIZES = _RESHAPES | {
    *("expand", "broadcast_to", "repeat", "tile", "narrow", "split", "__getitem__", "__setitem__", "slice"),
    *("new_zeros", "new_ones", "new_full", "new_empty"),
}
SCALINGS = frozenset(
    {"div", "div_", "mul", "mul_", "true_divide", "__rdiv__", "__rtruediv__", "model", "module"}
)
# Their whole numbers are dimensions or shapes, and move no value.
_STRUCTURAL = _RESHAPES | {
    *("flatten", "squeeze", "unsqueeze", "transpose", "permute", "movedim", "cat", "stack", "gather"),
    *("sum", "mean", "max", "min", "amax", "argmax", "softmax", "log_softmax", "to", "cuda"),
}
_STRUCTURAL_KEYWORDS = frozenset({"dim", "_stacklevel"})
_SETTINGS = (bool, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)


class Reading:
    """Takes each operand's first option that is not `ruled_out`, and notes those that had an alternative."""

    def __init__(self, ruled_out: frozenset[Option] = frozenset()) -> None:
        self.ruled_out = ruled_out
        self.doubts: dict[Option, None] = {}

    def choose(self, operand: Hashable, options: Mapping[Hashable, _T]) -> _T:
        names = [name for name in options if (operand, name) not in self.ruled_out] or list(options)
        if len(names) > 1:
            self.doubts[operand, names[0]] = None
        return options[names[0]]


def readings() -> Iterator[Reading]:
    """The likeliest first. The later ones follow from the doubts that the earlier have met."""
    waiting = [frozenset[Option]()]
    for count, ruled_out in enumerate(waiting):
        if count == _MOST_READINGS:
            return
        yield (reading := Reading(ruled_out))
        others = [ruled_out | {doubt} for doubt in reading.doubts] + [ruled_out.union(reading.doubts)]
        waiting += [other for other in dict.fromkeys(others) if other not in waiting]


class Sizes:
    """Those that the loop has read off its batch of `size`, with what an example alone has in their place."""

    def __init__(self, size: int, dim: int) -> None:
        self._size, self._dim = size, dim
        self._of_rows: dict[int, int] = {}  # that grow with the number of examples
        self._own: dict[float, dict[Hashable, int]] = {}  # the others, such as a padded length

    @property
    def knows_batch_size(self) -> bool:
        return bool(self._of_rows)

    def note(self, question: Call, answers: tuple[int, ...]) -> bool:
        """Return whether the loop has learnt nothing but the number of examples."""
        is_harmless = True
        for position, (written, alone) in enumerate(zip(question.answer, answers, strict=True)):
            if written == alone * self._size != alone:
                self._of_rows[written] = alone
            elif written != alone:
                self._own.setdefault(written, {})[question.number, position], is_harmless = alone, False
        return is_harmless

    def options(self, call: Call, number: float, position: int) -> dict[Hashable, Any]:
        """For a call's number at this `position` among them, the likeliest first. It may also be left as written."""
        if call.name not in _TAKE_SIZES and call.name not in SCALINGS:
            return {}
        kind, readings = type(number), self._own.get(number, {})
        options: dict[Hashable, Any] = {name: kind(alone) for name, alone in readings.items()}
        if self._of_rows and number > 0 and (number % self._size == 0 or number == 1 / self._size):
            each = number / self._size if number >= 1 else 1
            if not (options or self._is_likely(call, number, position)):
                options[AS_WRITTEN] = number
            options["rows"] = kind(next(iter(self._own.get(each, {}).values()), each))
        if self._own and position == 0 and number > 1 and call.name in ("view", "reshape"):
            options["the rest"] = -1
        return options

    def _is_likely(self, call: Call, number: float, position: int) -> bool:
        """Whether a multiple of the batch's size stands where one usually does."""
        if call.name in SCALINGS:
            return number in self._of_rows or number < 1
        if call.name in ("__getitem__", "__setitem__"):
            index = call.args[1] if type(call.args[1]) is tuple else (call.args[1],)
            return len(index) > self._dim and number in leaves_of(index[self._dim])
        return position == 0 or (position == self._dim and number == self._size)


def row_placements(shape: torch.Size, size: int, dim: int) -> dict[Hashable, Placement]:
    """The ways in which a tensor from elsewhere could have rows for each example, which are usually along `dim`."""
    if size == 1:
        return {}
    dims = sorted(range(len(shape)), key=lambda axis: axis != dim)
    found = [Placement(axis) for axis in dims if shape[axis] == size]
    if len(shape) > dim and shape[dim] > size and shape[dim] % size == 0:
        found += [Placement(None), Placement(dim, None), Placement(dim)]
    return {AS_WRITTEN if placement.dim is None else placement: placement for placement in found}


def counts_rows(tensor: Tensor, size: int) -> bool:
    """Whether it is `arange(size)`, as an index of the rows."""
    if (
        tensor.dtype != torch.int64
        or not tensor.dim()
        or size < 2
        or not tensor.numel() == len(tensor) == size
    ):
        return False
    return torch.equal(tensor.flatten(), torch.arange(size, device=tensor.device))


def is_identity(call: Call) -> bool:
    """Whether it leaves a loss as it is, as a framework's division by one does."""
    number = next((operand for operand in call.args[1:2] if type(operand) in (int, float)), None)
    return call.name == "clone" or (number, call.name.rstrip("_")) in ((1, "div"), (1, "mul"), (0, "add"))


def is_known(call: Call, keyword: str | None, operand: Any, public: PublicValues) -> bool:
    """Whether an operand cannot have been computed from a value that has left for Python."""
    if isinstance(operand, Constant):
        return operand.is_public
    if isinstance(operand, _SETTINGS) or operand in public or (not keyword and is_identity(call)):
        return True
    if type(operand) is int and (call.name in _STRUCTURAL or keyword in _STRUCTURAL_KEYWORDS):
        return True
    if type(operand) is int and (keyword == "ignore_index" or call.name in ("__getitem__", "expand")):
        return operand in public.ignored_labels if keyword else abs(operand) <= 1
    return type(operand) in (int, float) and _defaults(call.function).get(keyword) == operand


@functools.cache
def _defaults(function: Callable[..., Any] | None) -> dict[str | None, Any]:
    if not inspect.isfunction(function):
        return {}
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}
