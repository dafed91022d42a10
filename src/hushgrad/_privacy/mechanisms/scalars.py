"""Releasing a single noised number."""

import math

from hushgrad._privacy.mechanisms.keys import Keys

# A grid's spacing is at most 2⁻¹⁰ of the deviation, so that each cell holds hundreds of the draw's possible values.
_GRID_BITS = 11


def grid_spacing(std: float) -> float:
    """The power of two to which a value with noise of deviation `std` is rounded."""
    return math.ldexp(1.0, math.frexp(std)[1] - _GRID_BITS)


def noised(total: float, std: float, keys: Keys, step: int, stream: int) -> float:
    """`total` plus independent Gaussian noise, rounded to a grid that depends on `std` alone.

    A draw has 24 bits and a Python number has 53. Unrounded, only the true total would leave a difference that is a
    possible draw, so anyone could find it by trying the candidates.
    """
    import torch

    from hushgrad._kernels import Noise, add_noise

    if not std:
        return total
    held = torch.tensor([total], dtype=torch.float64, device="cpu")
    add_noise([held], [Noise(keys.noise, step, stream, 0, std, 1.0)])
    value, spacing = float(held), grid_spacing(std)
    return value - math.remainder(value, spacing) if spacing and math.isfinite(value) else value
