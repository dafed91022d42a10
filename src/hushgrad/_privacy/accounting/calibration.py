"""From a target to a plan: the steps in a number of epochs, and the noise that meets an ε."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from hushgrad._core.errors import SettingError, check_count, check_number
from hushgrad._privacy.accounting.bounds import MOST_NOISE, Bound, bound
from hushgrad._privacy.accounting.history import Phase

_LEAST_NOISE = 1e-3


def steps_for(epochs: float, dataset_size: int, batch_size: int) -> int:
    """Return ceil(epochs · dataset_size / batch_size)."""
    epochs = check_number("epochs", epochs)
    exact = epochs * check_count("dataset_size", dataset_size) / check_count("batch_size", batch_size)
    nearest = round(check_number("epochs × dataset_size / batch_size", exact))
    # 1.1 · 100 / 10 is 11.000000000000002 in floating point, and means 11 steps.
    return nearest if math.isclose(exact, nearest, rel_tol=1e-14) else math.ceil(exact)


def least_noise(
    target: float,
    delta: float,
    sample_rate: float,
    steps: int,
    bound: Callable[[Sequence[Phase], float], Bound] = bound,
) -> float:
    """Return a σ whose `bound` is at most `target`, and within 0.2% of it wherever the bound is continuous.

    This is a secant search on log ε against log σ, kept inside a bracket. It takes three or four
    evaluations where bisection takes twenty.
    """
    if check_number("sample_rate", sample_rate, high=1.0, closed=True) == 0:
        raise SettingError("sample_rate is 0, so no example would be read. Give batch_size / dataset_size.")
    target, delta = check_number("epsilon", target), check_number("delta", delta, high=1.0)
    sample_rate, steps = float(sample_rate), check_count("steps", steps)
    aim = math.log(0.999 * target)
    too_little, enough = -math.inf, math.inf
    floor, ceiling = math.log(_LEAST_NOISE), math.log(MOST_NOISE)
    x = math.log(_first_guess(target, delta, sample_rate, steps))
    previous = None
    for attempt in range(200):
        x = min(max(x, floor), ceiling)
        epsilon = bound([Phase(math.exp(x), sample_rate, steps)], delta).epsilon
        if epsilon <= target:
            enough = x
        else:
            too_little = x
        if (
            0.998 * target <= epsilon <= target
            or enough - max(too_little, floor) < 1e-6
            or too_little == ceiling
        ):
            break
        y = min(math.log(epsilon), aim + 100) if epsilon else aim - 10
        slope = (y - previous[1]) / (x - previous[0]) if previous and x != previous[0] else -1.5
        previous = x, y
        x += min(max((aim - y) / min(slope, -1e-3), -2.0), 2.0)
        # Halving every other attempt bounds the search where the curve has a jump.
        slow = attempt > 5 and attempt % 2 == 0
        if math.isfinite(enough - too_little) and (slow or not too_little < x < enough):
            x = (too_little + enough) / 2
    if enough == math.inf:
        raise SettingError(
            f"No noise multiplier reaches epsilon={target:g} at delta={delta:g} over {steps} steps. "
            "Raise epsilon or delta."
        )
    return math.exp(enough)


def _first_guess(target: float, delta: float, sample_rate: float, steps: int) -> float:
    """Return the σ of the central limit approximation (Bu et al. 2020), which is no bound."""
    from dp_accounting import get_sigma_gaussian

    with np.errstate(all="ignore"):
        full_batch = float(get_sigma_gaussian(min(max(target, 1e-6), 1e6), delta))
    ratio = 1 / max(full_batch * sample_rate * math.sqrt(steps), 1e-100)
    return 1 / math.sqrt(math.log1p(ratio**2))
