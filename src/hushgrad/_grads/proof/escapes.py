"""Data that leaves torch, as a Python number, a list, an array or a size. It cannot be followed from there."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from hushgrad._grads.proof.conditions import Condition
from hushgrad._torch_private import is_in_backward

_LIBRARIES = (
    f"{Path(torch.__file__).parent}/",
    f"{Path(__file__).parents[2]}/",
    contextlib.__file__,
    "<eval_with_key>",
)
# What a float and a whole number are changed to, the mildest first. The first keeps an index in range, and the last
# ones pass any threshold.
_CHANGES: list[tuple[Callable[[Any], Any], Callable[[Any], Any]]] = [
    (lambda v: v * 1.37 + 0.61, lambda v: abs(v - 1)),
    (lambda v: v * 0, lambda v: v * 0),
    (lambda v: v * 0 + 1e30, lambda v: v + 1),
    (lambda v: v * 0 - 1e30, lambda v: v * 0 - 4096),
    (lambda v: v * torch.nan, lambda v: v * 64 + 4096),
]
# In one more, only an array's first element gets the mildest change, which moves counts and ranks.
CHANGES = len(_CHANGES) + 1
INCREASES = 2, 4
# A line may run many times in a pass, as in a loop over tasks. So many of its rounds are told apart.
_ROUNDS = 3
# Set while an operator is followed after its time, to the user's line that called it.
EARLIER_PLACE: ContextVar[tuple[str, int] | None] = ContextVar("earlier_place", default=None)


class Escape(NamedTuple):
    """A place where data leaves torch."""

    place: tuple[Hashable, int]  # the user's line, and its round
    where: str  # for a message: the call, and the user's line
    kind: Literal["number", "branch", "rows"]  # "rows" is `nonzero` of a mask that all the examples share
    answer: bool | None = None  # of a branch
    neutral: bool | None = None  # the answer of a `Condition` that cannot mix
    is_backward: bool = False
    form: Literal["scalar", "array", "maximum"] = "scalar"  # of a number; the last is of whole numbers

    @property
    def is_neutral(self) -> bool:
        return self.neutral is not None and self.answer == self.neutral


@dataclass
class Escapes:
    """Those of one pass. In a trial, it hands Python other values than the true ones."""

    changed: Mapping[Hashable, int] = field(
        default_factory=dict
    )  # numbers, each with the index of its change
    forced: Mapping[Hashable, bool] = field(
        default_factory=dict
    )  # branches, and whether they get the neutral answer
    fills: bool = (
        False  # whether the masks of forced branches are first filled so that the neutral answer is true
    )
    found: dict[Escape, None] = field(default_factory=dict)
    has_changed: bool = False  # whether a number came out differently
    has_filled: bool = False
    was_reached: bool = False  # whether a forced branch was
    was_caused: bool = False  # whether a forced branch's true answer was not the neutral one
    is_last_forced: bool = False  # whether no other escape has come since a forced one
    _is_ignoring: bool = False
    _rounds: Counter[Hashable] = field(default_factory=Counter)

    @property
    def count(self) -> int:
        return self._rounds.total()

    @contextlib.contextmanager
    def ignored(self) -> Iterator[None]:
        """For a call that is known to use the values that it reads for nothing but checks or text."""
        before, self._is_ignoring = self._is_ignoring, True
        try:
            yield
        finally:
            self._is_ignoring = before

    def number(self, name: str, value: Any, is_maximum: bool = False) -> Any:
        """What Python gets for `value`: a number, or a tensor that is about to be converted."""
        form = "maximum" if is_maximum else "array" if isinstance(value, Tensor) else "scalar"
        if (given := self.changed.get(self._note(name, "number", form=form))) is None:
            return value
        of_float, of_whole = _CHANGES[index := given % len(_CHANGES)]
        if not isinstance(value, Tensor):
            new = (of_whole if isinstance(value, int) else of_float)(value)
        elif value.dtype == torch.bool:
            new = torch.full_like(value, index > 1) if index else ~value
        else:
            new = (
                of_float(value)
                if value.is_floating_point()
                else of_whole(value if value.dtype.is_signed else value.long())
            ).to(value.dtype)
        if given > index and isinstance(value, Tensor):
            new = new.where(torch.arange(value.numel(), device=value.device).view(value.shape) == 0, value)
        self.has_changed |= bool(torch.as_tensor(new != value).any())
        return new

    def branch(self, answer: bool, condition: Condition | None) -> bool:
        """The answer that Python gets. Where there is no `condition`, the true answer counts as the neutral one."""
        neutral = None if condition is None else condition.neutral
        if (is_neutral := self.forced.get(self._note("bool", "branch", answer, neutral))) is None:
            return answer
        self.was_caused |= answer != neutral
        self._fill(condition)
        return is_neutral == (answer if neutral is None else neutral)

    def rows(self, mask: Tensor, condition: Condition) -> Tensor:
        """The mask that `nonzero` gets."""
        if (is_neutral := self.forced.get(self._note("nonzero", "rows", neutral=condition.neutral))) is None:
            return mask
        self.was_caused = True
        self._fill(condition)
        return torch.full_like(mask, is_neutral == condition.neutral)

    def _fill(self, condition: Condition | None) -> None:
        for mask, value in condition.fills if condition and self.fills else ():
            mask.fill_(value)
            self.has_filled = True

    def _note(
        self,
        name: str,
        kind: Any,
        answer: bool | None = None,
        neutral: bool | None = None,
        form: Any = "scalar",
    ) -> Hashable:
        if self._is_ignoring:
            return None
        line = users_place()
        place = line, min(self._rounds[line], _ROUNDS - 1) if kind != "number" else 0
        self._rounds[line] += 1
        self.is_last_forced = place in self.forced
        self.was_reached |= self.is_last_forced
        self.found[Escape(place, located(name.strip("_")), kind, answer, neutral, is_in_backward(), form)] = (
            None
        )
        return place


def users_frame() -> FrameType:
    """The innermost one outside torch and hushgrad."""
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return frame


def users_place() -> tuple[str, int]:
    if place := EARLIER_PLACE.get():
        return place
    frame = users_frame()
    return frame.f_code.co_filename, frame.f_lineno


def located(name: str) -> str:
    file, line = users_place()
    return f"{name} ({Path(file).name}, line {line})"
