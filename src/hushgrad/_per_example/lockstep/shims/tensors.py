"""A batched tensor's members, which `vmap` refuses or answers wrongly, and a few functions that every pass changes."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from hushgrad._core.errors import HushgradError
from hushgrad._per_example.lockstep.level import Lockstep, in_level, in_user_code
from hushgrad._per_example.lockstep.shims.patches import patch, replace
from hushgrad._per_example.tape import is_tracked
from hushgrad._torch.private import has_saved_tensor_hooks, is_tracing
from hushgrad._torch.vmap import batch_dim, is_batched, level_of, unwrapped


def _is_ours(lockstep: Lockstep | None, tensor: Tensor) -> bool:
    return lockstep is not None and level_of(tensor) == lockstep.level


class _Attribute:
    """In place of one of a tensor's own. Those of a batched tensor are the plain tensor's underneath."""

    def __init__(self, original: Any) -> None:
        self._original, self.__name__ = original, original.__name__

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return self
        if is_batched(tensor) and _is_ours(lockstep := in_user_code(), tensor):
            assert lockstep is not None
            if self.__name__ == "grad_fn":  # its hooks would see all examples
                lockstep.refuse("a tensor's grad_fn is read, as for a module's backward hook")
            tensor = unwrapped(tensor)
        return self._original.__get__(tensor)

    def __set__(self, tensor: Tensor, value: Any) -> None:
        self._original.__set__(unwrapped(tensor) if _is_ours(in_user_code(), tensor) else tensor, value)


class _Data(_Attribute):
    """A write through `.data` would escape the version counter, by which a pass knows that no parameter has changed."""

    def __get__(self, tensor: Tensor | None, owner: type | None = None) -> Any:
        if tensor is None:
            return self
        lockstep = in_user_code()
        if lockstep and (
            is_batched(tensor) or (isinstance(tensor, nn.Parameter) and not lockstep.are_writes_watched)
        ):
            return tensor.detach()
        return self._original.__get__(tensor)

    def __set__(self, tensor: Tensor, value: Any) -> None:
        if lockstep := in_user_code():
            if is_batched(tensor) or is_batched(value):
                lockstep.refuse("a tensor's data is replaced")
            if isinstance(tensor, nn.Parameter):
                lockstep.rebound.setdefault(tensor, self._original.__get__(tensor))
        self._original.__set__(tensor, value)


replace(Tensor, "requires_grad", _Attribute)
replace(Tensor, "grad_fn", _Attribute)
replace(Tensor, "data", _Data)


@patch(Tensor, "set_", in_user_code)
def _set(lockstep: Lockstep, original: Any, tensor: Tensor, *args: Any, **kwargs: Any) -> Any:
    """A new parametrization, as PEFT makes in each call, sets a weight to itself. That must not count as a write."""
    return tensor if len(args) == 1 and args[0] is tensor else original(tensor, *args, **kwargs)


@patch(Tensor, "requires_grad_", in_level)
def _requires_grad(lockstep: Lockstep, original: Any, tensor: Tensor, requires_grad: bool = True) -> Tensor:
    with lockstep:
        original(unwrapped(tensor) if is_batched(tensor) else tensor, requires_grad)
    return tensor


@patch(Tensor, "register_hook", in_level)
def _register_hook(lockstep: Lockstep, original: Any, tensor: Tensor, hook: Callable[[Any], Any]) -> Any:
    if is_tracked(tensor):
        lockstep.refuse("a hook is put on a tensor that is computed from parameters alone")
    if not is_batched(tensor):
        return original(tensor, hook)
    dim = batch_dim(tensor)

    def for_each(gradient: Tensor | None) -> Tensor | None:
        each = None if gradient is None else lockstep.apart(gradient.movedim(dim, 0))
        with lockstep.inside():
            changed = hook(each)
        return None if changed is None else lockstep.stacked(changed).movedim(0, dim)

    return original(unwrapped(tensor), for_each)


@patch(Tensor, "tolist", in_level)
def _tolist(lockstep: Lockstep, original: Any, tensor: Tensor) -> Any:
    if is_batched(tensor):
        tensor, lockstep.has_exposed = lockstep.agreed(tensor), True
    with lockstep:
        return original(tensor)


@patch(Tensor, "numpy", in_level)
def _numpy(lockstep: Lockstep, original: Any, tensor: Tensor, **options: Any) -> Any:
    if is_batched(tensor):  # an array shares its memory, so even equal values will not do
        lockstep.refuse("a tensor is handed to NumPy")
    with lockstep:
        return original(tensor, **options)


for _module in (torch, torch.random, torch.cuda):
    patch(_module, "manual_seed", in_level)(
        lambda lockstep, *_: lockstep.refuse("the loss seeds torch's generator")
    )


def _squeeze(lockstep: Lockstep, original: Any, *args: Any, **kwargs: Any) -> Any:
    """On a larger batch, a bare `squeeze()` leaves the batch axis."""
    if len(args) == 1 and not kwargs:
        lockstep.has_squeezed = True
        if lockstep.keeps_batch_axis and args[0].dim():
            return original(args[0], tuple(range(1, args[0].dim())))
    return original(*args, **kwargs)


for _owner in (torch, Tensor):
    patch(_owner, "squeeze", in_user_code)(_squeeze)


@patch(torch, "rand", in_user_code)
def _rand(lockstep: Lockstep, original: Any, *args: Any, **kwargs: Any) -> Any:
    """`torch.rand([])` is one draw for the whole batch, as in LayerDrop. Python's generator is shared by a whole step.

    Checkpointing would not put that generator back.
    """
    if (
        len(args) == 1
        and args[0] in ((), [])
        and kwargs.keys() <= {"device"}
        and not has_saved_tensor_hooks()
    ):
        if is_tracing():
            lockstep.refuse("torch.rand([]) is one draw for a whole step")
        return torch.tensor(random.getrandbits(24) / 2**24, **kwargs)
    return original(*args, **kwargs)


@patch(torch.amp.GradScaler, "scale", in_user_code)
def _scale(lockstep: Lockstep, original: Any, scaler: torch.amp.GradScaler, outputs: Any) -> Any:
    if scaler.is_enabled():
        raise HushgradError(
            "The loss is scaled by a GradScaler, so the bound would apply to the scaled gradient. "
            "Return the unscaled loss, and use bf16, which needs no scaling."
        )
    return outputs


def _differentiate(name: str, lockstep: Lockstep, *_: Any, **__: Any) -> None:
    lockstep.refuse(f"the loss calls torch.autograd.{name}")


for _name in ("grad", "backward"):
    patch(torch.autograd, _name, in_level)(partial(_differentiate, _name))


# A sharded model's own collectives are others than these.
for _name in ("all_reduce", "all_gather", "all_gather_object") * torch.distributed.is_available():
    patch(torch.distributed, _name, in_user_code)(lambda lockstep, *_, **__: lockstep.refuse_collective())
