"""Flat ids, of which each example has its own number, and the bags that they make."""

from typing import Any

import torch
from torch import Tensor

from hushgrad._per_example.lockstep.level import Lockstep, current
from hushgrad._torch.private import without_interception
from hushgrad._torch.vmap import is_batched, without_values

_ABOUT = frozenset({"dim", "ndim", "dtype", "device", "layout", "is_floating_point", "requires_grad"})
_ABOUT |= {"is_cpu", "is_cuda", "is_nested", "is_sparse"}
_ELEMENTWISE = frozenset(
    {
        *("to", "cpu", "cuda", "long", "int", "float", "double", "contiguous", "clone", "detach", "flatten"),
        *("add", "sub", "mul", "div", "remainder", "fmod", "floor_divide", "clamp", "clamp_min", "clamp_max"),
        *("__mod__", "__floordiv__", "abs", "eq", "ne", "gt", "ge", "lt", "le", "ones_like", "log1p", "sqrt"),
    }
)


class Ragged(Tensor):
    """It stands for one example's 1-D tensor. It has no size, and allows only what keeps the examples apart."""

    flat: Tensor  # all examples' values, one example after another
    lengths: Tensor  # [examples]
    lockstep: Lockstep

    @staticmethod
    def of(flat: Tensor, lengths: Tensor, lockstep: Lockstep) -> "Ragged":
        made: Ragged = without_values(Ragged, flat)
        made.flat, made.lengths, made.lockstep = flat, lengths.to(flat.device), lockstep
        return made

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = func.__self__.__name__ if func.__name__ == "__get__" else func.__name__, kwargs or {}
        given: list[Any] = [*args, *kwargs.values()]
        first, others = given[0], given[1:]
        if name in _ABOUT:
            with without_interception():
                return func(*args, **kwargs)
        if name in _ELEMENTWISE and args and not any(isinstance(other, Tensor) for other in others):
            return Ragged.of(func(first.flat, *args[1:], **kwargs), first.lengths, first.lockstep)
        if name == "cat" and all(isinstance(part, Ragged) and part.lockstep is current() for part in first):
            return _joined(first)
        return cls.__torch_dispatch__(func, types)

    @classmethod
    def __torch_dispatch__(cls, *_: Any, **__: Any) -> Any:
        lockstep = current() or Lockstep()
        lockstep.needs_values = True
        lockstep.refuse("flat ids are used other than in an EmbeddingBag")


def _joined(parts: list[Ragged]) -> Ragged:
    with (lockstep := parts[0].lockstep):
        owners = torch.cat(
            [torch.repeat_interleave(part.lengths, output_size=len(part.flat)) for part in parts]
        )
        flat = torch.cat([part.flat for part in parts])[owners.argsort(stable=True)]
        return Ragged.of(flat, torch.stack([part.lengths for part in parts]).sum(0), lockstep)


def is_per_example(value: object) -> bool:
    return isinstance(value, Tensor) and (type(value) is Ragged or is_batched(value))


def flattened(lockstep: Lockstep, values: Tensor) -> tuple[Tensor, Tensor]:
    """All examples' values of a 1-D tensor, and how many each has. Call it outside the level."""
    if isinstance(values, Ragged):
        if values.lockstep is not lockstep:
            lockstep.is_stale = True
            lockstep.refuse("flat ids of an earlier pass are used")
        return values.flat, values.lengths
    stacked = lockstep.stacked(values)
    return stacked.flatten(), torch.full((lockstep.size,), stacked.shape[1], device=stacked.device)


def joined_offsets(offsets: Tensor, lengths: Tensor, include_last_offset: bool) -> tuple[Tensor, bool]:
    """From each example's offsets [examples, bags] to those within all ids, and whether they were well formed.

    Whatever they are, no bag reaches into another example's ids. Only on the CPU are they also checked.
    """
    ends = lengths[:, None]
    within = offsets.clamp(max=ends).clamp_(min=0).cummax(1).values
    within[:, :1] = 0
    if include_last_offset:
        within[:, -1:] = ends
    is_well_formed = not offsets.is_cpu or bool((within == offsets).all())
    starts = within[:, : offsets.shape[1] - include_last_offset] + (ends.cumsum(0) - ends)
    return starts.flatten(), is_well_formed and starts.shape[1] > 0
