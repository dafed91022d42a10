"""What a user may ask of the mechanism, beside its budget."""

import math
from dataclasses import dataclass
from numbers import Real

from hushgrad._core.errors import SettingError, check_count, check_number


@dataclass(frozen=True)
class CorrelatedNoise:
    """Noise that is partly taken back at the next step, and so does less harm at the same ε.

    Each item is put in one of b secret groups, which take turns. Step t's noise is s·C·(zₜ − λ·zₜ₋₁), with
    s = σ·√((1 + λᵇ) / ((1 − λᵇ)(1 − λ²))). A round of b steps is charged as one Poisson-sampled Gaussian, of
    rate b·B/N and multiplier σ. The argument for that extends a published theorem, and has not been peer-reviewed.

    Args:
        groups: b, at most len(dataset) / batch_size. By default it is chosen from the plan.
        decay: λ, at least 0 and below 1. By default it is the best for that many groups.
    """

    groups: int | None = None
    decay: float | None = None

    def __post_init__(self) -> None:
        if self.groups is not None:
            object.__setattr__(self, "groups", check_count("groups", self.groups))
        if self.decay is not None:
            if isinstance(self.decay, bool) or not (isinstance(self.decay, Real) and 0 <= self.decay < 1):
                raise SettingError(
                    f"decay is {self.decay!r}. Give a number of at least 0 and below 1, or leave it out."
                )
            object.__setattr__(self, "decay", float(self.decay))


@dataclass(frozen=True)
class PrivateLoss:
    """Release each step's mean loss with noise, inside the run's ε.

    With L = `max_loss`, the step releases L/2 + (Σᵢ(clamp(lossᵢ, 0, L) − L/2) + N(0, (σL/2)²/`share`)) / B.
    To pay for it, the gradients get 1/√(1 − `share`) times the noise: 1% more by default.

    Args:
        max_loss: a greater loss counts as this much, and a negative one as 0. Choose it without the data.
        share: the part of σ⁻² that goes to the loss.
    """

    max_loss: float
    share: float = 0.02

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_loss", check_number("max_loss", self.max_loss))
        object.__setattr__(self, "share", check_number("share", self.share))
        if self.share >= 1:
            raise SettingError(
                f"share is {self.share:g}, which leaves the gradient none of the budget. Give a number below 1."
            )

    def _share_noise(self, noise_multiplier: float) -> tuple[float, float]:
        """The multiplier for the rest of the step and the sum's deviation, which together cost `noise_multiplier`."""
        std = self.max_loss / 2 * noise_multiplier / math.sqrt(self.share)
        return noise_multiplier / math.sqrt(1 - self.share), std
