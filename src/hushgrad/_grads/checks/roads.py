"""The roads by which data could outlast its pass, other than the gradient. Every method and front has them checked."""

import gc
import warnings
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from hushgrad._errors import HushgradError
from hushgrad._grads.checks.trials import (
    Outcome,
    Plan,
    Trial,
    attempted,
    carry_out,
    changes,
    flipped,
    run_trial,
)
from hushgrad._grads.checks.writes import ExtraStates, Write, first_difference
from hushgrad._grads.proof.escapes import Escape, Escapes
from hushgrad._grads.recording.passes import PassRunner

_KEEPS_STATE = (
    "The model or the loss keeps a value from one pass and uses it in the next{where}, so each example would "
    "change the gradients of those after it, without noise. Use a constant, or a value that you set between steps "
    "from the step's number. To log a value, take it from step.diagnostics."
)
_IN_ATTRIBUTE = (
    "The model's attribute {name!r} keeps private data without noise. It is not in state_dict(), and ε does not cover "
    "it: do not use it, and do not publish a pickle of the model."
)


class Roads:
    """Follows a few single examples whenever a pass takes a new route, and refuses if their data lasts.

    A write to the model that no data has reached, such as spectral norm's, is allowed. How often it happens must not
    tell how many passes there were. So each pass's writes are undone, and `apply_writes` makes them once for the step.
    """

    def __init__(self, runner: PassRunner, batches: bool) -> None:
        """`batches` is whether a pass may have several examples."""
        self._runner, self._batches = runner, batches
        self._cleared: set[Hashable] = set()
        self._harmless: set[str] = set()  # the tensors that are written without data
        # Routes, each with the item that took it, if one did.
        self._new: list[tuple[set[Hashable], list[Any]]] = []
        self._pending: Mapping[str, Write] | None = None
        self._extra_states = ExtraStates(runner.layout.modules)
        self.is_checked = False
        self._has_skipped = False  # whether a step went without a pass, before any write was known
        self._is_fresh = False  # whether no pass has been heard of since the first check

    @property
    def has_news(self) -> bool:
        return bool(self._new) or not self.is_checked

    def note(self, calls: set[Hashable], writes: Mapping[str, Write], items: Sequence[Any] = ()) -> None:
        """Hear of a pass whose gradient counts. `items` has its example, if it had only one."""
        if self._is_fresh and not items:  # the check would run the same example again
            self._cleared |= calls
        self._is_fresh, is_known = False, calls <= self._cleared and writes.keys() <= self._harmless
        if not is_known and not any(calls <= route for route, _ in self._new):
            self._new.append((calls, list(items)))
        self._extra_states.require_unchanged()
        if self._pending is None:
            self._pending = writes
        elif name := first_difference(self._pending, writes):
            raise (writes.get(name) or self._pending[name]).refusal()

    def check(self, items: Sequence[Any], doubts: dict[str, None]) -> None:
        """All processes call it, with a few unlike items. A refusal puts back what the model and the loss hold."""
        runner, state, cleared = self._runner, self._runner.python_state(), set[Hashable]()
        waiting, self._new = self._new or [(set(), [])], []
        try:
            while runner.layout.ranks.any(bool(waiting)):
                calls, suspects = waiting.pop() if waiting else (set(), [])
                item = (suspects or items)[-1]
                first = run_trial(runner, Trial([item]))
                carry_out(runner, self._plan(first, item, items, doubts), item)
                cleared |= calls | first.calls
            for name, write in (self._pending or {}).items():
                if name not in self._harmless:
                    raise write.refusal()
        except HushgradError:
            state.restore()
            raise
        self._cleared |= cleared
        self._is_fresh, self.is_checked = not self.is_checked, True

    def forget_routes(self) -> None:
        self._cleared.clear()

    def begin_step(self) -> None:
        self._pending, self._new = None, []
        self._extra_states.save()

    def apply_writes(self) -> None:
        self._has_skipped |= not self.is_checked
        for write in (self._pending or {}).values():
            write.apply()
        self._pending = None

    def _plan(self, first: Outcome, item: Any, others: Sequence[Any], doubts: dict[str, None]) -> Plan[None]:
        for write in first.writes.values():
            if self._has_skipped or ((facts := first.memory.find(write.value)) and facts.owners):
                raise write.refusal()
        numbers = [own for own in first.escapes if own.kind == "number"]
        branches = [own for own in first.escapes if own.kind != "number"]
        if first.memory.age():
            gc.collect()
        if first.memory.age():  # it may be a log, or be used only after many more passes
            doubts["a tensor of the batch that is kept beyond its pass"] = None
            if (yield Trial([item], memory=first.memory)).is_stale:
                raise HushgradError(_KEEPS_STATE.format(where=""))
        for name, module in self._runner.layout.modules.items():
            for key, own in vars(module).items():
                if isinstance(own, Tensor) and (facts := first.memory.find(own)) and facts.owners:
                    warnings.warn(_IN_ATTRIBUTE.format(name=f"{name}.{key}".lstrip(".")), stacklevel=1)
        for change in changes(numbers)[:3:2] if numbers else ():
            yield from _without_memory(first, item, change, numbers)
        if branches and not (yield from _without_memory(first, item, flipped(*branches), branches)):
            for branch in branches if len(branches) > 1 else ():  # one of them guards an error
                yield from _without_memory(first, item, flipped(branch), [branch])
        if first.writes:  # data could also come into them through a Python number, a branch or a shape
            trials = [
                Trial([item], change)
                for change in [*(changes(numbers) if numbers else ()), *map(flipped, branches)]
            ]
            for trial in [*trials, *(Trial([own]) for own in others), *[Trial(others)] * self._batches]:
                outcome = yield from attempted(trial)
                if outcome and (odd := first_difference(first.writes, outcome.writes)):
                    raise (first.writes.get(odd) or outcome.writes[odd]).refusal()
            self._harmless |= first.writes.keys()


def _without_memory(first: Outcome, item: Any, change: Escapes, escapes: Sequence[Escape]) -> Plan[bool]:
    """Refuse if what a pass does depends on what the one before it told Python. False if that one raised."""
    trial = Trial([item], backward=any(own.is_backward or own.kind == "number" for own in escapes))
    has_run = (yield from attempted(replace(trial, escapes=change))) is not None
    after = yield from attempted(replace(trial, goes_on=True))
    if after is None or after.digest != (first.digest if trial.backward else (first.digest[0], 0)):
        yield trial  # the difference may also come from a count of the passes
        if (yield replace(trial, goes_on=True)).digest != (after and after.digest):
            raise HushgradError(_KEEPS_STATE.format(where=f", through {escapes[0].where}"))
    return has_run
