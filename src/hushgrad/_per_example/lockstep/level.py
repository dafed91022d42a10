"""One level of `vmap`, with the ways into it and out of it."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import Tensor, nn

from hushgrad._core.errors import HushgradError
from hushgrad._torch import vmap


class Diverged(BaseException):
    """The examples have given Python different answers. No `except Exception` of the user's must catch it."""


class NotInLockstep(RuntimeError):
    """The code does something that cannot be done for all examples at once."""


@dataclass(eq=False)
class Lockstep:
    """A pass in progress, as the code that runs within it sees it.

    Without a `level`, one example runs alone on plain tensors.
    """

    size: int = 1
    members: Sequence[int] | None = None  # the rows that count, if not all do
    counts: bool = False  # whether its gradients are to be released
    must_finish: bool = False  # since other ranks wait in its collectives
    keeps_batch_axis: bool = False  # whether a bare `squeeze()` does
    mode: Callable[[], AbstractContextManager[Any]] = nullcontext  # is in force wherever the user's code runs
    # The user's own rules that have passed their test; None to use none.
    tested: dict[str, object] | None = None
    # Whether a mean of `cross_entropy` is over the terms that count, whatever their weights, and is 0 without any.
    counts_terms: bool = False
    model: nn.Module | None = None  # to name a module in a message

    level: int | None = None
    is_folded: bool = False  # whether a lookup in a table is being made for all examples, on plain tensors
    are_writes_watched: bool = False
    rebound: dict[Tensor, Tensor] = field(default_factory=dict)  # parameters with the data that they had

    # What has happened. The user's code may have caught the exception that told of it.
    answers: list[str] | None = None  # each row's, at the first question on which they differed
    diverged_at: str = ""
    has_drawn: bool = False  # whether torch had drawn random numbers by then
    failure: Exception | None = None
    has_exposed: bool = False  # whether Python has been given a number of the batch
    has_written: bool = False  # to a parameter
    has_custom_rule: bool = False  # whether it has met an operation for which the user has given a rule
    has_squeezed: bool = False
    has_counted: bool = False  # whether it has taken such a mean
    needs_values: bool = False  # whether the code has asked for a Python value of the batch, or a ragged size
    is_stale: bool = False  # whether it has used a tensor of an earlier pass

    on_divergence: Callable[["Lockstep"], None] = lambda _: None
    _popped: object = None

    def stacked(self, tensor: Tensor) -> Tensor:
        """[examples, *shape]: the plain tensor under a batched one, or any other repeated."""
        if not vmap.is_batched(tensor):
            return tensor.expand(self.size, *tensor.shape)
        dim = vmap.batch_dim(tensor)
        return vmap.unwrapped(tensor).movedim(dim, 0) if dim else vmap.unwrapped(tensor)

    def apart(self, stacked: Tensor) -> Tensor:
        """The batched tensor in which each example sees its own row of `stacked`."""
        assert self.level is not None
        return vmap.batched(stacked, 0, self.level)

    def __enter__(self) -> None:
        """Leave the level for the block, in which torch sees plain tensors only."""
        self._popped = vmap.pop_level()

    def __exit__(self, *_: object) -> None:
        vmap.push_level(self._popped)
        self._popped = None

    @contextmanager
    def inside(self) -> Iterator[None]:
        """From outside, as in the backward pass, go back in to run the user's code."""
        if (popped := self._popped) is None:
            yield
            return
        self.__exit__()
        try:
            with self.mode():
                yield
        finally:
            vmap.pop_level()
            self._popped = popped

    def agreed(self, tensor: Tensor) -> Tensor:
        """The value that `tensor` has for every example. Only such a value may leave for Python."""
        values = self.stacked(tensor).detach().cpu()
        rows = range(self.size) if self.members is None else self.members
        first = values[rows[0]]
        if len(rows) > 1 and self.answers is None and not (values[list(rows)] == first).all():
            answers = list(map(repr, values.tolist()))  # by which NaN equals itself
            if len({answers[row] for row in rows}) > 1:
                self.answers = answers
                self.on_divergence(self)
        if self.answers is not None and not self.must_finish:
            raise Diverged
        return first

    def refuse(self, what: str) -> NoReturn:
        self.failure = self.failure or NotInLockstep(what)
        raise self.failure

    def refuse_collective(self) -> NoReturn:
        self.failure = HushgradError(
            "The model or the loss exchanges values with other processes, which would mix their examples with this "
            "one's. Compute each loss from its example alone. step.diagnostics has the loss over all processes."
        )
        raise self.failure


class _Running(threading.local):
    """The pass that this thread is in."""

    lockstep: Lockstep | None = None


_running = _Running()


def current() -> Lockstep | None:
    """The pass that this thread is in."""
    return _running.lockstep


def in_user_code() -> Lockstep | None:
    """The pass that this thread is in, unless it has left the level."""
    lockstep = _running.lockstep
    return None if lockstep is None or lockstep._popped is not None else lockstep


def in_level() -> Lockstep | None:
    """The pass whose level is the innermost that is open."""
    lockstep = _running.lockstep
    return (
        lockstep
        if lockstep and lockstep._popped is None and lockstep.level and vmap.current_level() == lockstep.level
        else None
    )


@contextmanager
def no_pass() -> Iterator[None]:
    """For the library's own work in the midst of a pass."""
    outer, _running.lockstep = _running.lockstep, None
    try:
        yield
    finally:
        _running.lockstep = outer


@contextmanager
def running(lockstep: Lockstep, together: bool) -> Iterator[None]:
    """Within the block, `lockstep` is this thread's pass. If `together`, its level is open."""
    outer, _running.lockstep = _running.lockstep, lockstep
    if together:
        lockstep.level = vmap.open_level(lockstep.size, "different")
    try:
        yield
    finally:
        _running.lockstep = outer
        if together:
            vmap.close_level()
