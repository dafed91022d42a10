"""Operations whose batching rules would fix the number of examples, and so need a graph for each."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hushgrad._per_example.lockstep.level import Lockstep, in_level
from hushgrad._per_example.lockstep.shims import Rewriting
from hushgrad._per_example.lockstep.tracking import stacked
from hushgrad._per_example.rules.registry import spellings
from hushgrad._per_example.tape import is_tracked
from hushgrad._torch.private import PAD, tree_leaves
from hushgrad._torch.vmap import is_batched


class Symbolic(Rewriting):
    """Runs those on the stacked tensors. The rest of `Rewriting` costs a graph nothing."""

    def __init__(self) -> None:
        super().__init__(is_sharded=False)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        lockstep = in_level() if func in _ON_STACKS and "out" not in (kwargs or ()) else None
        if lockstep and any(isinstance(x, Tensor) and is_batched(x) for x in tree_leaves((args, kwargs))):
            with lockstep:
                output = _ON_STACKS[func](lockstep, func, *args, **(kwargs or {}))
            if output is not None:
                return lockstep.apart(output)
        return super().__torch_function__(func, types, args, kwargs)


def _after_examples(dim: int) -> int:
    return dim + (dim >= 0)


def _joined(
    lockstep: Lockstep, func: Any, tensors: Sequence[Tensor], dim: int = 0, axis: int | None = None
) -> Any:
    dims = max(tensor.dim() for tensor in tensors)  # `cat` passes over an empty tensor of one dimension
    parts = [stacked(lockstep, tensor) for tensor in tensors if tensor.dim() == dims]
    return func(parts, _after_examples(dim if axis is None else axis))


def _gather(lockstep: Lockstep, func: Any, input: Tensor, dim: int, index: Tensor, **options: Any) -> Any:
    return (
        func(stacked(lockstep, input), _after_examples(dim), lockstep.stacked(index), **options)
        if input.dim()
        else None
    )


def _by_channel(lockstep: Lockstep, func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """It acts on the last dimensions, of which there are as many as in a batch of images less two."""
    if input.dim() < 3 or kwargs.get("return_indices"):
        return None
    images = lockstep.stacked(input)
    return func(images.flatten(0, 1), *args, **kwargs).unflatten(0, images.shape[:2])


def _pad(lockstep: Lockstep, func: Any, input: Tensor, pad: Sequence[int], *args: Any, **kwargs: Any) -> Any:
    return _by_channel(lockstep, func, input, pad, *args, **kwargs) if len(pad) < 2 * input.dim() else None


def _norm(lockstep: Lockstep, func: Any, input: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A frozen one. One that trains has a rule."""
    others = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    if any(is_batched(tensor) or is_tracked(tensor) for tensor in others):
        return None
    if func is F.layer_norm:
        return func(lockstep.stacked(input), *args, **kwargs)
    return _by_channel(lockstep, func, input, *args, **kwargs)


_POOLS = [getattr(F, f"{kind}_pool{dims}d") for kind in ("max", "avg", "adaptive_max") for dims in (1, 2, 3)]
_ON_STACKS: dict[Callable[..., Any], Callable[..., Any]] = {
    **dict.fromkeys([torch.cat, torch.concat, torch.stack], _joined),
    **dict.fromkeys(spellings("gather"), _gather),
    **dict.fromkeys([*_POOLS, F.interpolate], _by_channel),
    **dict.fromkeys([F.layer_norm, F.group_norm], _norm),
    **dict.fromkeys([F.pad, PAD], _pad),
}
