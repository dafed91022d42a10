"""ε for a history of steps, and the noise for a target ε. Nothing here imports torch.

The figures hold for Poisson sampling, between datasets that differ by adding or removing one example,
or by replacing one with a blank. The settings must not have been chosen from the results of the steps.
They do not hold for shuffled batches of a fixed size.
"""

from hushgrad._privacy import accounting as _accounting
from hushgrad._privacy.accounting import Phase

__all__ = ["Phase", "calibrate", "epsilon"]


def epsilon(history: _accounting.History, delta: float) -> float:
    """Return an ε for which the steps of `history` are together (ε, `delta`)-differentially private.

    `history` holds a `Phase`, or a tuple (noise_multiplier, sample_rate, steps), for each setting
    that was used, in any order. The result is 0 before any step, and inf after a step without noise.

    It is always an upper bound. It comes from the privacy loss distribution, or from a looser
    accountant where that would be too large or too imprecise. A history of more than 32 distinct
    settings is charged as 32 groups, each at its least noise and its highest rate.
    """
    return _accounting.bound(history, delta).epsilon


def calibrate(*, epsilon: float, delta: float, sample_rate: float, steps: int) -> float:
    """Return a noise multiplier with which `steps` steps spend at most `epsilon`, and within 1% of it.

    A plan that reads so little that `delta` alone covers it spends less, whatever the noise.
    """
    return _accounting.least_noise(epsilon, delta, sample_rate, steps)
