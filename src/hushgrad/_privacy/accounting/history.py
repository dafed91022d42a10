"""Histories of steps: their checks, and their reduction to a few phases that cost at least as much."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hushgrad._core.errors import SettingError, check_count, check_number


class Phase(NamedTuple):
    """`steps` steps that each add Gaussian noise to a sum over a Poisson sample of rate `sample_rate`."""

    noise_multiplier: float
    sample_rate: float
    steps: int


History = Iterable[Phase | tuple[float, float, int]]


def tally(history: History) -> list[Phase]:
    """Check `history`, and return one phase for each distinct setting that read any data."""
    wanted = "Give a list of (noise_multiplier, sample_rate, steps)."
    if not isinstance(history, Iterable):
        raise SettingError(f"history is {history!r}. {wanted}")
    counts: Counter[tuple[float, float]] = Counter()
    for entry in history:
        try:
            sigma, rate, steps = entry
        except (TypeError, ValueError):
            raise SettingError(f"The history holds {entry!r}. {wanted}") from None
        sigma = check_number("noise_multiplier", sigma, closed=True)
        rate = check_number("sample_rate", rate, high=1.0, closed=True)
        counts[rate, sigma] += check_count("steps", steps, low=0)
    return [Phase(sigma, rate, steps) for (rate, sigma), steps in sorted(counts.items()) if rate and steps]


def loss_variance(noise_multiplier: ArrayLike, sample_rate: ArrayLike) -> NDArray[np.float64]:
    """Estimate the variance of one step's privacy loss. It steers precision; no bound rests on it."""
    rate = np.asarray(sample_rate, dtype=np.float64)
    mu = 1 / np.clip(np.asarray(noise_multiplier, dtype=np.float64), 1e-20, 1e20)
    much_noise = rate**2 * np.expm1(np.minimum(mu**2, 600))
    little_noise = rate * (mu**2 + mu**4 / 4)
    return np.asarray(np.minimum(much_noise, little_noise))


def condense(phases: Sequence[Phase], limit: int) -> list[Phase]:
    """Return at most `limit` phases that are no more private than the sorted `phases`.

    Each run of neighbours is charged at its least noise and its highest rate. The cuts between
    runs go, one by one, where they save the most.
    """
    if len(phases) <= limit:
        return list(phases)
    table = np.array(phases, dtype=np.float64)
    cuts = {(0, len(phases)): _best_cut(table)}
    while len(cuts) < limit:
        start, stop = max(cuts, key=cuts.__getitem__)
        middle = start + cuts.pop((start, stop))[1]
        cuts[start, middle] = _best_cut(table[start:middle])
        cuts[middle, stop] = _best_cut(table[middle:stop])
    columns = (zip(*phases[start:stop], strict=True) for start, stop in sorted(cuts))
    return [Phase(min(sigmas), max(rates), sum(steps)) for sigmas, rates, steps in columns]


def _best_cut(run: NDArray[np.float64]) -> tuple[float, int]:
    """Return what the best cut of `run` ([phases, 3]) saves, and how many phases come before it."""
    if len(run) == 1:
        return -np.inf, 0
    heads, tails = _prefix_costs(run), _prefix_costs(run[::-1])[::-1]
    savings = heads[-1] - heads[:-1] - tails[1:]
    return float(savings.max()), int(savings.argmax()) + 1


def _prefix_costs(run: NDArray[np.float64]) -> NDArray[np.float64]:
    sigmas, rates, steps = run.T
    variances = loss_variance(np.minimum.accumulate(sigmas), np.maximum.accumulate(rates))
    return np.asarray(variances * np.cumsum(steps))
