"""What hushgrad raises and warns with, and the checks of numeric settings."""

import math
import numbers


class HushgradError(Exception):
    """A refusal. Its message names the cause and the remedy."""


class SettingError(HushgradError, ValueError):
    """An argument that is out of range, of the wrong kind, or at odds with another."""


class BudgetExhaustedError(HushgradError):
    """A step was asked for after the last one of the plan."""


class NotPicklableError(HushgradError, TypeError):
    """An object that holds a secret key was pickled. It is a TypeError, which code that tries pickling expects."""


class PeerError(HushgradError):
    """Another process raised."""


class PeerOutOfMemoryError(PeerError):
    """All the processes that raised had run out of memory."""


class FallbackWarning(UserWarning):
    """Examples run one at a time, or their losses alone are not the loss as written. A filter can make it raise."""


def check_number(
    name: str, value: object, *, low: float = 0.0, high: float = math.inf, closed: bool = False
) -> float:
    """Return `value` if it is finite and between `low` and `high`; `closed` admits those two."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        number = float(value)
        if math.isfinite(number) and (low <= number <= high if closed else low < number < high):
            return number
    wanted = f"{'of at least' if closed else 'above'} {low:g}"
    if high < math.inf:
        wanted += f" and {'at most' if closed else 'below'} {high:g}"
    raise SettingError(f"{name} is {value!r}. Give a finite number {wanted}.")


def check_count(name: str, value: object, *, low: int = 1) -> int:
    """Return `value` if it is a whole number of at least `low`."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= low:
        return int(value)
    raise SettingError(f"{name} is {value!r}. Give a whole number of at least {low}.")
