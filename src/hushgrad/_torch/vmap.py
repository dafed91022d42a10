"""The private names of torch's `vmap` and dispatcher that hushgrad uses."""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hushgrad._torch.names import VMAP_NAMES, require_names

require_names(VMAP_NAMES)

_functorch: Any = torch._C._functorch
_KEY = torch._C.DispatchKey
_library = torch.library.Library("aten", "IMPL")

open_level: Callable[[int, str], int] = _functorch._vmap_increment_nesting
close_level: Callable[[], int] = _functorch._vmap_decrement_nesting
current_level: Callable[[], int | None] = _functorch.maybe_current_level
pop_level: Callable[[], object] = _functorch.pop_dynamic_layer_stack
push_level: Callable[[object], int] = _functorch.push_dynamic_layer_stack
is_batched: Callable[[Tensor], bool] = _functorch.is_batchedtensor
level_of: Callable[[Tensor], int] = _functorch.maybe_get_level
batched: Callable[[Tensor, int, int], Tensor] = _functorch._add_batch_dim
unwrapped: Callable[[Tensor], Tensor] = _functorch.get_unwrapped
batch_dim: Callable[[Tensor], int] = _functorch.maybe_get_bdim
swap_contents: Callable[[Tensor, Tensor], None] = torch._C._swap_tensor_impl
# How many autograd nodes this thread has made.
nodes_made: Callable[[], int] = torch._C._autograd._get_sequence_nr

# Each is an owner and the name of a member, for `setattr`.
TRANSFORMS_ACTIVE = torch._C, "_are_functorch_transforms_active"
FUNCTION_APPLY = torch.autograd.function._SingleLevelFunction, "apply"
RECURRENT_FUNCTIONS = torch._VF


def apply_function(function: type, *args: Any, **kwargs: Any) -> Any:
    """`function.apply`, as it is without any of torch.func's transforms."""
    return vars(torch._C._FunctionBase)["apply"].__get__(None, function)(*args, **kwargs)


def is_checkpoint_hook(hooks: object) -> bool:
    """Whether these saved-tensor hooks are those of torch's activation checkpointing."""
    from torch.utils import checkpoint

    return isinstance(hooks, checkpoint._checkpoint_hook | checkpoint._recomputation_hook)


def saves_checkpoint_inputs(function: type) -> bool:
    """Whether this is the `autograd.Function` in which torch 2.11 keeps a checkpointed block's inputs."""
    from torch.utils import checkpoint

    return function is getattr(checkpoint, "_NoopSaveInputs", None)


def without_values(kind: type[Tensor], like: Tensor) -> Any:
    """An empty tensor of a subclass, for which every operator goes to `__torch_dispatch__`."""
    return Tensor._make_wrapper_subclass(kind, (0,), dtype=like.dtype, device=like.device)


def silence_fallback_warnings() -> None:
    """Silence `vmap`'s request to file an issue when it loops over examples for want of a batching rule."""
    _functorch._set_vmap_fallback_warning_enabled(False)


def without_random_rules() -> AbstractContextManager[None]:
    """Turn off `vmap`'s rules for random operators, so that in a kernel from `add_kernel` they draw plain tensors."""
    return torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY.FuncTorchVmapMode))


def operator_named(name: str) -> Any:
    packet, _, overload = name.removeprefix("aten::").partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def add_kernel(name: str, kernel: Callable[..., Any]) -> None:
    """Under `vmap`, the operator calls `kernel(usual, *args)` before its batching rule, which `usual` runs."""
    operator, key = operator_named(name), _KEY.FuncTorchVmapMode
    earlier = torch.library.get_kernel(operator, key) if operator.has_kernel_for_dispatch_key(key) else None

    def run(keys: Any, *args: Any, **kwargs: Any) -> Any:
        usual = (
            partial(earlier.call_boxed, keys) if earlier else partial(operator.redispatch, keys.remove(key))
        )
        return kernel(usual, *args, **kwargs)

    with warnings.catch_warnings(action="ignore"):  # of the kernel that this one takes the place of
        _library.impl(name.removeprefix("aten::"), run, key.name, with_keyset=True, allow_override=True)


def operators_with_generator() -> list[str]:
    """The names of the random operators that `vmap` can run."""
    names = torch._C._dispatch_get_registrations_for_dispatch_key("FuncTorchVmapMode")
    arguments = {name: operator_named(name)._schema.arguments for name in names if name.startswith("aten::")}
    return [name for name in arguments if any(argument.name == "generator" for argument in arguments[name])]


def autocast_operators(device: str) -> list[str]:
    """The names of the operators that autocast changes on a kind of device, and that `add_kernel` can still take."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key
    taken = set(registered("FuncTorchVmapMode"))
    return [
        name
        for name in registered(f"Autocast{device.upper()}")
        if name.startswith("aten::") and name not in taken
    ]


def autocast_kernel(name: str, device: str) -> Callable[..., Any] | None:
    """Return autocast's kernel for an operator, which casts the arguments and calls it again with autocast off."""
    key = getattr(_KEY, f"Autocast{device.upper()}", None)
    operator = operator_named(name)
    if key is None or not operator.has_kernel_for_dispatch_key(key):
        return None
    keys = torch._C.DispatchKeySet(key)
    return lambda *args, **kwargs: operator.redispatch(keys, *args, **kwargs)
