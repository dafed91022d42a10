"""A clipping norm that follows a quantile of the norms (Andrew et al. 2021, arXiv 1905.03871)."""

import math
from dataclasses import dataclass

from hushgrad._core.errors import SettingError, check_number
from hushgrad._privacy.clipping.rule import Clipping


@dataclass(frozen=True)
class AdaptiveClipping(Clipping):
    """After each step, move the clipping norm C towards the `target_quantile` of the examples' gradient norms.

    The step also releases s = Σᵢ(1[‖gᵢ‖ ≤ C] − ½) + N(0, `count_noise_std`²), and then
    C ← clamp(C·exp(−`learning_rate`·(½ + s/B − `target_quantile`)), `floor`, `ceiling`).
    The gradients get a little more noise to pay for s, so ε is that of a fixed C.
    `count_noise_std` defaults to max(B/20, 2σ), and to 0 when σ is 0. It must exceed σ/2.
    """

    initial_norm: float = 1.0
    target_quantile: float = 0.5
    learning_rate: float = 0.2
    floor: float = 1e-3
    ceiling: float = 1e8
    count_noise_std: float | None = None

    def __post_init__(self) -> None:
        check_number("floor", self.floor)
        check_number("ceiling", self.ceiling, low=self.floor, closed=True)
        check_number("initial_norm", self.initial_norm, low=self.floor, high=self.ceiling, closed=True)
        check_number("target_quantile", self.target_quantile, high=1.0, closed=True)
        check_number("learning_rate", self.learning_rate, closed=True)
        if self.count_noise_std is not None:
            check_number("count_noise_std", self.count_noise_std, closed=True)

    def _first_norm(self) -> float:
        return float(self.initial_norm)

    def _share_noise(self, noise_multiplier: float, batch_size: float) -> tuple[float, float]:
        std = self.count_noise_std
        if noise_multiplier == 0:
            return 0.0, std or 0.0
        if std is None:
            std = max(batch_size / 20, 2 * noise_multiplier)
        if std <= noise_multiplier / 2:
            raise SettingError(
                f"count_noise_std={std:g} would spend the whole budget on the count. Give more than half the "
                f"noise multiplier of {noise_multiplier:g}, or leave it out."
            )
        return noise_multiplier / math.sqrt(1 - (noise_multiplier / (2 * std)) ** 2), std

    def _next_norm(self, clipping_norm: float, unclipped_share: float) -> float:
        exponent = -self.learning_rate * (unclipped_share - self.target_quantile)
        return float(min(max(clipping_norm * math.exp(min(exponent, 700.0)), self.floor), self.ceiling))
