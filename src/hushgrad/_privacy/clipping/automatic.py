"""Normalised gradients, with no clipping norm to tune."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from hushgrad._core.errors import check_number
from hushgrad._privacy.clipping.rule import Clipping


@dataclass(frozen=True)
class AutomaticClipping(Clipping):
    """Divide each example's gradient by its norm plus `stability`. The clipping norm is 1."""

    stability: float = 0.01

    def __post_init__(self) -> None:
        check_number("stability", self.stability)

    def _first_norm(self) -> float:
        return 1.0

    def _scales(self, clipping_norm: float) -> Sequence[float]:
        return (self.stability,)

    def _clip_factors(self, norms: Tensor, clipping_norm: float) -> Tensor:
        return clipping_norm / (norms + self.stability)
