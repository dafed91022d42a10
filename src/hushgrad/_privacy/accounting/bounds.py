"""The tightest of dp-accounting's bounds on ε for a history."""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hushgrad._core.errors import check_number
from hushgrad._privacy.accounting.history import History, Phase, condense, tally

_MAX_PHASES = 32
MOST_NOISE = 1e12
ORDERS = (
    *(1.02, 1.05, 1.1, 1.15, 1.2, 1.3, 1.4, 1.5, 1.6, 1.8, 2, 2.25, 2.5, 2.75, 3, 3.5, 4, 4.5, 5, 5.5),
    *range(6, 32),
    *range(32, 64, 4),
    *(64, 80, 96, 128, 192, 256, 384, 512, 1024, 2048, 4096),
)


class Bound(NamedTuple):
    """An upper bound on ε, and where it came from.

    "PLD" is the privacy loss distribution and "RDP" is Rényi differential privacy, with a filter for several runs.
    "Gaussian" is the closed form without credit for sampling, which is exact for full batches. "none" is for an ε
    that needs no accountant: 0 before any step, and inf without noise.
    """

    epsilon: float
    accountant: Literal["PLD", "RDP", "RDP filter", "Gaussian", "none"]


def bound(history: History, delta: float) -> Bound:
    """Return the least bound on ε that is within reach, for adding or removing one example."""
    return _bound(tuple(condense(tally(history), _MAX_PHASES)), check_number("delta", delta, high=1.0))


def renyi_bound(history: History, delta: float) -> Bound:
    """Return the bound from Rényi differential privacy, which is looser, for those who ask for it by name."""
    tightest = bound(history, delta)
    if not 0 < tightest.epsilon < math.inf:
        return tightest
    return max(tightest, Bound(_rdp_epsilon(condense(tally(history), _MAX_PHASES), delta), "RDP"))


def best_renyi_order(history: History, delta: float, orders: Sequence[float] | None) -> tuple[float, float]:
    """Return the least ε that these Rényi orders show, or by default those of `renyi_bound`, and its order."""
    checked = tuple(
        check_number("An order", order, low=1.0) for order in (ORDERS if orders is None else orders)
    )
    tightest = bound(history, delta).epsilon
    if not 0 < tightest < math.inf:
        return tightest, 0.0
    epsilon, order = _rdp_optimum(condense(tally(history), _MAX_PHASES), delta, checked)
    return max(tightest, epsilon), order


def best_hit_rate(history: History, delta: float, false_alarm_rate: float) -> float:
    """Return a bound on how often any test finds a member, if it mistakes others for one at `false_alarm_rate`.

    Every (ε, δ) that the history meets gives one. `delta` names the pair that is used where no others are known.
    """
    return _hit_rate(tuple(condense(tally(history), _MAX_PHASES)), delta, false_alarm_rate)


@functools.lru_cache(maxsize=8)
def _hit_rate(phases: tuple[Phase, ...], delta: float, alarms: float) -> float:
    if not phases:
        return alarms
    from hushgrad._privacy.accounting.pld import pld_deltas

    epsilons = np.linspace(0, -math.log(alarms), 64)
    with np.errstate(all="ignore"):
        deltas = np.append(pld_deltas(phases, delta, epsilons), delta)
        growth = np.exp(np.append(epsilons, _bound(phases, delta).epsilon))
        rates = np.minimum(deltas + growth * alarms, 1 - (1 - deltas - alarms) / growth)
    return float(min(np.nanmin(rates), 1.0))


@functools.lru_cache(maxsize=64)
def _bound(phases: tuple[Phase, ...], delta: float) -> Bound:
    if not phases:
        return Bound(0.0, "none")
    # Beyond these two limits the formulas overflow. Charging for less noise than there was is safe.
    if any(phase.noise_multiplier < 1e-6 for phase in phases):
        return Bound(math.inf, "none")
    phases = tuple(Phase(min(sigma, MOST_NOISE), rate, steps) for sigma, rate, steps in phases)

    from hushgrad._privacy.accounting.pld import pld_epsilon

    with np.errstate(all="ignore"):
        bounds = [Bound(_gaussian_epsilon(phases, delta), "Gaussian")]
        if any(phase.sample_rate < 1 for phase in phases):
            epsilon, tight = pld_epsilon(phases, delta)
            bounds.append(Bound(epsilon, "PLD"))
            if not tight:
                bounds.append(Bound(_rdp_epsilon(phases, delta), "RDP"))
    return min(bounds)


def _gaussian_epsilon(phases: Sequence[Phase], delta: float) -> float:
    from dp_accounting import get_epsilon_gaussian

    sigma = 1 / math.sqrt(math.fsum(steps / sigma**2 for sigma, _, steps in phases))
    if not 1e-3 < sigma < 1e6:
        # Out here the library's formula cancels, and can come out low. A Gaussian tail bound does not.
        return (0.5 / sigma + math.sqrt(-2 * math.log(delta))) / sigma * (1 + 1e-9)
    # The margin covers the tolerance of the library's root finder.
    return float(get_epsilon_gaussian(sigma, delta)) * (1 + 1e-9) + 2e-12


def _rdp_epsilon(phases: Sequence[Phase], delta: float) -> float:
    return _rdp_optimum(phases, delta, ORDERS)[0]


def _rdp_optimum(phases: Sequence[Phase], delta: float, orders: tuple[float, ...]) -> tuple[float, float]:
    from dp_accounting.rdp import compute_epsilon

    epsilon, order = compute_epsilon(orders, divergences(phases, orders), delta)
    return float(epsilon), float(order)


def divergences(history: History, orders: tuple[float, ...] = ORDERS) -> NDArray[np.float64]:
    """The Rényi divergence of all the steps together, at each order."""
    parts = [
        steps * _step_divergences(min(sigma, MOST_NOISE), rate, orders)
        for sigma, rate, steps in condense(tally(history), _MAX_PHASES)
    ]
    return np.asarray(np.sum(parts, axis=0))


@functools.lru_cache(maxsize=2 * _MAX_PHASES)
def _step_divergences(sigma: float, rate: float, orders: tuple[float, ...]) -> NDArray[np.float64]:
    from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
    from dp_accounting.rdp import RdpAccountant

    with _quiet_absl():
        accountant = RdpAccountant(orders).compose(PoissonSampledDpEvent(rate, GaussianDpEvent(sigma)))
    # A divergence that rounding took to zero or below would be read as ε = 0.
    return np.asarray(np.where(np.isnan(accountant.rdp), np.inf, np.maximum(accountant.rdp, 0)) + 1e-15)


@contextlib.contextmanager
def _quiet_absl() -> Iterator[None]:
    """Hold back the library's notice for each order that it skips, and its `logging.basicConfig()`."""
    absl, root, handler = logging.getLogger("absl"), logging.getLogger(), logging.NullHandler()
    was_disabled, absl.disabled = absl.disabled, True
    root.addHandler(handler)
    try:
        yield
    finally:
        root.removeHandler(handler)
        absl.disabled = was_disabled
