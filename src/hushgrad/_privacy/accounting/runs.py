"""ε for several runs together, where each may have been chosen from the results of those before it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hushgrad._core.errors import check_number
from hushgrad._privacy.accounting.bounds import ORDERS, Bound, best_hit_rate, bound, divergences
from hushgrad._privacy.accounting.history import Phase, tally


class Spending(NamedTuple):
    """What one run has released. Its phases were fixed before it began, or follow from its pure release alone."""

    phases: tuple[Phase, ...] = ()
    epsilon: float = 0.0  # of a release with pure differential privacy, such as the dataset's noised size
    delta: float = 0.0  # the chance that a threshold lets through what one unit alone has

    def after(self, phases: Sequence[Phase]) -> "Spending":
        """Return a copy with the `phases` of a run's steps put first."""
        return self._replace(phases=(*phases, *self.phases))

    @property
    def is_nothing(self) -> bool:
        return not (self.epsilon or tally(self.phases))


def total_bound(runs: Sequence[Spending], delta: float) -> Bound:
    """Bound the ε of `runs`, given in the order in which they ran: tightly for one, by a Rényi filter for several."""
    first, *later = [run for run in runs if not run.is_nothing] or [Spending()]
    delta = check_number("delta", delta, high=1.0) - math.fsum(run.delta for run in runs)
    if delta <= 0:
        return Bound(math.inf, "none")
    fixed = bound([phase for run in runs for phase in run.phases], delta)
    if later and math.isfinite(fixed.epsilon):
        fixed = Bound(max(fixed.epsilon, _filter_epsilon(first, later, delta)), "RDP filter")
    return fixed._replace(epsilon=first.epsilon + fixed.epsilon)


def total_hit_rate(runs: Sequence[Spending], delta: float, false_alarm_rate: float) -> float:
    """As `best_hit_rate`, for several runs. A filter proves its one pair of ε and δ, and no curve."""
    first, *later = [run for run in runs if not run.is_nothing] or [Spending()]
    if later or first.delta >= delta:
        growth = math.exp(min(total_bound(runs, delta).epsilon, 700))
        return min(delta + growth * false_alarm_rate, 1 - (1 - delta - false_alarm_rate) / growth, 1.0)
    # A pure release multiplies the false alarms that the steps must allow for by at most e^ε.
    alarms = min(false_alarm_rate * math.exp(min(first.epsilon, 700)), 1.0)
    return min(best_hit_rate(first.phases, delta - first.delta, alarms) + first.delta, 1.0)


def _filter_epsilon(first: Spending, later: Sequence[Spending], delta: float) -> float:
    """The least budget from which on a Rényi filter admits all the runs (Feldman and Zrnic 2021, arXiv 2008.11193).

    A filter's order must be fixed before any result is seen. So each budget has the order at which it would pay for
    the most steps like the first run's first. As the budget grows, that order falls.
    """
    phases = [phase for run in (first, *later) for phase in run.phases]
    if not (steps := [phase for phase in phases if phase.steps and phase.sample_rate]):
        return math.fsum(run.epsilon for run in later)
    orders = np.array(ORDERS, dtype=np.float64)
    conversion = np.log1p(-1 / orders) - np.log(delta * orders) / (orders - 1)  # Canonne et al. 2020
    pure = sum(np.minimum(run.epsilon, orders * run.epsilon**2 / 2) for run in later)
    needed = _rising(phases) + pure + conversion
    unit = _rising([steps[0]._replace(steps=1)])

    # At order k, a budget ε pays for (ε − conversion[k]) / unit[k] steps. Follow the highest of these lines.
    order, budget, least = int(np.where(np.isfinite(unit), conversion, np.inf).argmin()), 0.0, 0.0
    while True:
        with np.errstate(all="ignore"):
            crossings = conversion + (conversion - conversion[order]) * unit / (unit[order] - unit)
        crossings = np.where(unit < unit[order], crossings, np.inf)
        if needed[order] > budget:
            least = min(needed[order], crossings.min())
        if not math.isfinite(budget := crossings.min()):
            return float(least)
        order = int(crossings.argmin())


def _rising(phases: Sequence[Phase]) -> NDArray[np.float64]:
    """The divergence at each order. Where the library gives up on one, that of the next order bounds it."""
    return np.minimum.accumulate(divergences(phases)[::-1])[::-1]
