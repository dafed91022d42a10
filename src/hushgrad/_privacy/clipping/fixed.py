"""One clipping norm for the whole run."""

from dataclasses import dataclass

from hushgrad._core.errors import check_number
from hushgrad._privacy.clipping.rule import Clipping


@dataclass(frozen=True)
class FixedClipping(Clipping):
    """Scale each example's gradient down to a norm of at most `max_norm`."""

    max_norm: float

    def __post_init__(self) -> None:
        check_number("max_norm", self.max_norm)

    def _first_norm(self) -> float:
        return float(self.max_norm)
