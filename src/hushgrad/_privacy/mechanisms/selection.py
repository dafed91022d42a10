"""What a command learns of the data before it plans its run: the size and the label names, both with noise."""

import math
import zlib
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import TypeVar

import numpy as np

from hushgrad._privacy.accounting import Phase, Spending
from hushgrad._privacy.mechanisms.keys import Keys
from hushgrad._privacy.mechanisms.scalars import noised

Row = TypeVar("Row")

_SIZE_SHARE = 0.01  # of ε
_LARGEST_COUNT_SHARE = 0.0025  # of ε
_LABEL_SHARE, LABEL_DELTA_SHARE = 0.02, 0.1  # of σ⁻², and of δ
# However large ε is, a label that only a few dozen hold is not worth publishing: it cannot be learnt.
_LEAST_LABEL_NOISE = 5.0
# In a dataset of less than this many thresholds, hardly two labels would pass. There they get a larger share.
_SMALL, _LABEL_SHARE_IF_SMALL = 4, 0.2


@dataclass(frozen=True)
class Selection:
    """The noise for releasing a dataset's size and label names. Without `label_noise`, no labels are selected.

    `head_noise` is the multiplier of one Gaussian release of the whole dataset. It pays for several such releases
    whose σ⁻² add up to its own: the mean of a model's features, and the steps that fit a head to them.
    """

    size_epsilon: float
    label_noise: float = 0.0
    label_delta: float = 0.0
    head_noise: float = 0.0

    @staticmethod
    def within(epsilon: float) -> "Selection":
        return Selection(_SIZE_SHARE * epsilon)

    @staticmethod
    def at_most(epsilon: float, delta: float, *, selects: bool) -> "Selection":
        """The most that a selection takes of ε and δ outright. Its Gaussian releases share the rest with the steps."""
        return Selection(
            (_SIZE_SHARE + _LARGEST_COUNT_SHARE) * epsilon, label_delta=LABEL_DELTA_SHARE * delta * selects
        )

    def with_labels(self, whole: float, delta: float, noised_size: int) -> "Selection":
        """A copy that pays for labels too. `whole` is the noise on one count that took all the budget."""
        noise = math.hypot(whole / math.sqrt(_LABEL_SHARE), _LEAST_LABEL_NOISE)
        usual = replace(self, label_noise=noise, label_delta=LABEL_DELTA_SHARE * delta)
        if noised_size >= _SMALL * usual.threshold:
            return usual
        return replace(usual, label_noise=whole / math.sqrt(_LABEL_SHARE_IF_SMALL))

    @property
    def spending(self) -> Spending:
        phases = tuple(Phase(noise, 1.0, 1) for noise in (self.label_noise, self.head_noise) if noise)
        return Spending(phases, self.size_epsilon, self.label_delta)

    @property
    def threshold(self) -> float:
        """A count of 1 passes it with a chance of at most `label_delta`, even once `noised` has rounded it."""
        return 1 + self.label_noise * (2**-10 - NormalDist().inv_cdf(self.label_delta))

    @property
    def least_size(self) -> int:
        """The scale of the size's noise, below which no size can be told."""
        return math.ceil(1 / self.size_epsilon)

    def noised_size(self, size: int, keys: Keys) -> int:
        """Return `size` with discrete Laplace noise. Its ε is pure, so a plan may follow it."""
        return max(size + _laplace(self.size_epsilon, keys, 0), self.least_size)

    def with_largest_count(
        self, counts: Counter[str], epsilon: float, keys: Keys | None
    ) -> tuple["Selection", int]:
        """The count of the commonest label with discrete Laplace noise, and a copy that pays for it.

        A plan may follow that count, whose ε is pure. It may not follow the selected labels: the accountant takes
        their release and the steps to be fixed together.
        """
        cost = _LARGEST_COUNT_SHARE * epsilon
        noise = _laplace(cost, keys, 1) if keys else 0
        return replace(self, size_epsilon=self.size_epsilon + cost), max(counts.values()) + noise

    def labels(self, counts: Counter[str], keys: Keys) -> list[str]:
        """Return the labels whose noised count passes the threshold, sorted by name. Each unit counts once."""
        return [
            label
            for stream, label in enumerate(sorted(counts))
            if noised(counts[label], self.label_noise, keys, 0, stream) > self.threshold
        ]


def _laplace(epsilon: float, keys: Keys, number: int) -> int:
    from hushgrad._kernels import random_words

    uniform = ((random_words(keys.sampling, number, 2) >> np.uint64(11)) + 1.0) * 2.0**-53  # in (0, 1]
    up, down = np.floor(-np.log(uniform) / epsilon)
    return int(up) - int(down)


def one_row_each(rows: Iterable[Row], owners: Iterable[Hashable] | None) -> list[Row]:
    """One row of each owner, which that owner's id and rows alone pick. Without `owners`, each row is its own."""
    if owners is None:
        return list(rows)
    of_owner: dict[Hashable, list[Row]] = {}
    for row, owner in zip(rows, owners, strict=True):
        of_owner.setdefault(owner, []).append(row)
    return [owned[zlib.crc32(ascii(owner).encode()) % len(owned)] for owner, owned in of_owner.items()]
