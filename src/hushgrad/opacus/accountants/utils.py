"""The noise for a target ε."""

from typing import Any

from hushgrad._core.errors import SettingError, check_number
from hushgrad._privacy.accounting import steps_for
from hushgrad.opacus._accountant import calibrate
from hushgrad.opacus._left_out import refuse_arguments

__all__ = ["get_noise_multiplier"]


def get_noise_multiplier(
    *,
    target_epsilon: float,
    target_delta: float,
    sample_rate: float,
    epochs: float | None = None,
    steps: int | None = None,
    accountant: str = "rdp",
    **unsupported: Any,
) -> float:
    """A σ that spends at most `target_epsilon`, and within 1% of it, in `steps` or in ceil(epochs / sample_rate)."""
    refuse_arguments(unsupported)
    if (epochs is None) == (steps is None):
        raise SettingError("Give exactly one of epochs and steps: the length of the run decides its ε.")
    if steps is None:
        steps = steps_for(check_number("epochs", epochs) / check_number("sample_rate", sample_rate), 1, 1)
    return calibrate(accountant, target_epsilon, target_delta, sample_rate, steps)
