"""A parameter group's settings: their checks, and the scalars that the kernels get from them."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

from hushgrad._core.errors import SettingError, check_number
from hushgrad._kernels import Coefficients

_STATE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# A group has these only where they were given.
MOMENT_DTYPES = ("exp_avg_dtype", "exp_avg_sq_dtype")


class Settings(NamedTuple):
    """One parameter group's settings, checked."""

    lr: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float
    bias_correction: bool
    adam_w_mode: bool
    moment_dtypes: tuple[torch.dtype, torch.dtype]
    master_weights: bool
    noise_correction: bool
    noise_floor: float

    def coefficients(self, step: int, noise_variance: float) -> Coefficients:
        """For update number `step`, counted from 1. `noise_variance` is the noise's share of v."""
        c1 = 1 - self.beta1**step if self.bias_correction else 1.0
        c2 = 1 - self.beta2**step if self.bias_correction else 1.0
        return Coefficients(
            coupled_decay=0.0 if self.adam_w_mode else self.weight_decay,
            decoupled_decay=self.lr * self.weight_decay if self.adam_w_mode else 0.0,
            beta1=self.beta1,
            rest1=1 - self.beta1,
            beta2=self.beta2,
            rest2=1 - self.beta2,
            step_size=self.lr * math.sqrt(c2) / c1,
            eps=self.eps * math.sqrt(c2),
            noise_variance=noise_variance,
            floor=self.noise_floor * noise_variance,
        )


def read_settings(group: Mapping[str, Any], *, scheduled: bool = False) -> Settings:
    """Check `group`. A `scheduled` rate may be negative: rounding can end a schedule just below zero."""
    if group.get("amsgrad"):
        raise SettingError("FusedAdam has no AMSGrad variant. Leave amsgrad=False, or use torch.optim.Adam.")
    if group.get("maximize"):
        raise SettingError("FusedAdam only minimises. Negate the loss instead of setting maximize=True.")
    try:
        beta1, beta2 = (_number("A beta", beta, high=1.0) for beta in group["betas"])
    except (TypeError, ValueError):
        beta1 = beta2 = 1.0
    if beta1 == 1 or beta2 == 1:
        raise SettingError(f"betas is {group['betas']!r}. Give two numbers of at least 0 and below 1.")
    for name in ("state_dtype", *MOMENT_DTYPES):
        if name in group and group[name] not in _STATE_DTYPES:
            raise SettingError(
                f"{name} is {group[name]!r}. Give torch.float32, torch.bfloat16 or torch.float16."
            )
    first, second = (group.get(name, group["state_dtype"]) for name in MOMENT_DTYPES)
    return Settings(
        _number("lr", group["lr"], low=-math.inf if scheduled else 0.0),
        beta1,
        beta2,
        _number("eps", group["eps"]),
        _number("weight_decay", group["weight_decay"]),
        bool(group["bias_correction"]),
        bool(group["adam_w_mode"]),
        (first, second),
        bool(group["master_weights"]),
        bool(group["noise_correction"]),
        check_number("noise_floor", group["noise_floor"]),
    )


def _number(name: str, value: object, *, low: float = 0.0, high: float = math.inf) -> float:
    if isinstance(value, torch.Tensor) and value.numel() == 1:
        value = value.item()
    return check_number(name, value, low=low, high=high, closed=True)
