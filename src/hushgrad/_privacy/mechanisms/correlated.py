"""Correlated noise with cyclic Poisson sampling. docs/correlated-noise.md gives the argument for its ε."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from numpy.typing import NDArray

from hushgrad._privacy.accounting import Phase
from hushgrad._privacy.mechanisms.keys import Keys
from hushgrad._privacy.mechanisms.poisson import poisson_sample

if TYPE_CHECKING:
    from hushgrad._kernels import Noise

_ITEMS_AT_ONCE = 1 << 20
# Who is in which group is as secret as the keys that decide it, and goes when they do.
_members: "weakref.WeakKeyDictionary[Keys, list[NDArray[Any]]]" = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class CorrelatedDPSGD:
    """DP-SGD with correlated noise. Groups take turns, one step each in a round. A new key restarts both."""

    dataset_size: int
    batch_size: int  # expected, over all processes
    noise_multiplier: float  # the σ that each round is charged at
    groups: int
    decay: float
    true_size: int | None = field(default=None, repr=False)  # where `dataset_size` only sets the rate
    sampler: ClassVar[str] = "cyclic_poisson"

    @property
    def sample_rate(self) -> float:
        """The rate of Poisson sampling within the group whose turn it is."""
        return self.groups * self.batch_size / self.dataset_size

    def sample(self, keys: Keys, number: int) -> NDArray[np.int64]:
        """The indices of step `number`'s sample, ascending."""
        if keys not in _members:
            _members[keys] = draw_groups(keys.groups, self.true_size or self.dataset_size, self.groups)
        group = _members[keys][(number - keys.first_step) % self.groups]
        return group[poisson_sample(keys.sampling, number, len(group), self.sample_rate)].astype(np.int64)

    def noise(self, keys: Keys, step: int, std: float) -> Callable[[int, int], "Noise"]:
        """As `PoissonDPSGD.noise`. `std` is what independent noise would need, and is scaled up here."""
        from hushgrad._kernels import Noise

        std *= math.sqrt(variance_factor(self.groups, self.decay))
        decay = self.decay if step > keys.first_step else 0.0
        return lambda stream, offset: Noise(
            keys.noise, step, stream, offset, std, self.batch_size, 0.0, decay
        )

    def cost(self, steps: int) -> Phase:
        """What the first `steps` steps under one key are charged as: every round that has begun."""
        return Phase(self.noise_multiplier, self.sample_rate, -(-steps // self.groups))


def variance_factor(groups: int, decay: float) -> float:
    """Λ: with draws of variance σ²Λ, the noise holds an independent N(0, σ²) at each step of any one group."""
    return (1 + decay**groups) / ((1 - decay**groups) * (1 - decay**2))


def draw_groups(key: bytes, dataset_size: int, groups: int) -> list[NDArray[Any]]:
    """Each group's indices, ascending. Every item draws its group uniformly, whatever the others draw."""
    from hushgrad._kernels import random_words

    labels = np.empty(dataset_size, np.min_scalar_type(groups))
    for number, start in enumerate(range(0, dataset_size, _ITEMS_AT_ONCE)):
        part = labels[start : start + _ITEMS_AT_ONCE]
        part[:] = random_words(key, number, len(part)) % np.uint64(groups)
    ends = np.cumsum(np.bincount(labels, minlength=groups))
    return np.split(labels.argsort(kind="stable").astype(np.min_scalar_type(dataset_size)), ends[:-1])
