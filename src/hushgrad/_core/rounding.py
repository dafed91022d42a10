"""How ε and the noise are written down."""

import decimal
import math


def round_up(value: float) -> str:
    """Return five digits, rounded up: that is the safe side for both ε and the noise."""
    rounded = decimal.Context(prec=5, rounding=decimal.ROUND_CEILING).create_decimal(value)
    return f"{float(rounded):.5g}"


def for_json(epsilon: float) -> float | str:
    """Return ε as a JSON value. JSON has no infinity, and a null could be taken for zero."""
    return epsilon if math.isfinite(epsilon) else "Infinity"
