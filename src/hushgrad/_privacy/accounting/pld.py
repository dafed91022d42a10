"""ε from dp-accounting's privacy loss distributions (PLD), on a grid that is fitted to the history.

Every grid gives an upper bound, because losses are rounded pessimistically and truncated mass
counts towards δ. The choices here decide only how tight the bound is, and what it costs.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from dp_accounting.pld import pld_pmf
from dp_accounting.pld.privacy_loss_mechanism import AdjacencyType, GaussianPrivacyLoss
from numpy.typing import NDArray
from scipy import optimize

from hushgrad._privacy.accounting.history import Phase, loss_variance

# Grid points per standard deviation of one step's loss. The grid then adds about 0.02% to ε.
_POINTS_PER_DEVIATION = 24
# Limits on the grid, which bound time and memory: for one step, for all distinct steps, and composed.
_STEP_POINTS = 2**15
_ALL_STEP_POINTS = 2**17
_COMPOSED_POINTS = 2**20
# Probabilities are differences over the spacing, so a finer grid would hold mostly rounding error.
_FINEST_SPACING = 1e-7
# The library takes exp() of a step's loss.
_LARGEST_LOSS = 700.0


def pld_epsilon(phases: Sequence[Phase], delta: float) -> tuple[float, bool]:
    """Return a bound on ε (inf where PLD is out of reach), and whether it is as tight as PLD can be."""
    distributions, fine = _composed(phases, delta)
    epsilon = 0.0 if distributions else math.inf
    rounding = _rounding(phases)
    for distribution in distributions:
        epsilon = _least_epsilon(distribution, delta - rounding, epsilon)
    return epsilon, math.isfinite(epsilon) and fine and rounding < delta / 100


def pld_deltas(phases: Sequence[Phase], delta: float, epsilons: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return a bound on δ at each of `epsilons` (1 where PLD is out of reach), on the grid for `delta`."""
    distributions, _ = _composed(phases, delta)
    curves = [[pld.get_delta_for_epsilon(float(at)) for at in epsilons] for pld in distributions]
    return np.asarray(np.max(curves, axis=0) + _rounding(phases) if curves else np.ones_like(epsilons))


def _rounding(phases: Sequence[Phase]) -> float:
    """Bound the rounding error, which the library does not count, of raising an FFT to the power of the steps."""
    return 4e-16 * (sum(phase.steps for phase in phases) + 100)


def _composed(phases: Sequence[Phase], delta: float) -> tuple[list[Any], bool]:
    """Return the distributions for removing and for adding an example, or none; and whether their grid is fine."""
    if _rounding(phases) >= delta or not all(1e-2 < phase.noise_multiplier < 1e9 for phase in phases):
        return [], False
    # Whole multiples of 5, so that a growing history keeps finding its step in the cache.
    log_tail = 5 * math.floor(math.log(1e-5 * delta / sum(phase.steps for phase in phases)) / 5)
    wanted, spacing = _spacings(phases, log_tail)
    if not math.isfinite(spacing):
        return [], False
    distributions = []
    for neighbour in (AdjacencyType.REMOVE, AdjacencyType.ADD):
        try:
            parts = [
                _one_step(sigma, rate, neighbour, log_tail, spacing).self_compose(count, 1e-6 * delta)
                for sigma, rate, count in phases
            ]
        except (ValueError, OverflowError):
            # The library found its own curve spoilt by rounding.
            return [], False
        distributions.append(functools.reduce(lambda left, right: left.compose(right, 1e-6 * delta), parts))
    return distributions, spacing <= 4 * wanted


def _spacings(phases: Sequence[Phase], log_tail: int) -> tuple[float, float]:
    """Return the spacing that the history calls for, and the one that the limits allow (or inf)."""
    sigmas, rates, counts = np.array(phases, dtype=np.float64).T
    variances = loss_variance(sigmas, rates)
    spans = np.array([np.ptp(_loss_range(sigma, rate, log_tail)) for sigma, rate, _ in phases])
    deviation = math.sqrt(np.average(variances, weights=counts))
    wanted = min(deviation / _POINTS_PER_DEVIATION, 0.1)
    if not (spans.min() > 0 and spans.max() < _LARGEST_LOSS):
        return wanted, math.inf
    # The last term is the slack in the Chernoff bound by which the library truncates a composition.
    composed = 4 * spans.max() + 20 * deviation * math.sqrt(counts.sum()) + (counts * variances / spans).sum()
    spacing = max(
        wanted,
        _FINEST_SPACING,
        spans.max() / _STEP_POINTS,
        spans.sum() / _ALL_STEP_POINTS,
        composed / _COMPOSED_POINTS,
    )
    # On a grid as wide as the loss itself, the estimate of the composed size no longer holds.
    return wanted, float(spacing) if spacing < min(10 * deviation, spans.max() / 20, 5.0) else math.inf


def _loss_range(sigma: float, rate: float, log_tail: int) -> tuple[float, float]:
    loss = GaussianPrivacyLoss(sigma, sampling_prob=rate, log_mass_truncation_bound=log_tail)
    bounds = loss.connect_dots_bounds()
    return bounds.epsilon_lower, bounds.epsilon_upper


@functools.lru_cache(maxsize=8)
def _one_step(sigma: float, rate: float, neighbour: Any, log_tail: int, spacing: float) -> Any:
    """Return the distribution of one step's loss.

    It is built here so as to be dense: the library keeps a short one sparse, and then takes
    seconds to compose it a million times.
    """
    loss = GaussianPrivacyLoss(
        sigma, sampling_prob=rate, adjacency_type=neighbour, log_mass_truncation_bound=log_tail
    )
    bounds = loss.connect_dots_bounds()
    low, high = math.floor(bounds.epsilon_lower / spacing), math.ceil(bounds.epsilon_upper / spacing)
    deltas = loss.get_delta_for_epsilon(np.arange(low, high + 1) * spacing)
    return pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap(spacing, low, high, deltas).to_dense_pmf()


def _least_epsilon(distribution: Any, delta: float, start: float) -> float:
    """Return the least ε from `start` on that meets `delta`. The library's own inverse underflows at 700."""

    def excess(epsilon: float) -> float:
        return float(distribution.get_delta_for_epsilon(epsilon)) - delta

    if excess(start) <= 0:
        return start
    low, high = start, 2 * start + 1
    while not excess(high) <= 0:
        if high > 1e15:
            return math.inf
        low, high = high, 4 * high
    if not math.isfinite(excess(low)):
        return math.inf
    root = float(optimize.brentq(excess, low, high, xtol=1e-12, rtol=1e-9, maxiter=500))
    return root * (1 + 2e-9) + 2e-12
