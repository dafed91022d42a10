"""Which groups and decay suit a plan, and what they are expected to gain. No ε rests on anything here."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from hushgrad._core.errors import SettingError
from hushgrad._privacy.accounting import MOST_NOISE, Phase, Spending, least_noise, total_bound
from hushgrad._privacy.mechanisms.correlated import variance_factor
from hushgrad._privacy.mechanisms.settings import CorrelatedNoise

# Training is taken to forget a step's noise over this share of the run.
_MEMORY = 1 / 4
# A smaller saving does not repay the second draw.
_LEAST_SAVING = 0.02
_NOTHING = Spending()
_DECAYS = sorted({round(1 - float(f"{10 ** (-power / 40):.2g}"), 6) for power in range(161)})


@dataclass(frozen=True)
class Choice:
    """Chooses the groups, the decay and the noise multiplier for a plan whose mechanism is still open."""

    dataset_size: int
    batch_size: int
    steps: int
    delta: float
    earlier: tuple[Spending, ...] = ()
    beside_steps: Spending = _NOTHING

    def settle(self, asked: CorrelatedNoise, epsilon: float | None, sigma: float) -> tuple[int, float]:
        """The groups and the decay, for a target `epsilon` or else for the multiplier `sigma`."""
        most = self.dataset_size // self.batch_size
        if asked.groups is not None and asked.groups > most:
            raise SettingError(
                f"groups is {asked.groups}, but {self.dataset_size} items make only {most} groups that can fill a "
                f"batch of {self.batch_size}. Give at most {most}, or leave it out."
            )
        groups = asked.groups or self._best_groups(asked.decay, epsilon, sigma)
        return groups, self._best_decay(groups) if asked.decay is None else asked.decay

    def sigma(self, groups: int, epsilon: float) -> float:
        """The least multiplier at which the plan, with the earlier runs, spends at most `epsilon`."""
        return _sigma(epsilon, self.delta, *self._rounds(groups), self.earlier, self.beside_steps)

    def relative_error(self, groups: int, decay: float, sigma: float) -> float | None:
        """The deviation that the noise leaves in the weights, over that of independent noise at the same ε.

        It is None where ε is next to 0 or to infinity.
        """
        if (groups, decay) == (1, 0):
            return 1.0
        if (epsilon := self._epsilon(groups, sigma)) is None:
            return None
        return sigma / self.sigma(1, epsilon) * math.sqrt(self._harm(groups, decay))

    def _rounds(self, groups: int) -> tuple[float, int]:
        return groups * self.batch_size / self.dataset_size, -(-self.steps // groups)

    def _epsilon(self, groups: int, sigma: float) -> float | None:
        """The plan's ε with the earlier runs, or None where no search for σ could find it again."""
        epsilon, least = (
            total_bound(
                [*self.earlier, self.beside_steps.after([Phase(noise, *self._rounds(groups))])], self.delta
            )
            for noise in (sigma, MOST_NOISE)
        )
        return epsilon.epsilon if max(1e-3, 1.01 * least.epsilon) < epsilon.epsilon < 1e3 else None

    def _harm(self, groups: int, decay: float) -> float:
        """The variance left in the weights at σ = 1, in units of what independent noise leaves."""
        horizon = max(1.0, _MEMORY * self.steps)
        return variance_factor(groups, decay) * (1 + decay**2 - 2 * decay * (1 - 1 / horizon))

    def _best_decay(self, groups: int) -> float:
        return min(_DECAYS, key=functools.partial(self._harm, groups))

    def _best_groups(self, decay: float | None, target: float | None, sigma: float) -> int:
        """From one group, take more for as long as they do better at the same ε."""

        def error(groups: int, epsilon: float) -> float:
            used_decay = self._best_decay(groups) if decay is None else decay
            return self.sigma(groups, epsilon) ** 2 * self._harm(groups, used_decay)

        best = 1
        for groups in self._candidates():
            if (epsilon := target or self._epsilon(best, sigma)) is None:
                break
            ratio = error(groups, epsilon) / error(best, epsilon)
            if ratio < 1 - _LEAST_SAVING:
                best = groups
            elif groups > 3 * best:  # one miss may be due to a last round that is not full
                break
        return best

    def _candidates(self) -> Iterator[int]:
        """About 2, 4, 8 and so on, each the fewest groups that need no more rounds."""
        most, groups = min(self.dataset_size // self.batch_size, self.steps), 1
        while groups < most:
            groups = min(2 * groups, most)
            yield -(-self.steps // self._rounds(groups)[1])


@functools.lru_cache(maxsize=256)
def _sigma(
    epsilon: float, delta: float, rate: float, rounds: int, earlier: tuple[Spending, ...], beside: Spending
) -> float:
    return least_noise(
        epsilon,
        delta,
        rate,
        rounds,
        lambda phases, delta: total_bound([*earlier, beside.after(phases)], delta),
    )
