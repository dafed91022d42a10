"""The attacks that are peculiar to correlated noise."""

import math
from collections.abc import Iterable

import numpy as np

from hushgrad._tools.audit.canaries import Floats


def log_ratios(sums: Floats, scale: float, groups: int, decay: float, rate: float) -> Floats:
    """From sums [steps, canaries] with noise `scale`·(zₜ − `decay`·zₜ₋₁), how much likelier each is for a member.

    The canary's group is unknown, and it takes each of that group's steps with probability `rate`. Each step is
    judged with the others at their mean, which is exact at a rate of 1.
    """
    from scipy.signal import lfilter
    from scipy.special import logsumexp

    def weighed(values: Floats) -> Floats:
        """Times the inverse of the noise's covariance."""
        white = lfilter([1 / scale], [1, -decay], values, axis=0)
        return np.asarray(lfilter([1 / scale], [1, -decay], white[::-1], axis=0)[::-1])

    steps, evidence = len(sums), weighed(sums)
    alone = np.cumsum(decay ** (2.0 * np.arange(steps)))[::-1] / scale**2  # the diagonal of that inverse
    skipped = math.log1p(-rate) if rate < 1 else -math.inf
    by_group = []
    for group in range(groups):
        in_group = np.arange(steps) % groups == group
        expected = (alone + rate * (weighed(in_group.astype(np.float64)) - alone))[in_group, None] / 2
        by_group.append(np.logaddexp(skipped, math.log(rate) + evidence[in_group] - expected).sum(0))
    return np.asarray(logsumexp(by_group, axis=0))


def keeps_groups(noiseless_sums: Iterable[Floats], groups: int) -> bool:
    """Whether the steps that each canary took are all a whole number of rounds apart."""
    taken = np.array([sums > 0.5 for sums in noiseless_sums])
    return bool(np.sum([taken[group::groups].any(0) for group in range(groups)], axis=0).max() <= 1)
