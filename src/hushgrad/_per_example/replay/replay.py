"""Recorded calls, run again on each example's own batch of one: in lockstep, or else one example at a time.

A value that has left for Python cannot be followed. So from then on, no operand of unknown origin is accepted.
"""

import itertools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from hushgrad._core.errors import HushgradError
from hushgrad._per_example.lockstep import shims
from hushgrad._per_example.lockstep.level import Diverged, Lockstep, running
from hushgrad._per_example.lockstep.stack import Stack
from hushgrad._per_example.lockstep.tracking import REPLACED
from hushgrad._per_example.replay import operands
from hushgrad._per_example.replay.calls import (
    Absent,
    Call,
    Constant,
    Entries,
    Value,
    leaves_of,
    mapped,
    needed_for,
)
from hushgrad._per_example.replay.collated import Collated
from hushgrad._per_example.replay.operands import AS_WRITTEN, Reading, Sizes
from hushgrad._per_example.replay.recording import Recording
from hushgrad._per_example.replay.rows import Piece, Placement, Rows, gathered, taken
from hushgrad._torch.devices import is_out_of_memory
from hushgrad._torch.vmap import is_batched

_T = TypeVar("_T")
_AFTER_EXIT = (
    "{exit.name}{exit.place} hands a value of the batch to Python, and {name} then takes {operand} that may have been "
    "computed from it. If the value is for a log, move that line after the batch's last backward(). If not, keep it "
    "in a tensor, or compute it within the model or the dataset"
)
_BRANCHES = (
    "the loop branches{branch.place} on a value that differs among the examples. If that is for a log, move it after "
    "the batch's last backward(). If not, drop the branch, and use a mask or torch.where"
)


class Refused(HushgradError):
    """A replay cannot stand for the loop. `reason` completes "..., because"."""

    def __init__(self, reason: str) -> None:
        super().__init__(f"The batch cannot be trained on, because {reason}.")


class Failure(NamedTuple):
    """In place of the results of a call that has failed."""

    error: Exception


@dataclass(frozen=True)
class Source:
    """What a replay starts from."""

    recording: Recording
    collated: Collated
    size: int
    dim: int  # along which the model takes its rows
    batch: Call  # whose results are the batch's tensors
    outputs: dict[Call, list[Sequence[Piece] | Failure]]  # of the model's calls


def replayed(
    source: Source,
    end: Call,
    stack: Stack,
    reading: Reading,
    finish: Callable[["Replay", Any], _T],
    is_as_batch: bool = False,
) -> list[_T]:
    """What `finish` makes of the operands of `end`: once for all examples of the stack, or once for each."""
    if len(stack) > 1:
        try:
            return [Replay(source, stack, reading, True, is_as_batch).run(end, finish)]
        except (Exception, Diverged) as error:
            if isinstance(error, HushgradError) or is_out_of_memory(error):
                raise
    return [
        Replay(source, stack.select([row]), reading, False, is_as_batch).run(end, finish)
        for row in range(len(stack))
    ]


