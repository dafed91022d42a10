"""`prelu` and assignment, written with operations in which each example can have its own view of a parameter."""

from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from hushgrad._per_example.rules.registry import COMPOSITES, spellings
from hushgrad._per_example.tape import is_tracked


def _prelu(input: Tensor, weight: Tensor) -> Tensor:
    slopes = weight.to(input.dtype).view(-1, *[1] * (input.dim() - 2))
    return torch.where(input > 0, input, input * slopes)


def _assign(target: Tensor, index: Any, value: Any) -> Any:
    """`target[index] = parameter` as a `where`, if the index is made of slices and numbers, or is one mask."""
    if is_tracked(target) or not is_tracked(value):
        return NotImplemented
    parts = index if isinstance(index, tuple) else (index,)
    others = [place for place, part in enumerate(parts) if not isinstance(part, int | slice | EllipsisType)]
    if not others:
        target = target[index]
        mask = torch.ones_like(target, dtype=torch.bool)
    else:
        before, mask, after = parts[: others[0]], parts[others[0]], parts[others[0] + 1 :]
        if len(others) > 1 or getattr(mask, "dtype", None) is not torch.bool or ... in before:
            return NotImplemented
        target = target[(*before, *[slice(None)] * mask.dim(), *after)]
        width = target.dim() - mask.dim() - sum(isinstance(part, slice) for part in before)
        if value.numel() != value.shape[max(0, value.dim() - width) :].numel():  # one for each place
            return NotImplemented
        mask = mask.to(target.device)[(..., *[None] * width)]
    target.copy_(torch.where(mask, value, target))
    return None


COMPOSITES.update(dict.fromkeys(spellings("prelu"), _prelu))
COMPOSITES[Tensor.__setitem__] = _assign
