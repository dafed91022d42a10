"""Launching a product kernel, and telling which of its compiled variants that will run."""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

# Triton compiles no variants for the arguments of these names, which change from one batch or launch to the next.
UNSPECIALISED = ["accumulate", "batch", "each", "first", "images", "pieces", "stride"]
# Norms and sums need not agree with another backend in every bit, and a fused multiply-add is the more exact.
OPTIONS = {"enable_fp_fusion": True}


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, warps: int, stages: int) -> None:
    """Queue `kernel` on the device of its first argument."""
    with torch.cuda.device_of(args[0]):
        kernel[grid](*args, num_warps=warps, num_stages=stages, **OPTIONS)


def variant(kernel: Any, args: tuple[Any, ...], warps: int, stages: int) -> Hashable:
    """Two launches with the same variant run the same binary."""
    traits = [trait(value) for trait, value in zip(_traits(kernel.fn), args, strict=True)]
    return kernel.fn, warps, stages, *traits


@functools.cache
def _traits(function: Callable[..., None]) -> list[Callable[[Any], object]]:
    """For each argument, what Triton looks at."""
    return [
        _itself if argument.annotation is tl.constexpr else type if name in UNSPECIALISED else _specialisation
        for name, argument in inspect.signature(function).parameters.items()
    ]


def _itself(value: object) -> object:
    return value


def _specialisation(value: object) -> object:
    if type(value) is int:
        return value == 1, value % 16 == 0, value < 2**31
    if isinstance(value, Tensor):
        return value.dtype, value.data_ptr() % 16 == 0
    return type(value)