class Replay:
    """One run, whose stack's indices are the examples' rows in the batch."""

    def __init__(
        self, source: Source, stack: Stack, reading: Reading, is_together: bool, is_as_batch: bool
    ) -> None:
        self._source, self._stack, self._reading, self._is_together = source, stack, reading, is_together
        self.rows: Rows = stack.indices
        self.lockstep = Lockstep(len(stack), mode=partial(shims.Rewriting, False), counts_terms=True)
        self.leaves: dict[tuple[Call, int], Tensor] = {}  # the model's outputs that have a gradient, stacked
        self.entries: dict[
            int, list[Any]
        ] = {}  # each example's part of a `Entries`, by the id of its stand-in
        # The share that each example has in a mean over the batch's terms, and whether to weight it so.
        self.shares: list[Tensor] = []
        self.is_as_batch = is_as_batch
        self.factors: dict[
            Hashable, float
        ] = {}  # the numbers that scale a tensor once the batch's size has been read
        self._results: dict[Call, Any] = {}
        self._sizes, self._exit = Sizes(source.size, source.dim), source.recording.exit

    def run(self, end: Call, finish: Callable[["Replay", Any], _T]) -> _T:
        lockstep = self.lockstep
        with _silenced(), shims.installed(), running(lockstep, self._is_together), torch.enable_grad():
            self._patched = {original: patched for patched, original in REPLACED.items()}
            try:
                with lockstep.mode() if self._is_together else nullcontext():
                    result = self.operands_of(end)
                with self._outside():
                    return finish(self, result)
            finally:
                self._results.clear()

    def operands_of(self, end: Call) -> Any:
        """Run the calls that `end` needs, and ask the questions whose answers may have shaped them."""
        needed = needed_for([end])
        changes = (
            call for call in needed if not (call.name in ("backward", "hook") or operands.is_identity(call))
        )
        last = max((call.number for call in changes), default=0)
        last_doubt = max((call.number for call in needed if self._has_other_operands(call)), default=0)

        def matters(question: Call) -> bool:
            if type(question.answer) is not bool:
                return question.number < last_doubt
            if question.number < last or question.number > end.number:
                return question.number < last
            # After the loss is complete, a look at the model's results is for a log, unless there are losses to choose.
            is_about_results = any(call in self._source.outputs for call in needed_for([question]))
            return not (is_about_results and needed >= question.losses)

        questions = list(filter(matters, self._source.recording.questions))
        for call in sorted(needed_for(questions) | needed, key=lambda call: call.number):
            if call is not end and call not in self._results:
                self._results[call] = self._attempt(call, call in needed)
        for question in questions:
            if type(question.answer) is bool and self._results[question] not in (question.answer, Absent):
                raise Refused(_BRANCHES.format(branch=question))
        if end.refusal:
            raise Refused(end.refusal)
        return self._operands(end)

    def _has_other_operands(self, call: Call) -> bool:
        """Whether it takes a number or a tensor that is neither the batch's nor a plain setting."""
        named = ((keyword, leaf) for keyword, given in call.kwargs.items() for leaf in leaves_of(given))
        if call.name == "module" or any(
            type(leaf) in (int, float, Constant) for leaf in leaves_of(call.args)
        ):
            return True
        return not all(
            isinstance(leaf, Value) or (self._is_known(call, keyword, leaf) and type(leaf) is not Constant)
            for keyword, leaf in named
        )

    def _is_known(self, call: Call, keyword: str | None, operand: Any) -> bool:
        return operands.is_known(call, keyword, operand, self._source.recording.public)

    def _attempt(self, call: Call, is_needed: bool) -> Any:
        """A call that only leads to a question may fail, as metrics do on one example."""
        try:
            result = self._result(call)
        except Exception as error:
            if (is_needed or self._is_together) and not isinstance(error, HushgradError):
                if self._is_together or is_out_of_memory(error):
                    raise
                raise Refused(
                    f"{call.name} fails on one example alone ({str(error).splitlines()[0]}). Treat all rows alike, "
                    "and let each depend on its own example alone"
                ) from error
            if is_needed:
                raise
            result = Failure(error)
        is_size = type(call.answer) is tuple and result is not Absent
        if is_size and (isinstance(result, Failure) or not self._sizes.note(call, result)):
            self._exit = min(self._exit or call, call, key=lambda exit: exit.number)
        return result

    def _result(self, call: Call) -> Any:
        if call.refusal:
            raise Refused(call.refusal)
        if call.function is None:
            return self._batch() if call is self._source.batch else {}
        if call.name == "register_hook":
            return self._register_hook(call)
        args, kwargs = self._operands(call)
        if any(leaf is Absent for leaf in leaves_of((args, kwargs))) or _takes_another_row(call, args):
            return _without_absent(call, args)
        function: Any = self._patched.get(call.function, call.function)
        if (
            call.function is torch.ops.aten.detach.default
        ):  # TorchScript takes the gradient round it by itself
            function = self._reading.choose(
                (call.number, None), {"alias": torch.ops.aten.alias, AS_WRITTEN: function}
            )
        with call.settings():
            result = function(*args, **kwargs)
            if call.divisor is not None:
                terms = (args[1] != kwargs["ignore_index"]).sum()
                share = terms * self._source.size / call.divisor.to(result)
                result = result * share if self.is_as_batch else result
                with self._outside():
                    self.shares.append(self.lockstep.stacked(share))
        if call.answer is not None:
            return result
        results = (
            [part for part in result if part is not None] if isinstance(result, tuple | list) else [result]
        )
        if call.results not in (0, len(results), len(results) * self._source.size):
            raise Refused(
                f"{call.name} gives as many parts as the batch's longest example has. Do that within the model"
            )
        return results

    def _register_hook(self, call: Call) -> None:
        def hook(gradient: Tensor) -> Any:
            self._results[given] = [gradient]
            return self.operands_of(changed)[0][0]

        if call.hook:
            given, changed = call.hook
            self._operands(call)[0][0].register_hook(hook)

    def _batch(self) -> list[Any]:
        stack, host = self._stack, torch.device("cpu")
        values = stack.together(self.lockstep, host) if self._is_together else stack.alone(0, host)
        return [Absent if column is None else values[column] for column in self._source.collated.columns]

    def _operands(self, call: Call) -> tuple[Any, dict[str, Any]]:
        count, call.has_rows = itertools.count(), False

        def resolved(keyword: str | None, operand: Any) -> Any:
            return (
                self._value(operand)
                if isinstance(operand, Value)
                else self._other(call, keyword, operand, count)
            )

        args = mapped(partial(resolved, None), call.args, rebuilds=True)
        return args, {
            key: mapped(partial(resolved, key), given, rebuilds=True) for key, given in call.kwargs.items()
        }

    def _value(self, value: Value) -> Any:
        results, place = self._results[value.call], (value.call, value.position)
        if value.call in self._source.outputs and value.position not in results:
            pieces = self._source.outputs[value.call][value.position]
            if isinstance(pieces, Failure):
                raise pieces.error
            with self._outside(), torch.enable_grad():
                stacked = gathered(pieces, self.rows).detach()
                if value.call.has_grad and stacked.is_floating_point():
                    self.leaves[place] = stacked.requires_grad_()
                results[value.position] = self._own(
                    stacked.clone() if self._source.recording.has_writes else stacked
                )
        if isinstance(results, Failure):
            raise results.error
        is_there = results is not Absent and (isinstance(results, dict) or value.position < len(results))
        return results[value.position] if is_there else Absent

    def _own(self, stacked: Tensor) -> Tensor:
        return self.lockstep.apart(stacked) if self._is_together else stacked[0]

    def _other(self, call: Call, keyword: str | None, operand: Any, count: "itertools.count[int]") -> Any:
        """What an operand that does not stem from the batch is for one example."""
        is_number, size = type(operand) in (int, float), self._source.size
        position = next(count) if is_number or isinstance(operand, Constant) else 0
        options: dict[Hashable, Any] = {}
        if is_number:
            options = self._sizes.options(call, operand, position)
        elif isinstance(operand, Constant) and operands.counts_rows(operand.tensor, size):
            options = {"row numbers": operand.tensor[:1].clone()}
        has_left = self._exit is not None and self._exit.number < call.number and size > 1
        if has_left and not self._is_known(call, keyword, operand):
            options.pop(AS_WRITTEN, None)
            if not options:
                kind = (
                    "a tensor"
                    if isinstance(operand, Constant)
                    else f"the {type(operand).__name__} {operand!r:.40}"
                )
                raise Refused(_AFTER_EXIT.format(exit=self._exit, name=call.name, operand=kind))
        elif isinstance(operand, Constant):
            options |= self._placements(call, operand)
        else:
            options.setdefault(AS_WRITTEN, operand)
        chosen = self._reading.choose((call.number, position), options)
        if is_number and chosen and call.name in operands.SCALINGS and self._sizes.knows_batch_size:
            self.factors[call.name, call.number, position] = chosen
        call.has_rows |= isinstance(operand, Entries) or (
            isinstance(chosen, Placement) and chosen.dim is not None
        )
        if isinstance(chosen, Placement):
            return self._rows_of(operand, chosen)
        return self._entries_of(operand.values) if isinstance(operand, Entries) else chosen

    def _placements(self, call: Call, constant: Constant) -> Mapping[Hashable, Placement]:
        source, whole = self._source, dict[Hashable, Placement]({AS_WRITTEN: Placement(None)})
        if constant.has_rows is False:
            return whole
        by_row = operands.row_placements(constant.tensor.shape, source.size, source.dim)
        if source.collated.holds_values and not constant.is_public:
            # It may be a tokenizer's output, of which no example must see more than its own rows.
            is_sure = call.name == "model" or next(iter(by_row.values()), None) == Placement(source.dim)
            return (
                {key: placement for key, placement in by_row.items() if placement.dim is not None}
                if by_row and is_sure
                else by_row | whole
            )
        # A loop that has not read the batch's size has hardly made a row for each example.
        may_have_rows = constant.has_rows or (self._sizes.knows_batch_size and not constant.is_public)
        return by_row | whole if may_have_rows else whole | by_row

    def _rows_of(self, constant: Constant, placement: Placement) -> Tensor:
        if placement.dim is None:  # what one example writes, the next must not read
            is_at_risk = self._source.recording.has_writes and not self._is_together
            return constant.tensor.clone() if is_at_risk else constant.tensor
        with self._outside():
            return self._own(taken(placement.split(constant.tensor, self._source.size), self.rows).clone())

    def _entries_of(self, entries: Any) -> Any:
        each = [entries[row : row + 1] for row in self.rows.tolist()]
        if not self._is_together:
            return each[0]
        stand_in = each.copy  # which `taken_apart` leaves whole
        self.entries[id(stand_in)] = each
        return stand_in

    def _outside(self) -> AbstractContextManager[None]:
        return self.lockstep if self._is_together else nullcontext()

    def is_shared(self, tensor: Tensor) -> bool:
        return self._is_together and not is_batched(tensor)


@contextmanager
def _silenced() -> Iterator[None]:
    """The loop has had its warnings. Filters are left alone, as a change to them would show those again."""
    show, warnings.showwarning = warnings.showwarning, lambda *_, **__: None
    try:
        yield
    finally:
        warnings.showwarning = show


def _takes_another_row(call: Call, args: Sequence[Any]) -> bool:
    if call.name != "__getitem__" or not isinstance(call.args[0], Value):
        return False
    row = args[1][0] if type(args[1]) is tuple and args[1] else args[1]
    return type(row) is int and row > 0 and args[0].shape[:1] == (1,) != call.args[0].shape[:1]


def _without_absent(call: Call, args: Sequence[Any]) -> Any:
    """A sum over the rows has one term left."""
    present = [arg for arg in args[:2] if arg is not Absent]
    return (
        present if call.name in ("add", "add_") and isinstance(next(iter(present), None), Tensor) else Absent
    )
