"""Every private PyTorch name that hushgrad uses. `names.py` lists them, and their tests pin each one."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from datetime import timedelta
from itertools import chain
from operator import attrgetter, methodcaller
from types import FunctionType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.optim import Optimizer

from hushgrad._torch.names import missing, require_members, require_names

require_names()

from torch.utils._python_dispatch import (  # noqa: E402
    TorchDispatchMode,
    _disable_current_modes,
    is_traceable_wrapper_subclass,
)
from torch.utils._pytree import (  # noqa: E402
    tree_flatten,
    tree_leaves,
    tree_leaves_with_path,
    tree_map,
    tree_map_only,
    tree_unflatten,
)

__all__ = [
    "TorchDispatchMode",
    "tree_flatten",
    "tree_leaves",
    "tree_leaves_with_path",
    "tree_map",
    "tree_map_only",
    "tree_unflatten",
]

# What `F.grouped_mm` calls, and where it looks for it.
grouped_mm: Callable[..., Tensor] = torch._grouped_mm
GROUPED_MM = torch, "_grouped_mm"
without_interception: Callable[[], AbstractContextManager[None]] = torch._C.DisableTorchFunctionSubclass
without_torch_function: Callable[[], AbstractContextManager[None]] = torch._C.DisableTorchFunction
is_intercepting: Callable[[], bool] = torch._C._is_torch_function_enabled
without_dispatch_modes: Callable[[], AbstractContextManager[Any]] = _disable_current_modes
# How torch rounds the inputs of fp32 products, by (backend, operation). Not all of these have a public setter.
fp32_precision: Callable[[str, str], str] = torch._C._get_fp32_precision_getter
set_fp32_precision: Callable[[str, str, str], object] = torch._C._set_fp32_precision_setter
# What `F.pad` calls, and Dynamo's graphs hold in its place.
PAD: Callable[..., Tensor] = torch._C._nn.pad
# `copy_` and `add_` on lists of tensors, as one operator.
copy_each: Callable[[list[Tensor], list[Tensor]], object] = torch._foreach_copy_
add_each: Callable[[list[Tensor], list[Tensor]], object] = torch._foreach_add_


@contextmanager
def without_subclasses() -> Iterator[None]:
    """Make torch treat a subclass's tensor that has memory of its own as a plain tensor, within the block."""
    with torch._C.DisableTorchFunctionSubclass(), torch._C._DisableTorchDispatch():
        yield


def as_subclass(tensor: Tensor, kind: type[Tensor]) -> Tensor:
    """Return `tensor` as a `kind`, in the same memory and graph. Only one that needs a gradient counts as a view."""
    return tensor.as_subclass(kind) if tensor.requires_grad else Tensor._make_subclass(kind, tensor)


def storage_of(value: object) -> Any:
    """The memory that a tensor's views share; None for anything without any, such as a wrapper."""
    if not (isinstance(value, Tensor) and torch._C._has_storage(value)) or is_traceable_wrapper_subclass(
        value
    ):
        return None
    return torch._C.TensorBase.untyped_storage(value)


def is_in_function() -> bool:
    """Whether the `forward` of an `autograd.Function` is running."""
    return not (torch._C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled())


def rows_by_rank(tensors: list[Tensor], ranks: int) -> Tensor:
    """[ranks, elements]: each tensor's rows cut into equal runs, padded with zeros, and laid side by side."""
    return torch._chunk_cat(tensors, 0, ranks)


def operator_name(operator: Any) -> str:
    """The name of a dispatcher operator without its namespace and overload, such as `add_`."""
    return str(operator._schema.name.partition("::")[2])


def operator_arguments(operator: Any) -> list[tuple[str, bool]]:
    """Each argument's name, and whether the operator writes to it."""
    return [(a.name, a.alias_info is not None and a.alias_info.is_write) for a in operator._schema.arguments]


def opened(function: Any) -> Callable[..., Any]:
    """`function` without its own hand-over to `__torch_function__`, so that its steps are seen in its place."""
    scope = {**function.__globals__, "has_torch_function": lambda tensors: False}
    twin = FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def is_in_backward() -> bool:
    """Whether this thread is running a backward pass."""
    return torch._C._current_graph_task_id() != -1


def is_tracing() -> bool:
    """Whether operators are being written into a graph, so that tensors have no values and sizes may be symbols."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def present_value(size: Any) -> int:
    """A size as it is now. In a trace, a choice that is made by it holds for all sizes."""
    return size if isinstance(size, int) else size.node.hint


def has_gradient_hook(parameter: Tensor) -> bool:
    """Whether `register_hook` is in force on `parameter`."""
    return bool(parameter._backward_hooks)


def has_accumulation_hook(parameter: Tensor) -> bool:
    """Whether `register_post_accumulate_grad_hook` is in force on `parameter`."""
    return bool(parameter._post_accumulate_grad_hooks)


def delays_all_reduce(module: nn.Module) -> bool:
    """Whether a DDP module was given `delay_all_reduce_named_params`."""
    return bool(module._delay_all_reduce_params)


def collectives_issued(group: Any) -> int:
    """How many collectives this process has issued in a process group, finished or not; 0 if it does not count."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # gloo and NCCL do
        return 0


def chosen_timeout(group: Any) -> timedelta | None:
    """A process group's time-out, unless it is its backend's default."""
    backend = group._get_backend(group._device_types[0])
    timeout = getattr(getattr(backend, "options", None), "_timeout", None)
    default = torch.distributed.distributed_c10d._get_default_timeout(torch.distributed.get_backend(group))
    return None if timeout == default else timeout


