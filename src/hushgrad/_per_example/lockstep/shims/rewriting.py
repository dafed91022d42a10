"""Everyday code that `vmap` refuses. A function mode slows every call, so it serves only the models that need it."""

from collections.abc import Callable
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hushgrad._per_example.lockstep.level import in_level
from hushgrad._per_example.tape import is_tracked
from hushgrad._torch.vmap import is_batched

# Their results may have an example's values written into them, so each example needs its own.
_FACTORIES = frozenset(
    {
        *(getattr(torch, name + like) for name in ("zeros", "ones", "full") for like in ("", "_like")),
        *(Tensor.new_zeros, Tensor.new_ones, Tensor.new_full, Tensor.clone, torch.clone, Tensor.repeat),
    }
)
_UNINITIALISED = frozenset({torch.empty, torch.empty_like, Tensor.new_empty})


class Rewriting(TorchFunctionMode):
    """Under FSDP2, which gathers weights into empty tensors, those stay shared."""

    def __init__(self, is_sharded: bool) -> None:
        super().__init__()
        self._factories = _FACTORIES if is_sharded else _FACTORIES | _UNINITIALISED

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if (
            func in _BY_MASK
            and in_level()
            and (result := _BY_MASK[func](*args, **(kwargs or {}))) is not NotImplemented
        ):
            return result
        result = func(*args, **(kwargs or {}))
        is_shared = func in self._factories and type(result) is Tensor and not is_batched(result)
        if is_shared and (lockstep := in_level()) and not (is_tracked(result) or result.requires_grad):
            with lockstep:
                return lockstep.apart(lockstep.stacked(result).clone(memory_format=torch.contiguous_format))
        return result


def _is_mask(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype is torch.bool and is_batched(value)


def _places(mask: Tensor) -> tuple[Tensor, ...]:
    """As `nonzero(as_tuple=True)`. Examples with the same number of places run together."""
    flat = mask.flatten() != 0
    return torch.unravel_index((~flat).byte().argsort(stable=True)[: int(flat.sum())], mask.shape)


def _nonzero(input: Tensor, *others: Any, as_tuple: bool = False, **options: Any) -> Any:
    if others or options or not (is_batched(input) and input.dim()):
        return NotImplemented
    return _places(input) if as_tuple else torch.stack(_places(input), 1)


def _without_masks(index: Any) -> Any:
    parts = index if isinstance(index, tuple) else (index,)
    if not any(_is_mask(part) and part.dim() for part in parts):
        return NotImplemented
    return tuple(found for part in parts for found in (_places(part) if _is_mask(part) else (part,)))


def _picked(tensor: Tensor, index: Any) -> Any:
    return NotImplemented if (places := _without_masks(index)) is NotImplemented else tensor[places]


def _assigned(target: Tensor, index: Any, value: Any) -> Any:
    """`target[mask] = value` is a `where`, if all the places that the mask picks get the same value."""
    parts = index if isinstance(index, tuple) else (index,)
    others = [place for place, part in enumerate(parts) if not isinstance(part, int | slice | EllipsisType)]
    if len(others) == 1 and _is_mask(mask := parts[others[0]]):
        before, after = parts[: others[0]], parts[others[0] + 1 :]
        view = target[(*before, *[slice(None)] * mask.dim(), *after)]
        slices = sum(isinstance(part, slice) for part in (after if ... in before else before))
        width = slices if ... in before else view.dim() - mask.dim() - slices
        if (
            not isinstance(value, Tensor)
            or value.numel() == value.shape[max(0, value.dim() - width) :].numel()
        ):
            if isinstance(value, Tensor):
                value = value.reshape(value.shape[max(0, value.dim() - width) :])
            view.copy_(torch.where(mask[(..., *[None] * width)], value, view))
            return None
    return (
        NotImplemented
        if (places := _without_masks(index)) is NotImplemented
        else target.__setitem__(places, value)
    )


_BY_MASK: dict[Callable[..., Any], Callable[..., Any]] = {
    **dict.fromkeys([torch.nonzero, Tensor.nonzero], _nonzero),
    torch.where: lambda *args, **kwargs: _nonzero(*args, as_tuple=True, **kwargs) if args else NotImplemented,
    Tensor.__getitem__: _picked,
    Tensor.__setitem__: _assigned,
}
