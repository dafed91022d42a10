"""Examples that are as easy to detect as any can be, and the guesses of which ones were trained on."""

import math

import numpy as np
import torch.nn.functional as F
from numpy.typing import NDArray
from torch import Tensor, nn

from hushgrad._tools.audit.bounds import Guesses

Floats = NDArray[np.float64]

_FEWEST_GUESSES = 16


class Slots(nn.Module):
    """The audit's model. Slot i's gradient is (+1, −1)/√2 on element i of two parameters, and zero elsewhere.

    One parameter is a matrix and one a table, so a norm must join two kinds of gradient factors. The signs differ,
    so noise that the two share cancels.
    """

    def __init__(self, count: int) -> None:
        super().__init__()
        self.side = math.isqrt(count - 1) + 1
        self.matrix = nn.Linear(self.side, self.side, bias=False)
        self.table = nn.Embedding(self.side**2, 1)

    def forward(self, slots: Tensor) -> Tensor:
        entries = self.table(slots)
        columns = self.matrix(F.one_hot(slots % self.side, self.side).to(entries.dtype))
        difference: Tensor = columns.gather(1, slots[:, None] // self.side) - entries
        return difference[:, 0] * math.sqrt(0.5)

    @staticmethod
    def project(matrix: Tensor, table: Tensor) -> Floats:
        """A gradient's length along each slot's direction."""
        return ((matrix.flatten().double() - table.flatten().double()) * math.sqrt(0.5)).numpy()


class Observer:
    """Sees each step's noised sum along each canary, in units of C, and never who is a member."""

    def __init__(self, count: int, noise_multiplier: float, sample_rate: float) -> None:
        self._variance, self._rate = noise_multiplier**2, sample_rate
        self._log_ratio = np.zeros(count)
        self._least, self._most = np.full(count, np.inf), np.full(count, -np.inf)

    def see(self, sums: Floats) -> None:
        skipped = math.log1p(-self._rate) if self._rate < 1 else -math.inf
        self._log_ratio += np.logaddexp(skipped, math.log(self._rate) + (sums - 0.5) / self._variance)
        self._least, self._most = np.minimum(self._least, sums), np.maximum(self._most, sums)

    def scores(self) -> list[Floats]:
        """For each way of guessing, a score whose sign is the guess and whose size is its certainty.

        The likelihood ratio is the best there is against a correct mechanism. The range over the steps
        sees through noise that repeats.
        """
        ranks = (self._most - self._least).argsort().argsort()
        return [self._log_ratio - np.median(self._log_ratio), ranks - (len(ranks) - 1) / 2]


def tally(scores: Floats, members: NDArray[np.bool_]) -> list[Guesses]:
    """How well the most certain guesses did: all of them, a third, a ninth, and so on."""
    right = np.cumsum(((scores > 0) == members)[np.argsort(-np.abs(scores), kind="stable")])
    made = len(members)
    found = []
    while made >= _FEWEST_GUESSES:
        found.append(Guesses(len(members), made, int(right[made - 1])))
        made //= 3
    return found
