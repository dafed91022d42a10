"""Releasing histograms with Gaussian noise, several from one budget."""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from statistics import NormalDist
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from hushgrad._privacy.mechanisms.keys import Keys
from hushgrad._privacy.mechanisms.scalars import grid_spacing

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

# However large ε is, and even without privacy, a value that fewer hold is not published.
_LEAST_THRESHOLD = 20.0


class Histograms:
    """Releases histograms, each of which one unit of privacy moves by at most 1 in L2 norm.

    A release with a `share` s has noise of deviation `noise` / √s. The σ⁻² of Gaussian releases add up, even where
    each is chosen from those before it. So shares that add up to 1 cost as much as one Gaussian release with the
    multiplier `noise`, plus `delta`. Objects with the same `keys` need different `number`s. Without `keys`, as in a
    dry run, no noise is drawn.
    """

    def __init__(self, noise: float, delta: float, keys: Keys | None, number: int = 0) -> None:
        self._noise, self._delta, self._keys, self._number = noise, delta, keys, number
        self._shares: list[float] = []

    @property
    def share_left(self) -> float:
        return 1 - math.fsum(self._shares)

    def std(self, share: float) -> float:
        return self._noise / math.sqrt(share)

    def threshold(self, share: float) -> float:
        """A count of 1 passes it with a chance of at most `share` × `delta`, even once it has been rounded."""
        if not (std := self.std(share)):
            return _LEAST_THRESHOLD
        return max(1 + _spacing(std) - std * NormalDist().inv_cdf(share * self._delta), _LEAST_THRESHOLD)

    def counts(self, counts: Sequence[int], share: float) -> list[int]:
        """Noise the counts of a public list of cells. Each unit has counted in one at most."""
        spacing = _spacing(self.std(share))
        noised = self._noised(np.array(counts, dtype=np.float64), share)
        return [int(count) * spacing for count in np.round(noised / spacing).tolist()]

    def sums(self, units: Iterable[Mapping[int, int]], size: int, share: float) -> NDArray[np.float64]:
        """Noise a public list of `size` cells, to which each unit adds its positive weights, scaled to a norm of 1."""
        sums = np.zeros(size)
        for weights in units:
            norm = math.hypot(*weights.values())
            sums[list(weights)] += [weight / norm for weight in weights.values()]
        noised, spacing = self._noised(sums, share), grid_spacing(self.std(share))
        noised /= spacing
        return np.multiply(noised.round(out=noised), spacing, out=noised)

    def common(self, counts: Mapping[Key, int], share: float) -> dict[Key, int]:
        """Noise the counts of values from the data, and return those that pass the threshold, the largest first."""
        values, threshold = sorted(counts, key=repr), self.threshold(share)
        noised = zip(values, self.counts([counts[value] for value in values], share), strict=True)
        return dict(sorted((pair for pair in noised if pair[1] > threshold), key=lambda pair: -pair[1]))

    def _noised(self, exact: NDArray[np.float64], share: float) -> NDArray[np.float64]:
        """Spend `share`, and add its noise in place. The caller rounds the result to a grid."""
        import torch

        from hushgrad._kernels import Noise, add_noise

        assert share <= self.share_left + 1e-12, "The releases would cost more than is charged."
        self._shares.append(share)
        if self._keys and (std := self.std(share)) and len(exact):
            noise = Noise(self._keys.noise, self._number, len(self._shares), 0, std, 1.0)
            add_noise([torch.from_numpy(exact)], [noise])
        return exact


def tally(counts: Mapping[Value, int], place: Callable[[Value], Key | None]) -> Counter[Key]:
    """The histogram in which each value counts at its `place`, or nowhere. It moves no further than `counts` does."""
    found: Counter[Key] = Counter()
    for value, count in counts.items():
        if (key := place(value)) is not None:
            found[key] += count
    return found


def _spacing(std: float) -> int:
    return max(1, int(grid_spacing(std)))