def reset_fsdp(root: Any) -> None:
    """Make a model under FSDP2 ready for another pass, after one that was cut short. Reshard it afterwards."""
    if hasattr(root, "reset_iter_state"):
        root.reset_iter_state()
        return
    # Older versions of torch tidy up only at the end of a backward pass. A group that is past it reduces nothing.
    state = root._get_fsdp_state()
    for inner in state._state_ctx.all_states:
        if group := inner._fsdp_param_group:
            group._training_state = type(group._training_state).POST_BACKWARD
    state._root_post_backward_final_callback()
    state._state_ctx.iter_forward_root = None


def cpu_generator_state(words: NDArray[np.uint32]) -> Tensor:
    """The state of a new generator whose Mersenne Twister holds these 624 words."""
    state = torch.Generator().manual_seed(0).get_state()
    # The seed, two counters and a position come first, and each word is kept in 64 bits. Seed 0 begins with 0 and 1.
    held = state.numpy()[24 : 24 + 8 * 624].view(np.uint64)
    if held[:2].tolist() != [0, 1]:
        raise missing("the layout of torch.Generator.get_state()")
    held[:] = words
    return state


def active_ddp() -> Any:
    """The DistributedDataParallel module whose forward pass is running, if any."""
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


def pending_scale(scaler: torch.amp.GradScaler, optimizer: Optimizer) -> float | None:
    """What the gradients are still scaled by, or None if any is not finite. `scaler.update()` hears of that."""
    require_members(scaler, "torch.amp:GradScaler")
    state = scaler._per_optimizer_states[id(optimizer)]
    is_scaled = state["stage"].name == "READY"
    if is_scaled:
        scaler._check_inf_per_device(optimizer)
    if any(state["found_inf_per_device"].values()):
        return None
    return scaler.get_scale() if is_scaled else 1.0


def version(tensor: Tensor) -> int:
    """A count of the writes to `tensor`, through any view of it."""
    return tensor._version


def viewed(tensor: Tensor) -> Tensor:
    """The tensor that `tensor` is a view of, or else itself."""
    return tensor if tensor._base is None else tensor._base


def has_saved_tensor_hooks() -> bool:
    """Whether something, such as activation checkpointing, takes over the tensors that autograd saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


# A module's live table of buffers: writing to it rebinds them without running any hook.
own_buffers: Callable[[nn.Module], dict[str, Tensor | None]] = attrgetter("_buffers")


# The attributes that every module has: its tables of members and hooks.
MODULE_INTERNALS = frozenset(vars(nn.Module()))


def own_parameters(module: nn.Module) -> dict[str, Any]:
    """The module's live table of parameters, which takes any tensor."""
    return module._parameters


def member_tables(modules: Iterable[nn.Module]) -> list[dict[str, Any]]:
    """For each module in turn, its live table of parameters and that of its children."""
    return list(chain.from_iterable(map(attrgetter("_parameters", "_modules"), modules)))


def members(modules: list[nn.Module]) -> list[object]:
    """The names and values of these modules' own parameters and children, without a walk through the tree."""
    tables = list(filter(None, member_tables(modules)))
    return [
        *chain.from_iterable(map(methodcaller("keys"), tables)),
        *chain.from_iterable(map(methodcaller("values"), tables)),
    ]


def silent_twin(optimizer: Optimizer) -> Optimizer:
    """A shallow copy that shares the state, without step hooks or a scheduler's wrapper around `step`."""
    require_members(optimizer, "torch.optim:Optimizer")
    twin = object.__new__(type(optimizer))
    vars(twin).update({name: value for name, value in vars(optimizer).items() if name != "step"})
    vars(twin).update(_optimizer_step_pre_hooks={}, _optimizer_step_post_hooks={})
    return twin


class BeforeConversion:
    """A hook that runs before `module` is cast or moved, until it is removed."""

    @staticmethod
    def run_now(module: nn.Module) -> None:
        if isinstance(found := vars(module).get("_apply"), BeforeConversion):
            found._hook()

    def __init__(self, module: nn.Module, hook: Callable[[], None]) -> None:
        self._module, self._hook = module, hook
        vars(module)["_apply"] = self

    def __call__(self, convert: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._hook()
        return type(self._module)._apply(self._module, convert, recurse)

    def remove(self) -> None:
        vars(self._module).pop("_apply", None)


def is_compiled(target: object) -> bool:
    """Whether `target`, a module or a function, came from `torch.compile` or `Module.compile`."""
    found = getattr(target, "__dict__", {})
    return (
        found.get("_compiled_call_impl") is not None
        or "_torchdynamo_orig_callable" in found
        or "_orig_mod" in found.get("_modules", ())
    )


def backward_to(leaves: Sequence[Tensor], output: Tensor, keeps_graph: bool) -> None:
    """As `output.sum().backward(inputs=leaves)`, without the work in Python for each leaf."""
    torch.autograd.graph._engine_run_backward(
        (output,),
        (torch.ones_like(output),),
        keeps_graph,
        False,
        tuple(leaves),
        allow_unreachable=True,
        accumulate_grad=True,
    )


def after_this_backward_pass(callback: Callable[[], None]) -> None:
    """Run `callback` when the current backward pass ends. Call this from a backward hook."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def uncompiled(module: nn.Module) -> nn.Module:
    """The module that `torch.compile` wrapped, or `module` itself."""
    inner = module._modules.get("_orig_mod")
    return module if inner is None else inner


def plain_name(name: str) -> str:
    """A parameter's name without the parts that `torch.compile` and `checkpoint_wrapper` put in."""
    return name.replace("_orig_mod.", "").replace("_checkpoint_wrapped_module.", "")


# The only names that the pickled index of a distributed checkpoint has reason to hold, dtypes aside.
CHECKPOINT_INDEX_NAMES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorProperties", "_MEM_FORMAT_ENCODING"),
        *("TensorStorageMetadata", "ChunkStorageMetadata"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size"},
}
