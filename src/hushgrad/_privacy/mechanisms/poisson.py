"""DP-SGD: Poisson sampling, independent Gaussian noise, and the accounting that holds for those two."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

from hushgrad._privacy.accounting import Phase
from hushgrad._privacy.mechanisms.keys import Keys

if TYPE_CHECKING:
    from hushgrad._kernels import Noise


@dataclass(frozen=True)
class PoissonDPSGD:
    """Plain DP-SGD. The sampler, the noise and the charge all read the same three numbers, so they cannot disagree."""

    dataset_size: int
    batch_size: int  # expected, over all processes
    noise_multiplier: float
    true_size: int | None = field(default=None, repr=False)  # where `dataset_size` only sets the rate
    sampler: ClassVar[str] = "poisson"

    @property
    def sample_rate(self) -> float:
        return self.batch_size / self.dataset_size

    def sample(self, keys: Keys, number: int) -> NDArray[np.int64]:
        """The indices of one sample, ascending. No `number` may serve two steps."""
        return poisson_sample(keys.sampling, number, self.true_size or self.dataset_size, self.sample_rate)

    def noise(self, keys: Keys, step: int, std: float) -> Callable[[int, int], "Noise"]:
        """From a parameter's stream and its first element here, to its noise and the division by the batch size."""
        from hushgrad._kernels import Noise

        return lambda stream, offset: Noise(keys.noise, step, stream, offset, std, self.batch_size)

    def cost(self, steps: int) -> Phase:
        """What `steps` steps are charged as."""
        return Phase(self.noise_multiplier, self.sample_rate, steps)


def poisson_sample(key: bytes, number: int, dataset_size: int, rate: float) -> NDArray[np.int64]:
    """The indices, ascending, of a sample that holds each item independently with probability `rate`.

    The gaps between the items of such a sample are geometric. Only they are drawn, so the cost follows the batch.
    """
    from hushgrad._kernels import random_words

    if rate == 1:
        return np.arange(dataset_size)
    count = int(1.1 * rate * dataset_size) + 16
    while True:
        uniform = ((random_words(key, number, count) >> np.uint64(11)) + 1.0) * 2.0**-53  # in (0, 1]
        gaps = np.minimum(np.log(uniform) / math.log1p(-rate), dataset_size).astype(np.int64) + 1
        indices = np.cumsum(gaps) - 1
        if indices[-1] >= dataset_size:
            return indices[: np.searchsorted(indices, dataset_size)]
        count *= 2
