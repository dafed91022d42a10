"""Which dtype the library computes in, and whether torch may round the inputs of an fp32 product."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from hushgrad._torch.private import fp32_precision, set_fp32_precision

# torch's settings, as (backend, operation). One that is not set follows those before it.
_SETTINGS = [("generic", "all")] + [
    (backend, operation) for backend in ("cuda", "mkldnn") for operation in ("all", "matmul", "conv", "rnn")
]
_EXACT = ("none", "ieee")
# A global and not a thread's own, since a GPU's backward pass runs on another thread.
_tf32_bans = 0


def wide_dtype(dtype: torch.dtype) -> torch.dtype:
    """The dtype of norms, sums and noise for tensors of `dtype`: fp32 or wider."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def widen(tensor: Tensor) -> Tensor:
    return tensor.to(wide_dtype(tensor.dtype))


def autocast_input(tensor: Tensor) -> Tensor:
    """Cast as autocast is about to, so that the factor that is kept is the one that was used."""
    device = "cpu" if tensor.is_cpu else tensor.device.type
    if torch.is_autocast_enabled(device) and tensor.is_floating_point() and tensor.dtype != torch.float64:
        return tensor.to(torch.get_autocast_dtype(device))
    return tensor


def product_dtype(*factors: Tensor, narrow: bool = False) -> torch.dtype:
    """The dtype of each example's product of `factors`. If `narrow`, bf16 stays bf16; fp16 has too little range."""
    dtypes = {factor.dtype for factor in factors}
    if narrow and dtypes == {torch.bfloat16}:
        return torch.bfloat16
    return torch.float64 if torch.float64 in dtypes else torch.float32


@contextmanager
def exact_fp32() -> Iterator[None]:
    """Keep torch from rounding the inputs of fp32 products to TF32 or bf16.

    torch shows only the value in force, not whether it is inherited. So the settings are changed from the most
    general one down: any that still rounds by then is explicit, and can be put back exactly.
    """
    changed = []
    try:
        for setting in _SETTINGS:
            chosen = fp32_precision(*setting)
            if chosen not in _EXACT or setting == _SETTINGS[0]:
                changed.append((setting, chosen))
                set_fp32_precision(*setting, "ieee")
        yield
    finally:
        for setting, chosen in changed:
            set_fp32_precision(*setting, chosen)


@contextmanager
def full_precision(device: torch.device) -> Iterator[None]:
    """Keep autograd, autocast and TF32 out of the torch operations in the block."""
    with exact_fp32(), torch.no_grad(), torch.autocast(device.type, enabled=False):
        yield


def allows_tf32(operation: str) -> bool:
    """Whether the user's flags let our own CUDA kernels use TF32 for a "matmul" or a "conv"."""
    return not _tf32_bans and fp32_precision("cuda", operation) == "tf32"


@contextmanager
def tf32_banned() -> Iterator[None]:
    """Keep our own kernels from using TF32, and leave torch's flags as the user's code expects to read them."""
    global _tf32_bans
    _tf32_bans += 1
    try:
        yield
    finally:
        _tf32_bans -= 1


def round_to_tf32(tensor: Tensor) -> Tensor:
    """An fp32 tensor with 10 bits of mantissa, as the CUDA kernels round it."""
    rounded = ((tensor.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    return rounded.where(tensor == tensor, tensor)
