"""Whether data that leaves torch comes back into the pass.

Python's own arithmetic cannot be followed. So the pass is run again while Python is handed other values. If the
operators and constants behind the losses and gradients stay the same, the value was only logged or checked.
"""

from collections.abc import Generator, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch

from hushgrad._errors import PeerError
from hushgrad._grads.causes import Cause, Remedy
from hushgrad._grads.checks.fixed_randomness import probing
from hushgrad._grads.checks.python_state import PythonState
from hushgrad._grads.checks.sketches import (
    Sketch,
    other_gradient,
    plain_sketch,
    same_losses,
    tolerances,
)
from hushgrad._grads.checks.writes import Write
from hushgrad._grads.proof.escapes import CHANGES, INCREASES, Escape, Escapes
from hushgrad._grads.proof.flow import Flow
from hushgrad._grads.proof.memory import Memory
from hushgrad._grads.proof.owners import STALE
from hushgrad._grads.recording.passes import PassRunner
from hushgrad._grads.recording.tape import Tape

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Trial:
    """One pass under plain autograd."""

    items: Sequence[Any]
    escapes: Escapes | None = None  # how values are changed on their way to Python
    measures: bool = False  # whether the losses and gradients are wanted, in at least fp32
    memory: Memory | None = None  # of the pass before
    backward: bool = True
    goes_on: bool = False  # whether it starts from the Python state that the pass before has left


@dataclass(frozen=True)
class Outcome:
    """What a trial showed."""

    digest: tuple[int, int]  # of the losses, and of the backward pass
    calls: set[Hashable]
    escapes: list[Escape]
    writes: dict[str, Write]
    memory: Memory
    is_stale: bool  # whether data from the pass before reached a loss or a gradient
    sketch: Sketch | None
    tolerances: tuple[float, float]


# It yields the trials that it wants, and is sent each one's outcome, or has the trial's exception raised in it.
Plan: TypeAlias = Generator[Trial, Outcome, _Result]


def carry_out(runner: PassRunner, plan: Plan[_Result], filler: Any) -> _Result:
    """All processes run as many passes, whatever their plans. Each starts from the present Python state."""
    ranks, trial, result = runner.layout.ranks, None, None
    state: PythonState | None = None
    try:
        trial = next(plan)
    except StopIteration as stop:
        result = stop.value
    while ranks.any(trial is not None):
        state = state or runner.python_state()
        if trial is None:
            run_trial(runner, Trial([filler]))
            continue
        if not trial.goes_on:
            state.restore()
        try:
            try:
                outcome = run_trial(runner, trial)
            except Exception as error:
                if isinstance(error, PeerError):
                    raise
                trial = plan.throw(error)
            else:
                trial = plan.send(outcome)
        except StopIteration as stop:
            trial, result = None, stop.value
        except BaseException:
            state.restore()
            raise
    if state:
        state.restore()
    return result  # type: ignore[return-value]


def run_trial(runner: PassRunner, trial: Trial) -> Outcome:
    with probing(runner.layout.module, torch.float32 if trial.measures else None) as randomness:
        batch = runner.collate(trial.items)
        flow = runner.flow_over(batch, len(trial.items), lambda: trial.items, trial.memory)
        flow.escapes, flow.keeps_digests = trial.escapes or Escapes(), True
        tape = Tape(len(trial.items), "auto", {})
        result = runner.run(batch, tape, intercept=False, flow=flow, backward=trial.backward)
        digest = flow.facts(result.losses).digest, flow.backward_digest
        results = [result.losses, *(own for source in result.tape.sources.values() for own in source.tensors)]
        is_stale = _any_stale(flow, results)
        sketch = plain_sketch(runner, result) if trial.measures else None
        result.tape.clear()
    return Outcome(
        digest,
        result.calls,
        list(flow.escapes.found),
        result.writes,
        flow.memory,
        is_stale,
        sketch,
        tolerances(randomness),
    )


def _any_stale(flow: Flow, tensors: Iterable[torch.Tensor]) -> bool:
    return any(flow.facts(own).owners & STALE for own in tensors)


def attempted(trial: Trial) -> Plan[Outcome | None]:
    """None if the pass raises, as it does where a changed value fails an assertion."""
    try:
        return (yield trial)
    except Exception:
        return None


def changes(escapes: Iterable[Escape]) -> list[Escapes]:
    """Each way to change these numbers together, the mildest first."""
    return [Escapes(changed=dict.fromkeys((own.place for own in escapes), index)) for index in range(CHANGES)]


