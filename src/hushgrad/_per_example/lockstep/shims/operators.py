"""Kernels that run before an operator's batching rule. They are added once, and do nothing outside a pass."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hushgrad._per_example.lockstep.level import Lockstep, in_level
from hushgrad._per_example.lockstep.shims.patches import patch
from hushgrad._torch import vmap
from hushgrad._torch.private import is_tracing

_attention: Callable[..., Tensor] = torch.nn.functional.scaled_dot_product_attention
# They raise if any example's values are unfit, and code that caught the error would branch on all examples.
_RAISING = (
    *("_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_eig", "multinomial"),
    *(
        "embedding",
        "gather",
        "index.Tensor",
        "index_select",
        "nll_loss_forward",
        "scatter.src",
        "scatter.value",
    ),
)


def add_kernels(device: str) -> None:
    _add_own_kernels()
    if torch.is_autocast_enabled(device):
        _add_autocast_kernels(device)


@functools.cache
def _add_own_kernels() -> None:
    vmap.silence_fallback_warnings()
    kernels: dict[str, Callable[..., Any]] = {
        "item": _number,
        "_local_scalar_dense": _number,
        "is_nonzero": lambda lockstep, usual, x: bool(lockstep.agreed(x != 0)),
        "equal": lambda lockstep, usual, x, y: x.shape == y.shape and bool((x == y).all()),
        "allclose": lambda lockstep, usual, *args, **kwargs: bool(torch.isclose(*args, **kwargs).all()),
        # torch's own rules for these two answer for the whole batch.
        "_is_all_true": lambda lockstep, usual, x: x.all(),
        "_is_any_true": lambda lockstep, usual, x: x.any(),
        "scaled_dot_product_attention": _attention_kernel,
    }
    for name, kernel in kernels.items():
        vmap.add_kernel(name, functools.partial(_if_batched, kernel))
    for name in _RAISING:
        vmap.add_kernel(name, _noting_errors)
    for name in vmap.operators_with_generator():
        vmap.add_kernel(name, _without_generator)


def _if_batched(kernel: Callable[..., Any], usual: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    lockstep = in_level()
    if lockstep and any(isinstance(arg, Tensor) and vmap.is_batched(arg) for arg in args):
        return kernel(lockstep, usual, *args, **kwargs)
    return usual(*args, **kwargs)


def _number(lockstep: Lockstep, usual: Any, tensor: Tensor) -> Any:
    lockstep.has_exposed |= tensor.dtype != torch.bool
    return lockstep.agreed(tensor).item()


def _noting_errors(usual: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return usual(*args, **kwargs)
    except (RuntimeError, IndexError) as error:
        if lockstep := in_level():
            lockstep.failure = lockstep.failure or error
        raise


def _without_generator(usual: Any, *args: Any, **kwargs: Any) -> Any:
    """If the user's generator is seeded for each call, every example must get the first draws, and not its row's."""
    if kwargs.get("generator") is not None and (lockstep := in_level()):
        lockstep.refuse("the loss draws from a torch.Generator of its own")
    return usual(*args, **kwargs)


def _folded_attention(lockstep: Lockstep, *args: Any, **kwargs: Any) -> Tensor:
    """The examples become the kernel's own batch axis, so that the fused kernels stay in use."""
    tensors = [arg for arg in args[:4] if arg is not None]
    dims = max(tensor.dim() for tensor in tensors)
    rows = max(tensor.shape[0] for tensor in tensors if tensor.dim() == dims)

    def folded(tensor: Tensor) -> Tensor:
        stacked = lockstep.stacked(tensor)
        if tensor.dim() < dims:
            stacked = stacked[(slice(None), *[None] * (dims - tensor.dim()))]
        if dims < 4:
            return stacked
        return (
            stacked if stacked.shape[1] == rows else stacked.expand(-1, rows, *stacked.shape[2:])
        ).flatten(0, 1)

    output = _attention(*map(folded, tensors), *args[len(tensors) :], **kwargs)
    return lockstep.apart(output if dims < 4 else output.unflatten(0, (lockstep.size, rows)))


def _attention_kernel(lockstep: Lockstep, usual: Any, *args: Any, **kwargs: Any) -> Tensor:
    with vmap.without_random_rules():
        return _folded_attention(lockstep, *args, **kwargs)


@patch(torch.nn.functional, "scaled_dot_product_attention", in_level)
def _usual_attention(lockstep: Lockstep, original: Any, *args: Any, **kwargs: Any) -> Any:
    """The usual call takes a shorter way to the same place."""
    if len(args) == 3 and vmap.is_batched(args[0]) and not is_tracing():
        options = dict(kwargs)
        tensors = (*args, options.pop("attn_mask", None))
        if all(tensor is None or type(tensor) is Tensor for tensor in tensors):
            with lockstep:
                return _folded_attention(lockstep, *tensors, **options)
    return original(*args, **kwargs)


@functools.cache
def _add_autocast_kernels(device: str) -> None:
    """`vmap` takes operators apart before autocast sees them, which would leave them in other dtypes than usual."""
    for name in vmap.autocast_operators(device):
        if cast := vmap.autocast_kernel(name, device):
            vmap.add_kernel(name, functools.partial(_cast_first, device, cast))


def _cast_first(device: str, cast: Any, usual: Any, *args: Any, **kwargs: Any) -> Any:
    return (cast if torch.is_autocast_enabled(device) and in_level() else usual)(*args, **kwargs)


@patch(torch, "set_autocast_enabled", in_level)
def _set_autocast_enabled(lockstep: Lockstep, original: Any, *args: Any) -> None:
    if args[-1]:
        _add_autocast_kernels(args[0] if len(args) > 1 else "cuda")
    original(*args)
