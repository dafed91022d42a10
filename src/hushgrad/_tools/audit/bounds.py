"""What a number of right guesses proves about a mechanism.

Each canary was a member with probability ½. A hypothesis is rejected if, under it, so many right guesses
have a probability of at most `level`.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hushgrad import accounting
from hushgrad.accounting import Phase

# Past this, 1/(1 + e^-ε) is 1 to within any number of guesses.
_LARGEST_EPSILON = 30.0
# The range of noise that is tried, over the claimed noise; and the least, below which the curves grow huge.
_WEAKEST, _STRONGEST = 1 / 8, 16.0
_LEAST_NOISE = 0.25


class Guesses(NamedTuple):
    """How many canaries there were, how many were guessed, and how many of those rightly."""

    canaries: int
    made: int
    right: int


class Curve(NamedTuple):
    """The claim that a mechanism is (ε, δ)-private for each of these pairs."""

    epsilons: NDArray[np.float64]
    deltas: NDArray[np.float64]


def lower_bound(guesses: Guesses, delta: float, level: float) -> float:
    """The largest ε at which (ε, δ)-privacy is rejected (Steinke, Nasr and Jagielski, arXiv 2305.08846)."""
    from scipy.stats import binom

    def rejected(epsilon: float) -> bool:
        # Without δ, the guesses do no better than randomised response.
        accuracy = 1 / (1 + math.exp(-epsilon))
        near_misses = np.cumsum(binom.pmf(np.arange(guesses.right)[::-1], guesses.made, accuracy))
        slope = (near_misses / np.arange(1, guesses.right + 1)).max(initial=0.0)
        tail = binom.sf(guesses.right - 1, guesses.made, accuracy)
        return bool(tail + 2 * guesses.canaries * delta * slope <= level)

    return _last(rejected, 0.0, _LARGEST_EPSILON, 15) if rejected(0.0) else 0.0


def rejects(guesses: Guesses, curve: Curve, level: float) -> bool:
    """Algorithm 3 of Mahloujifar, Melis and Chaudhuri, arXiv 2410.22235, for two choices.

    Suppose that the chance of at least this many right guesses were `level`. Flipping one canary turns a
    right guess into a wrong one, and the curve limits how much rarer that makes an outcome. So each lower
    count is forced to have some probability, and the claim falls if those add up to more than 1.
    """
    canaries, made, count = guesses
    growth = np.exp(curve.epsilons)
    right, wrong = level * count / canaries, level * (made - count) / canaries
    for fewer in range(count - 1, -1, -1):
        forced = np.maximum((right - curve.deltas) / growth, 1 - curve.deltas - growth * (1 - right)).max()
        if forced <= wrong:
            return False
        right, wrong = right + fewer / (made - fewer) * (forced - wrong), forced
        if right + wrong > made / canaries:
            return True
    return False


def least_rejected_noise(tries: Sequence[Guesses], claim: Phase, delta: float, level: float) -> float:
    """The least σ at which any of `tries` rejects the claimed run's whole curve; inf if none was found."""

    def rejected(log_noise: float) -> bool:
        curve = curve_of(claim._replace(noise_multiplier=math.exp(log_noise)), delta)
        return any(rejects(guesses, curve, level) for guesses in tries)

    # The claim itself is tried first, so that the verdict owes nothing to the search's resolution.
    noise = max(claim.noise_multiplier, _LEAST_NOISE)
    if rejected(math.log(noise)):
        ends = noise, max(noise * _WEAKEST, _LEAST_NOISE)
    elif rejected(math.log(noise * _STRONGEST)):
        ends = noise * _STRONGEST, noise
    else:
        return math.inf
    return min(ends[0], math.exp(_last(rejected, math.log(ends[0]), math.log(ends[1]), 8)))


def curve_of(run: Phase, delta: float) -> Curve:
    """An upper bound on δ at many ε, from dp-accounting. `delta` only sets the scale of the grid."""
    from dp_accounting.pld import privacy_loss_distribution

    scale = max(accounting.epsilon([run], min(delta, 1e-5)), 1e-3)
    step = privacy_loss_distribution.from_gaussian_mechanism(
        run.noise_multiplier,
        sampling_prob=run.sample_rate,
        value_discretization_interval=min(scale / (40 * math.sqrt(run.steps)), 0.1),
    )
    epsilons = np.linspace(0, min(1.5 * scale, _LARGEST_EPSILON), 100)
    return Curve(epsilons, np.asarray(step.self_compose(run.steps).get_delta_for_epsilon(epsilons)))


def _last(holds: Callable[[float], bool], good: float, bad: float, halvings: int) -> float:
    """From `good` towards `bad`, the last point found at which `holds` is true."""
    for _ in range(halvings):
        middle = (good + bad) / 2
        good, bad = (middle, bad) if holds(middle) else (good, middle)
    return good