def flipped(*branches: Escape) -> Escapes:
    """With the other answer for each."""
    return Escapes(forced={own.place: own.neutral is not None and not own.is_neutral for own in branches})


def mixing_through(
    escapes: Sequence[Escape], items: Sequence[Any], doubts: dict[str, None]
) -> Plan[Cause | None]:
    """The plan for the `escapes` of a pass over `items`. What cannot be tried is added to `doubts`."""
    numbers = [own for own in escapes if own.kind == "number" or own.neutral is None]
    # One example is enough for a single number, if it comes to the same place.
    for count in (1, 3, len(items)):
        if waiting := [own for own in numbers if count > 1 or own.form == "scalar"]:
            usual = yield Trial(some := items[-count:])
            places = {own.place for own in usual.escapes}
            reached = [own for own in waiting if own.place in places or len(some) == len(items)]
            numbers = [own for own in numbers if own not in reached]
            if reached and (culprit := (yield from _coming_back(reached, some, usual, doubts))):
                return _cause(culprit)
    for escape in escapes:
        if escape.kind != "number" and escape.neutral is not None:
            verdict = yield from _is_shortcut(escape, items[-2:])
            if not (verdict if verdict is not None else (yield from _is_shortcut(escape, items))):
                return _cause(escape)
    return None


def _cause(escape: Escape) -> Cause:
    what = (
        "hands a value of the batch to Python, which"
        if escape.kind == "number"
        else "branches on the batch, which"
    )
    return Cause(
        f"the model or the loss mixes examples: {escape.where} {what} changes the pass", Remedy.UNMIX
    )


def _coming_back(
    escapes: list[Escape], items: Sequence[Any], usual: Outcome, doubts: dict[str, None]
) -> Plan[Escape | None]:
    """The first of the `escapes` whose value changes what is computed."""
    numbers = [own for own in escapes if own.kind == "number"]
    for branch in (own for own in escapes if own.kind != "number"):
        outcome = yield from attempted(Trial(items, flipped(branch)))
        if outcome and outcome.digest != usual.digest:
            return branch
    for change in changes(numbers) if numbers else ():
        outcome = yield from attempted(Trial(items, change))
        if len(numbers) > 1 and (outcome is None or outcome.digest != usual.digest):
            for one in numbers:
                if culprit := (yield from _coming_back([one], items, usual, doubts)):
                    return culprit
            return numbers[0] if outcome and all(own.form != "maximum" for own in numbers) else None
        if outcome and outcome.digest != usual.digest:
            if numbers[0].form != "maximum" or not (yield from _is_a_length(numbers[0], items)):
                return numbers[0]
            break
    doubts |= {f"{own.where}, which hands a value to Python": None for own in numbers}
    return None


def _is_a_length(escape: Escape, items: Sequence[Any]) -> Plan[bool]:
    """Whether a larger maximum changes nothing, as where it trims padding. The probe has tried smaller ones."""
    usual = yield from attempted(Trial(items, measures=True))
    for index in INCREASES:
        larger = yield from attempted(Trial(items, Escapes(changed={escape.place: index}), measures=True))
        if usual is None or (larger and not _agree(larger, usual)):
            return False
    return True


def _is_shortcut(escape: Escape, items: Sequence[Any]) -> Plan[bool | None]:
    """Whether a branch that some examples cause changes nothing for those that would not have caused it.

    The mask that it asks about is filled so that no example causes it. Both sides must then give the same result.
    None if these items cannot tell.
    """
    sides, is_check = [], True
    for is_neutral in (False, True):
        for measures in (True, False):
            change = Escapes(forced={escape.place: is_neutral}, fills=True)
            if side := (yield from attempted(Trial(items, change, measures=measures))):
                break
        if not change.was_reached:
            return None
        sides.append(side)
        is_check &= bool(side) or change.is_last_forced
    general, short = sides
    if general is None or short is None:  # every pass that ends has then taken the other side
        return is_check and any(sides)
    if general.digest == short.digest:
        return True
    if change.was_caused and not change.has_filled:
        return False
    return _agree(general, short) if short.sketch and short.sketch.size else None


def _agree(one: Outcome, other: Outcome) -> bool:
    if not (one.sketch and other.sketch):
        return False
    for_losses, for_gradients = map(max, one.tolerances, other.tolerances)
    scale = 1 / (other.sketch.size or 1.0)
    found = Sketch(one.sketch.losses, {name: own * scale for name, own in one.sketch.parts.items()})
    is_same = same_losses(found.losses, other.sketch.losses, for_losses)
    return is_same and not other_gradient(found, [(scale, other.sketch)], for_gradients)
