"""The probe: a few examples on the fast path with their data followed, and against the same examples alone.

Following finds each site's axis, and any mixing among tensors. The comparison checks the rules, and finds what no
tensor shows: a result that depends on the batch's size or its padded length.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from hushgrad._errors import HushgradError, PeerError
from hushgrad._grads.causes import Cause, Remedy
from hushgrad._grads.checks.fixed_randomness import LEVELLED, FixedRandomness, probing
from hushgrad._grads.checks.sketches import (
    Sketch,
    other_gradient,
    plain_sketch,
    same_losses,
    sketch,
    tolerances,
)
from hushgrad._grads.proof.flow import Flow
from hushgrad._grads.proof.sites import Sites
from hushgrad._grads.recording.axis import BatchAxis
from hushgrad._grads.recording.passes import Pass, PassRunner
from hushgrad._grads.recording.tape import Axes, Site, Tape
from hushgrad._grads.records.combining import Form

EXAMPLES = 3
# Unequal, so that rows given to the wrong example change the sum.
_WEIGHTS = (1.0, -0.7, 0.45)
# Passes for each level, where draws cannot be held constant.
_REDRAWS = 16
# Each round settles at least one more link of a chain of sites that no data reaches.
_ROUNDS = 12
_MOST_SEARCHED = 96
_DIFFERS = "the model or the loss mixes examples, or its result depends on the batch's size or padded length"
_NEEDS_COMPANY = (
    "The loss has a gradient for a batch, but none for an example alone, as a contrastive, ranking or Cox loss "
    "does, so training would spend ε on noise. Make the group the item: let each item of the dataset hold the rows "
    "that are compared, with each person's rows in one item only, and return one loss for each item."
)


@dataclass(frozen=True)
class Verdict:
    """A failure, a route that is now verified with its axes, or neither if the examples could not tell."""

    failure: Cause | None = None
    axes: Axes = field(default_factory=dict)
    route: set[Hashable] = field(default_factory=set)
    flow: Flow | None = None  # of the examples together
    has_widened: bool = False
    answers: set[Hashable] = field(default_factory=set)
    may_be_rounding: bool = False  # whether the failure came from a comparison in less than float64


def probe(
    runner: PassRunner, items: Sequence[Any], form: Form, known: Axes, size: int, widens: bool
) -> Verdict:
    """Test the route that `items`, `EXAMPLES` of them, take; with `size`, also in a batch of about that many."""
    return judged(runner, lambda draws: _Probe(runner, items, form, draws).verdict(known, size), widens)


def judged(runner: PassRunner, compare: Callable[[FixedRandomness], Verdict], widens: bool = True) -> Verdict:
    """The verdict of a comparison of passes. All processes get the same kind.

    With `widens`, a pass in 16 bits is compared in fp32, where rounding cannot hide a difference. Rounding can also
    feign one, at a ReLU's kink in a deep network, so passes that differ are compared again in float64.
    """

    def verdict_in(wide: torch.dtype | None) -> Verdict | None:
        """None if an operator insists on its own dtype."""
        state = runner.python_state()
        try:
            with probing(runner.layout.module, wide) as randomness:
                return compare(randomness)
        except (RuntimeError, TypeError, ValueError, AssertionError) as error:
            if not randomness.widened or isinstance(error, PeerError):
                raise
            return None
        finally:
            if randomness.widened:
                state.restore()  # a cache must not stay wide

    verdict = (verdict_in(torch.float32) if widens else None) or verdict_in(None)
    assert verdict
    if verdict.may_be_rounding:
        return verdict_in(torch.float64) or verdict
    return verdict


def require_meaning_alone(runner: PassRunner, items: Sequence[Any]) -> None:
    """The part of the probe that a run of one example at a time needs too."""
    with probing(runner.layout.module) as randomness:
        _Probe(runner, items, "auto", randomness).learning_alone()


def with_new_route(runner: PassRunner, items: Sequence[Any], known: set[Hashable]) -> Sequence[Any] | None:
    """`EXAMPLES` of `items`, if on any process such a few make a call that is not `known`."""
    ranks, start = runner.layout.ranks, 0
    while ranks.any(start < min(len(items), _MOST_SEARCHED)):
        few = [items[(start + step) % len(items)] for step in range(EXAMPLES)]
        with probing(runner.layout.module):
            result = runner.run(
                runner.collate(few), Tape(EXAMPLES, "auto", {}), intercept=False, backward=False
            )
        if ranks.any(not result.calls <= known):
            return few
        start += EXAMPLES
    return None


def varied(items: Sequence[Any], count: int, length: Callable[[Any], int]) -> list[Any]:
    """`count` of `items` for the probe, spread from the shortest to the longest, and in neither order of length."""
    ordered = sorted(items, key=length)
    chosen = [ordered[round(part * (len(ordered) - 1) / (count - 1))] for part in range(count)]
    return chosen[1:] + chosen[:1]


class _Probe:
    """The passes of one probe."""

    def __init__(
        self, runner: PassRunner, items: Sequence[Any], form: Form, randomness: FixedRandomness
    ) -> None:
        self._runner, self._items, self._form, self._randomness = runner, list(items), form, randomness
        self._ranks = runner.layout.ranks

    def learning_alone(self) -> list[Sketch]:
        """Each example's own sketch. It refuses a loss that has a gradient only in company."""
        alone = self._each_alone()
        if self._ranks.any(idle := not any(0 < own.size < torch.inf for own in alone)):
            together = self._run(self._items, {}, intercept=False)
            if idle and self._learns_only_together(alone, together):
                raise HushgradError(_NEEDS_COMPANY)
        return alone

    def verdict(self, known: Axes, size: int) -> Verdict:
        alone, ranks = self.learning_alone(), self._ranks
        sizes = [own.size for own in alone]
        if ranks.any(not any(own < torch.inf for own in sizes)):
            return Verdict()
        together, flow = self._followed(known)
        axes, losses = together.tape.axes, together.losses
        if failure := ranks.first_cause(together.tape.failure):
            return Verdict(failure)
        failure = self._compared(alone, together, _WEIGHTS)
        if ranks.any(failure is not None) and ranks.any(self._randomness.left_to_chance):
            failure = self._each_first(alone, axes)
        for level in self._other_draws():
            if ranks.first_cause(failure):
                break
            self._randomness.level = level
            alone = self._each_alone() if level != 0.5 else alone
            again, _ = self._followed(axes, redraws=True)
            if again.tape.failure:
                failure = again.tape.failure if again.tape.failure.remedy is Remedy.UNMIX else None
            elif not self._randomness.left_to_chance:
                failure = self._compared(alone, again, _WEIGHTS)
        self._randomness.level = 0.5
        if not (failure := ranks.first_cause(failure)) and size > len(self._items):
            failure = ranks.first_cause(self._in_larger_batch(losses, size))
        if failure:
            return Verdict(
                failure, may_be_rounding=ranks.any(self._randomness.rounding > torch.finfo(torch.float64).eps)
            )
        # Examples that are alike, or have no gradient, would agree whatever the result depends on.
        telling = len({own for own in sizes if 0 < own < torch.inf}) > 1
        if ranks.any(not telling):
            return Verdict()
        return Verdict(
            None, axes, together.route, flow, ranks.any(bool(self._randomness.widened)), together.answers
        )

    def _run(self, items: Sequence[Any], axes: Axes, intercept: bool = True, backward: bool = True) -> Pass:
        self._randomness.rewind()
        runner, size = self._runner, len(items)
        tape = Tape(size, self._form, dict(axes))
        return runner.run(runner.collate(items), tape, intercept=intercept, backward=backward)

    def _each_alone(self) -> list[Sketch]:
        return [sketch(self._runner, self._run([item], {}, intercept=False), [1.0]) for item in self._items]

    def _followed(self, known: Axes, redraws: bool = False) -> tuple[Pass, Flow]:
        """The examples together, again until no guess of an axis is left to correct."""
        runner, items, settled = self._runner, self._items, dict[Site, BatchAxis | None]()
        for _ in range(_ROUNDS):
            if not redraws:
                self._randomness.rewind()
            batch = runner.collate(items)
            flow = runner.flow_over(batch, len(items), lambda: items)
            sites = Sites(flow, {**known, **settled})
            tape = Tape(len(items), self._form, {}, sites)
            result = runner.run(batch, tape, flow=flow)
            if not self._ranks.any(bool(sites.corrections)):
                break
            settled |= sites.corrections
            result.tape.clear()
        return result, flow

    def _compared(self, alone: Sequence[Sketch], together: Pass, shares: Sequence[float]) -> Cause | None:
        sizes = [own.size for own in alone]
        weights = [w / size if 0 < size < torch.inf else 0.0 for w, size in zip(shares, sizes, strict=True)]
        found, tolerance = sketch(self._runner, together, weights), tolerances(self._randomness)[1]
        if name := other_gradient(found, list(zip(weights, alone, strict=True)), tolerance):
            return Cause(
                f"parameter {name!r} gets another gradient in a batch than from its examples alone: {_DIFFERS}",
                Remedy.UNMIX,
            )
        finite = [index for index, size in enumerate(sizes) if size < torch.inf and shares[index]]
        return self._same_losses(found.losses[finite], torch.cat([own.losses for own in alone])[finite])

    def _same_losses(self, found: torch.Tensor, expected: torch.Tensor) -> Cause | None:
        finite = expected.isfinite()
        if same_losses(found.to(expected)[finite], expected[finite], tolerances(self._randomness)[0]):
            return None
        return Cause(f"an example has another loss in a batch than alone: {_DIFFERS}", Remedy.UNMIX)

    def _each_first(self, alone: list[Sketch], axes: Axes) -> Cause | None:
        """Of draws that cannot be held constant, only a batch's first example gets the same ones as it does alone."""
        failure = None
        for turn in range(len(alone)):
            together = self._run(self._items[turn:] + self._items[:turn], axes)
            if not together.tape.failure:
                failure = failure or self._compared(alone[turn:] + alone[:turn], together, (1.0, 0.0, 0.0))
        return failure

    def _in_larger_batch(self, losses: torch.Tensor, size: int) -> Cause | None:
        items = self._items * -(-size // len(self._items))
        found = self._run(items[:size], {}, intercept=False, backward=False).losses
        count = 1 if self._randomness.left_to_chance else size
        return self._same_losses(found[:count], losses.repeat(size)[:count])

    def _learns_only_together(self, alone: Sequence[Sketch], together: Pass) -> bool:
        """Whether examples without a gradient of their own have one as a batch, and other losses too."""
        expected = torch.cat([own.losses for own in alone])
        same = same_losses(together.losses, expected, tolerances(self._randomness)[0])
        return not same and 0 < plain_sketch(self._runner, together).size < torch.inf

    def _other_draws(self) -> list[float]:
        """The levels of further passes. Mixup happens only by chance, and one pass may miss it."""
        by_chance = self._ranks.any(self._randomness.left_to_chance)
        levelled = self._ranks.any(bool(self._randomness.drawn & LEVELLED))
        return [*((0.5,) * _REDRAWS if by_chance else ()), *((0.01, 0.99) if levelled else ())]
