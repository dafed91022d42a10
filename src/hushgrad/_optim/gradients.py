"""Where an update's gradients come from: `.grad`, or the sums of a private step."""

import threading
from typing import Any

import torch
from torch import Tensor

from hushgrad._core.errors import HushgradError, SettingError
from hushgrad._optim.updates import PendingNoise
from hushgrad._torch.precision import wide_dtype
from hushgrad._torch.private import pending_scale
from hushgrad._torch.shards import is_dtensor, local


class _Releases(threading.local):
    """The sums that each optimizer is to apply on this thread, or None once it has."""

    def __init__(self) -> None:
        self.pending: dict[torch.optim.Optimizer, PendingNoise | None] = {}


# Kept outside the optimizer, so that no copy or pickle of one can hold a key.
releases = _Releases()


def check_sum(param: Tensor, total: Tensor) -> None:
    shape, dtype = (local(param) if is_dtensor(param) else param).shape, wide_dtype(param.dtype)
    if total.shape != shape or total.dtype != dtype:
        raise SettingError(
            f"A private gradient is {total.dtype} of shape {tuple(total.shape)}. "
            f"Give {dtype} of its parameter's local shape, {tuple(shape)}."
        )


def ordinary_gradient(param: Any, grad: Any) -> Tensor:
    """`grad` as a plain tensor that matches the parameter's local shard."""
    if grad.layout is not torch.strided:
        raise HushgradError(
            "FusedAdam does not take sparse gradients. Build the embedding with sparse=False, or give its "
            "weight to torch.optim.SparseAdam."
        )
    if type(grad) is not Tensor and is_dtensor(grad):
        if grad.placements != param.placements:
            grad = grad.redistribute(placements=param.placements)
        grad = grad.to_local()
    plain: Tensor = grad
    return plain if plain.dtype is param.dtype else plain.to(wide_dtype(param.dtype))


def scaler_among(
    grads: None = None,
    output_params: None = None,
    scale: None = None,
    grad_norms: None = None,
    grad_scaler: torch.amp.GradScaler | None = None,
) -> torch.amp.GradScaler | None:
    """Check the arguments that DeepSpeed's and Apex's `step` take after the closure."""
    if any(value is not None for value in (grads, output_params, scale, grad_norms)):
        raise SettingError(
            "step() reads each parameter's .grad, and takes no grads, output_params, scale or grad_norms. Leave "
            "them out."
        )
    if not isinstance(grad_scaler, torch.amp.GradScaler | None):
        raise SettingError(f"grad_scaler is a {type(grad_scaler).__name__}. Give a torch.amp.GradScaler.")
    return grad_scaler


def loss_scale(optimizer: torch.optim.Optimizer, scaler: torch.amp.GradScaler | None) -> float | None:
    """The factor that `.grad` still holds, or None if it has overflowed and the step must be skipped."""
    if scaler is not None and scaler.is_enabled():
        return pending_scale(scaler, optimizer)
    if getattr(optimizer, "found_inf", False):  # scaler.step() has set these two
        return None
    scale = getattr(optimizer, "grad_scale", None)
    return 1.0 if scale is None else float(scale)
